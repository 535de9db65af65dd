# shellcheck shell=bash disable=SC2034  # the scripts that source this file use the lists
# The Debian 12 packages that monsoon needs, and how to install them.

build_packages=(
    gcc libc6-dev binutils cmake ninja-build pkg-config patchelf
    libzmq3-dev libsodium-dev libssl-dev libjansson-dev libxxhash-dev
    libprotobuf-c-dev protobuf-c-compiler
    libprotobuf-dev # for descriptor.proto
    libdnnl-dev liblmdb-dev libhdf5-dev libjpeg-dev libpng-dev libfreeimage-dev zlib1g-dev
    libcurl4-openssl-dev libarchive-dev libexpat1-dev libmicrohttpd-dev libjs-chart.js
)
# For scripts/package, which takes the compiler and the libraries from conda-forge.
portable_packages=(binutils cmake ninja-build pkg-config patchelf libjs-chart.js python3 python3-venv)
portable_packages+=(ca-certificates)
demo_packages=(dataset-fashion-mnist)
test_packages=(
    g++ ccache libcmocka-dev python3 python3-venv ca-certificates iproute2 nftables graphviz openssl
    git clang-format clang-tidy shellcheck
    libomp-dev # clang-tidy cannot read GCC's omp.h
)
slow_test_packages=(chromium chromium-driver)
slow_test_packages+=(bubblewrap systemd mandoc zsh fish) # for the packages and the manual
slow_test_packages+=(default-jre-headless) # for Spark
slow_test_packages+=(libmunge2 libhwloc15 libnuma1) # for Slurm, which is only unpacked

missing_packages() {
    local package
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|$'\n')installed ]] ||
            echo "$package"
    done
}

# Installs those of its arguments that are missing.
install_packages() {
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian; assuming that the equivalents of these are installed: $*" >&2
        return
    fi
    local missing as_root=()
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0

    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            echo "There is no sudo here. As root, run: apt-get install ${missing[*]}" >&2
            return 1
        fi
        as_root=(sudo)
    fi
    echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}" >&2
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q
        -o DPkg::Lock::Timeout=300)
    # One unreachable source need not stop us: the install fails if it mattered.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2
}

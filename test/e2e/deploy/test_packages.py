"""`cmake --install`, the .deb, the tarball and the wheel, each used where the checkout is not."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, FASHION, PROGRAM, ROOT, wait_until
from PIL import Image
from roots import (
    RUNTIME_PACKAGES,
    bare_root,
    host_without_checkout,
    loaded_files,
    names_in,
    run,
    with_dependencies,
)

pytestmark = pytest.mark.slow

# The library must find the program by itself, with none on the PATH.
EMBEDDING = """
import ctypes, monsoon._paths, numpy
library, session = ctypes.CDLL(monsoon._paths.library()), ctypes.c_void_p()
assert library.monsoon_embed(None, ctypes.byref(session)) == 0
library.monsoon_close(session)
"""
CLIENT_PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(logistic C)
find_package(monsoon {version} REQUIRED)
add_executable(logistic logistic.c)
target_link_libraries(logistic monsoon::monsoon m)
"""


def version():
    return run(PROGRAM, "--version").stdout.split()[1]


def train_lenet(root, program, examples):
    """On the test images alone, which are quick to convert."""
    images, labels = FASHION / "t10k-images-idx3-ubyte.gz", FASHION / "t10k-labels-idx1-ubyte.gz"
    root.run(program, "convert", "idx", images, labels, "fashion_test_lmdb")
    (root.folder / "fashion_train_lmdb").symlink_to("fashion_test_lmdb")
    root.run(
        *(program, "train", "--solver", examples / "lenet/lenet_solver.prototxt"),
        *("--max-iter", 100, "--set", "test_iter=10", "--servers", 2, "--threads", 1),
        *("--output", "trained"),
    )
    summary = json.loads((root.folder / "trained/summary.json").read_text())
    assert summary["iterations"] == 100 and summary["test"]["accuracy"] > 0.55


def libraries_loaded_at_first_use(root, program):
    """Where doctor finds each; it fails if one does not load."""
    report = root.run(program, "doctor").stdout
    found = {Path(line.strip()) for line in report.split("Libraries\n")[1].splitlines()}
    for stem in ("libcurl", "libarchive", "libhdf5", "libmicrohttpd"):
        assert any(path.name.startswith(stem) for path in found), report
    return found


def check_carries_everything(folder, prefix):
    root = bare_root(folder, RUNTIME_PACKAGES)
    found = libraries_loaded_at_first_use(root, prefix / "bin/monsoon")
    assert {path.parent for path in found} == {prefix / "lib/monsoon"}

    licences = prefix / "share/doc/monsoon/licenses"
    rows = [line.split() for line in (licences / "libraries.txt").read_text().splitlines()[1:]]
    carried = {path.name for path in (prefix / "lib/monsoon").iterdir()} - {"libmonsoon_cuda.so"}
    assert {row[0] for row in rows} == carried
    assert all((licences / row[1]).stat().st_size for row in rows)
    assert (licences / "libjs-chart.js").is_file()
    assert not [
        name for name in carried if re.match(r"lib(c|m|stdc\+\+|cu(da|blas|dnn).*)[-.]", name)
    ]
    return root


def check_builds_c_programs(folder, prefix):
    """The installed example, through pkg-config and through the CMake package."""
    root = host_without_checkout(folder)
    shutil.copy(prefix / "share/doc/monsoon/examples/logistic/logistic.c", folder)
    by_pkg_config = f"""
        export PKG_CONFIG_PATH={prefix}/lib/pkgconfig
        pkg-config --exact-version={version()} monsoon
        cc logistic.c $(pkg-config --cflags --libs monsoon) -lm -Wl,-rpath,{prefix}/lib -o logistic
    """
    root.run("sh", "-ec", by_pkg_config)
    (folder / "CMakeLists.txt").write_text(CLIENT_PROJECT.format(version=version()))
    root.run("cmake", "-GNinja", "-B", "built", f"-DCMAKE_PREFIX_PATH={prefix}")
    root.run("cmake", "--build", "built")
    for client in ("logistic", "built/logistic"):
        result = root.run(prefix / "bin/monsoon", "run", "--", folder / client, 200)
        assert float(re.search(r"accuracy (\S+)", result.stdout)[1]) > 0.8


def check_units(folder):
    units = sorted(folder.glob("*.service"))
    assert [unit.stem for unit in units] == [
        f"monsoon-{role}" for role in ("scheduler", "server", "worker")
    ]
    assert run("systemd-analyze", "verify", "--man=no", *units).stderr == ""


def pack(generator, folder):
    run("cpack", "-G", generator, "--config", BUILD / "CPackConfig.cmake", "-B", folder / "packed")
    shutil.rmtree(folder / "packed/_CPack_Packages")
    (package,) = (folder / "packed").iterdir()
    assert version() in package.name
    return package


def test_an_installation_trains_and_builds_c_programs_after_a_move(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first place")
    check_units(tmp_path / "first place/lib/systemd/system")
    prefix = (tmp_path / "first place").rename(tmp_path / "moved")
    root, program = host_without_checkout(tmp_path), prefix / "bin/monsoon"
    train_lenet(root, program, prefix / "share/doc/monsoon/examples")
    assert (prefix / "share/man/man1/monsoon.1").read_text() == run(PROGRAM, "manual").stdout

    check_builds_c_programs(tmp_path, prefix)

    module = prefix / "lib/monsoon/libmonsoon_cuda.so"
    assert module.exists() == (BUILD / module.name).exists()
    if module.exists():
        assert str(module) in root.run(program, "doctor").stdout.split("Libraries")[1]
        module.unlink()
    assert f"no CUDA module at {module};" in root.run(program, "doctor").stdout


def test_the_deb_needs_only_what_it_depends_on(tmp_path):
    package = pack("DEB", tmp_path)
    depends = names_in(run("dpkg-deb", "--field", package, "Depends").stdout)
    assert not [name for name in depends if "cuda" in name or name.endswith("-dev")]
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    usr = tmp_path / "root/usr"
    mounts = [
        "--ro-bind",
        usr / "bin",
        "/usr/bin",
        "--ro-bind",
        usr / "share/doc",
        "/usr/share/doc",
    ]
    root = bare_root(tmp_path, with_dependencies(depends), *mounts)
    libraries_loaded_at_first_use(root, "/usr/bin/monsoon")
    train_lenet(root, "/usr/bin/monsoon", Path("/usr/share/doc/monsoon/examples"))
    unit = (usr / "lib/systemd/system/monsoon-server.service").read_text()
    assert 'ExecStart="/usr/bin/monsoon" server' in unit


def check_needs_no_more_than_rhel_8(prefix):
    """By the versions of the symbols that each file uses."""
    newest = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
    files = [prefix / "bin/monsoon", *prefix.glob("lib/**/*.so*")]
    assert len(files) > 20
    for path in files:
        headers = run("objdump", "-p", path).stdout
        assert str(ROOT) not in headers.split("Dynamic Section:")[1]
        needs = headers.partition("Version References:")[2]
        for kind, number in re.findall(r" (GLIBC|GLIBCXX|CXXABI|GCC)_([\w.]+)", needs):
            assert tuple(map(int, number.split("."))) <= newest[kind], (path, kind, number)


def test_the_portable_wheel_and_tarball_carry_all_but_glibc_2_28(tmp_path):
    run(ROOT / "scripts/package", tmp_path / "dist", env={**os.environ, "MONSOON_CUDA": "OFF"})
    wheel = tmp_path / f"dist/monsoon_ps-{version()}-py3-none-manylinux_2_28_x86_64.whl"
    for name in ("wheel", "tarball"):
        (tmp_path / name).mkdir()
    check_the_wheel(tmp_path / "wheel", wheel)
    check_the_tarball(tmp_path / "tarball", *tmp_path.glob("dist/*.tar.gz"))
    shutil.rmtree(tmp_path / "dist")


def make_venv(folder, *arguments, **options):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-compile", *arguments, **options)


def check_the_wheel(folder, wheel):
    venv = folder / "venv"
    make_venv(venv, wheel)
    (package,) = venv.glob("lib/*/site-packages/monsoon")
    check_needs_no_more_than_rhel_8(package / "_native")
    check_carries_everything(folder, package / "_native")
    root = host_without_checkout(folder)
    train_lenet(root, venv / "bin/monsoon", shutil.copytree(ROOT / "examples", folder / "examples"))
    root.run(venv / "bin/python", "-c", EMBEDDING)
    check_shares_a_process(package)
    shutil.rmtree(venv)


def check_the_tarball(tmp_path, tarball):
    run("tar", "-xf", tarball, "-C", tmp_path)
    (unpacked,) = tmp_path.glob("monsoon-*")
    prefix = unpacked.rename(tmp_path / "any name")
    check_needs_no_more_than_rhel_8(prefix)
    root = check_carries_everything(tmp_path, prefix)
    (tmp_path / "linked").symlink_to(prefix / "bin/monsoon")
    train_lenet(root, "./linked", prefix / "share/doc/monsoon/examples")
    for kind in ("jpeg", "tiff_adobe_deflate"):
        Image.new("RGB", (16, 16), "red").save(tmp_path / f"{kind}.tif", compression=kind)
    (tmp_path / "list.txt").write_text("jpeg.tif 0\ntiff_adobe_deflate.tif 1\n")
    root.run("./linked", "convert", "images", ".", "list.txt", "images_lmdb")
    check_units(prefix / "lib/systemd/system")
    check_builds_c_programs(tmp_path, prefix.rename(unpacked))
    shutil.rmtree(unpacked)


def make_repository(folder):
    """Of the working tree as it is, committed or not."""
    sources = shutil.ignore_patterns(".*", "build", "build-*", "shared", "test", "*venv")
    shutil.copytree(ROOT, folder, ignore=sources, symlinks=True)
    run("git", "init", "-q", folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "All", cwd=folder)


def like_the_build(folder):
    """Variables under which pip, working in `folder`, finds the build's objects in ccache."""
    cache = dict(
        re.findall(r"^(\w+):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    )
    names = ("CMAKE_C_COMPILER", "CMAKE_C_COMPILER_LAUNCHER", "MONSOON_WERROR")
    return {
        **os.environ,
        "CMAKE_ARGS": " ".join(f"-D{name}={cache.get(name, '')}" for name in names),
        "SKBUILD_BUILD_DIR": "build",
        "MONSOON_CUDA": "OFF",
        "TMPDIR": str(folder),
        "CCACHE_BASEDIR": str(folder),
        "CCACHE_NOHASHDIR": "1",
    }


def test_pip_installs_from_a_git_url(tmp_path):
    make_repository(tmp_path / "repository")
    venv = tmp_path / "venv"
    make_venv(venv, f"git+file://{tmp_path}/repository", env=like_the_build(tmp_path))
    examples = (tmp_path / "repository/examples").rename(tmp_path / "examples")
    shutil.rmtree(tmp_path / "repository")

    (metadata,) = venv.glob(f"lib/*/site-packages/monsoon_ps-{version()}.dist-info")
    assert "Tag: py3-none-linux_" in (metadata / "WHEEL").read_text()
    package = metadata.with_name("monsoon")
    sources = ROOT / "client/python/monsoon"
    for source in [sources / "py.typed", *sources.rglob("*.py")]:
        assert (package / source.relative_to(sources)).is_file()
    check_carries_everything(tmp_path, package / "_native")
    root = host_without_checkout(tmp_path)
    train_lenet(root, venv / "bin/monsoon", examples)
    root.run(venv / "bin/python", "-c", EMBEDDING)
    check_shares_a_process(package)
    shutil.rmtree(venv)


def check_shares_a_process(package):
    """A library that is loaded by its usual soname must not be given our copy, nor we theirs."""
    ours = f"ctypes.CDLL('{package}/_native/lib/libmonsoon.so')"
    theirs = "import zmq; ctypes.CDLL('libzmq.so.5'); zmq.curve_keypair()"
    for first, second in ((ours, theirs), (theirs, ours)):
        script = f"import ctypes; {first}; {second}; print(open('/proc/self/maps').read())"
        files = loaded_files(run(sys.executable, "-c", script).stdout)
        folders = {path.parent for path in files if path.name.startswith("libzmq")}
        assert len(folders) == 3 and package / "_native/lib/monsoon" in folders


def test_one_message_names_all_missing_packages(tmp_path):
    env = {**os.environ, "PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""}
    errors = run("cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", env=env, status=1).stderr
    assert errors.count("CMake Error") == 1
    named = set(re.search(r"apt-get install --no-install-recommends (.*)", errors)[1].split())
    listing = run("bash", "-c", 'source scripts/packages.sh; echo "${build_packages[@]}"', cwd=ROOT)
    assert {"libzmq3-dev", "libhdf5-dev"} <= named <= set(listing.stdout.split())


def test_an_old_libcurl_stops_the_build_with_the_way_out(tmp_path):
    (tmp_path / "libcurl.pc").write_text("Name: libcurl\nDescription: old\nVersion: 7.61.1\n")
    env = {**os.environ, "PKG_CONFIG_PATH": str(tmp_path)}
    errors = run("cmake", "-S", ROOT, "-B", tmp_path / "built", "-GNinja", env=env, status=1).stderr
    assert all(word in errors for word in ("7.75", "7.61.1", "scripts/package"))


def test_the_units_command_lines_make_a_cluster(tmp_path):
    """With a folder for /var/lib, and the cluster file where the scheduler writes it."""
    state = tmp_path
    cluster_file = state / "monsoon/scheduler/cluster.json"
    env = {
        **os.environ,
        "PATH": f"{BUILD}:{os.environ['PATH']}",
        "MONSOON_CLUSTER": str(cluster_file),
    }
    with contextlib.ExitStack() as stack:
        for unit in (ROOT / "deploy/systemd").glob("*.service"):
            line = re.search(r"^ExecStart=(.*) \$FLAGS$", unit.read_text(), re.MULTILINE)[1]
            daemon = stack.enter_context(
                subprocess.Popen(line.replace("%S", str(state)).split(), env=env)
            )
            stack.callback(daemon.terminate)
        wait_until(cluster_file.exists, "the cluster file")
        wait_until(lambda: run(PROGRAM, "nodes", env=env).stdout.count("alive") == 3, "three nodes")

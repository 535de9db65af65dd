# From the repository's root:
#   docker build -f deploy/docker/Dockerfile -t monsoon .
#   docker build -f deploy/docker/Dockerfile -t monsoon:cuda --target cuda .
# Each image is Debian 12 with monsoon's .deb installed.

FROM debian:12-slim AS tools
WORKDIR /src
COPY scripts/packages.sh scripts/
RUN bash -ec 'source scripts/packages.sh; install_packages "${build_packages[@]}"'


# The slim image would drop the examples with all other documentation.
FROM debian:12-slim AS system
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && \
    rm -rf /var/lib/apt/lists/* && \
    echo 'path-include /usr/share/doc/monsoon/*' >/etc/dpkg/dpkg.cfg.d/monsoon && \
    groupadd --gid 10001 monsoon && \
    useradd --uid 10001 --gid 10001 --home-dir /var/lib/monsoon --create-home monsoon
WORKDIR /var/lib/monsoon
ENTRYPOINT ["monsoon"]
CMD ["--help"]


# NVIDIA's own wheels hold the toolkit, in parts. They lack the unversioned names that a linker needs.
FROM tools AS toolkit
RUN apt-get install -y --no-install-recommends g++ python3-pip ca-certificates
RUN pip install --no-cache-dir --no-deps --target /wheels \
        nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
        nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96 nvidia-cuda-nvrtc==13.0.88 \
        nvidia-cublas==13.1.0.3 nvidia-cudnn-cu13==9.19.0.56 && \
    mv /wheels/nvidia/cu13 /usr/local/cuda && \
    mv /wheels/nvidia/cudnn/include/*.h /usr/local/cuda/include && \
    mv /wheels/nvidia/cudnn/lib/*.so.* /usr/local/cuda/lib && \
    mkdir /usr/local/cuda/licenses && mv /wheels/*.dist-info /usr/local/cuda/licenses && \
    ln -s lib /usr/local/cuda/lib64 && \
    for name in /usr/local/cuda/lib/*.so.*; do ln -sf "${name##*/}" "${name%.so.*}.so"; done


# Without the toolkit the build would leave the module out and still succeed, hence the test.
FROM toolkit AS cuda-package
COPY . .
RUN scripts/build -DCUDAToolkit_ROOT=/usr/local/cuda && test -f build/libmonsoon_cuda.so && \
    cpack -G DEB --config build/CPackConfig.cmake -B /package


# The NVIDIA container runtime adds the host's driver.
FROM system AS cuda
COPY --from=toolkit /usr/local/cuda/lib /usr/local/cuda/lib
COPY --from=toolkit /usr/local/cuda/licenses /usr/local/cuda/licenses
COPY --from=cuda-package /package/*.deb /tmp/
RUN echo /usr/local/cuda/lib >/etc/ld.so.conf.d/cuda.conf && \
    apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb && \
    rm -rf /tmp/*.deb /var/lib/apt/lists/*
# Some Kubernetes services mount the driver in /usr/local/nvidia instead.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001


FROM tools AS cpu-package
COPY . .
RUN scripts/build && cpack -G DEB --config build/CPackConfig.cmake -B /package


# Last, so that it is the default.
FROM system AS cpu
COPY --from=cpu-package /package/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb && \
    rm -rf /tmp/*.deb /var/lib/apt/lists/*
USER 10001:10001

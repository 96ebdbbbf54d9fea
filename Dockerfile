# The defaults build for a CPU. docker-compose.cuda.yml has the arguments for CUDA.
ARG BUILD_IMAGE=ubuntu:noble-20251013
ARG RUNTIME_IMAGE=ubuntu:noble-20251013

FROM ${BUILD_IMAGE} AS build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates git python3-dev python3-venv
WORKDIR /source
# llama.cpp comes first, so that a change to Paceline does not compile it again.
COPY constraints.txt ./
COPY scripts/build-llama.sh scripts/choose_backend.py scripts/llama-build.cmake scripts/
COPY common/host/gpus.py common/host/
ARG BACKEND=""
# Not tuned to the machine that builds: on x86, the image runs on any CPU with AVX2.
RUN python3 -m venv /opt/paceline \
    && LLAMA_BACKEND=cpu CMAKE_ARGS="-DGGML_NATIVE=OFF ${BACKEND}" sh scripts/build-llama.sh /opt/paceline \
    && rm -rf /opt/paceline/share/llama.cpp
COPY . .
RUN /opt/paceline/bin/pip install --no-cache-dir -c constraints.txt .

FROM ${RUNTIME_IMAGE}
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home paceline \
    && install -d -o paceline -g paceline /cache
COPY --from=build /opt/paceline /opt/paceline
ENV PATH=/opt/paceline/bin:$PATH
# Some hosts, such as GKE's, mount NVIDIA's driver here and do not tell the dynamic loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
USER 10001
WORKDIR /home/paceline
ENTRYPOINT ["paceline"]
CMD ["--help"]

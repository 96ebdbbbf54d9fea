# docker compose -f docker-compose.yml -f docker-compose.cuda.yml up --build
# The gateway keeps the CPU image: a CUDA build of llama.cpp does not load without a driver.
services:
  worker: &cuda
    image: paceline-worker:cuda
    build:
      context: .
      args:
        BUILD_IMAGE: nvidia/cuda:12.8.1-devel-ubuntu24.04
        RUNTIME_IMAGE: nvidia/cuda:12.8.1-runtime-ubuntu24.04
        # CUDA_ARCH is the GPU's compute capability, such as 89. A build cannot see the GPU, so
        # without it llama.cpp is compiled for nine architectures.
        BACKEND: -DGGML_CUDA=on${CUDA_ARCH:+ -DCMAKE_CUDA_ARCHITECTURES=$CUDA_ARCH}
    pull_policy: build
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  drafter:
    <<: *cuda
    image: paceline-drafter:cuda

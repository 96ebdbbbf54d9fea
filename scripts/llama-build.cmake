# Adjusts llama-cpp-python's build. CMake runs this at that project's `project()` call.

# Paceline does not use llama.cpp's `common` library, which takes half of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)

# `--rpc` and `paceline rpc-server` need the RPC backend. It opens no port by itself.
set(GGML_RPC ON CACHE BOOL "")

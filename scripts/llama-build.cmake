# Adjusts llama-cpp-python's build. CMake runs this at that project's `project()` call.

# Paceline does not use llama.cpp's `common` library, which takes half of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)

# `--rpc` and `paceline rpc-server` need the RPC backend. It opens no port by itself.
set(GGML_RPC ON CACHE BOOL "")

# Set by choose_backend.py when cuBLAS is outside the CUDA toolkit. The toolkit's own headers must
# come first, since this folder may hold another version of them.
if(PACELINE_CUBLAS_INCLUDE)
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-idirafter,${PACELINE_CUBLAS_INCLUDE}>")
endif()

# Adjusts llama-cpp-python's build. CMake runs this at that project's `project()` call.

# Paceline does not use llama.cpp's `common` library, which takes half of the build's time.
set(LLAMA_BUILD_COMMON OFF)

# libmtmd encodes images. Its video support would run ffmpeg.
set(MTMD_VIDEO OFF CACHE BOOL "")

# `--rpc` and `paceline rpc-server` need the RPC backend. It opens no port by itself.
set(GGML_RPC ON CACHE BOOL "")

# choose_backend.py names these folders for headers that the CUDA toolkit lacks. The toolkit's own
# must come first, since the folders may hold another version of them.
foreach(folder IN LISTS PACELINE_CUDA_INCLUDES)
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-idirafter,${folder}>")
endforeach()

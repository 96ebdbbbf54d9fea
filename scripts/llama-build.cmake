# Adjusts llama-cpp-python's build. CMake runs this at that project's `project()` call.

# Paceline does not use llama.cpp's `common` library, which takes half of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)

# With more than one row, the x86 kernel for Q8_0, Q5_0 and IQ4_NL walks four lines of weights side
# by side. The CPU's prefetcher does not follow that, so a pass of a few rows waits on memory for
# most of its time, and verifying a draft costs nearly what it saves. This has the kernel fetch its
# next four lines in order while it works on the present ones. No result changes.
set(kernel_file "${PROJECT_SOURCE_DIR}/vendor/llama.cpp/ggml/src/ggml-cpu/llamafile/sgemm.cpp")
set(loop_start "uint64_t a_delta = ((uint64_t)A[lda * (ii + 3) + l].d << 48)")
set(prefetch "if (jj == n0)
                    for (size_t at = 0; at < 4 * sizeof(TA); at += 64)
                        _mm_prefetch((const char *)(A + lda * (ii + 4) + 4 * l) + at, _MM_HINT_T0);
                ")

file(READ "${kernel_file}" kernel)
string(FIND "${kernel}" "${loop_start}" loop_at)
string(FIND "${kernel}" "${prefetch}" prefetch_at)
if(loop_at EQUAL -1)
    message(FATAL_ERROR "${CMAKE_CURRENT_LIST_FILE} does not fit this version of ${kernel_file}")
elseif(prefetch_at EQUAL -1)
    string(REPLACE "${loop_start}" "${prefetch}${loop_start}" kernel "${kernel}")
    file(WRITE "${kernel_file}" "${kernel}")
endif()

# Adjusts llama-cpp-python's build. CMake runs this at that project's `project()` call.

# Paceline does not use llama.cpp's `common` library, which takes half of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)

# With more than one row, the x86 kernel for Q8_0, Q5_0 and IQ4_NL walks four lines of weights side
# by side. The CPU's prefetcher does not follow that, so a pass of a few rows waits on memory for
# most of its time, and verifying a draft costs nearly what it saves. This has the kernel fetch its
# next four lines in order while it works on the present ones. No result changes.
#
# With two tiles of rows or more, a pass is bound by arithmetic, and on some CPUs the prefetch slows
# it. So the kernel is compiled twice, and those passes run the stock code.
set(kernel_file "${PROJECT_SOURCE_DIR}/vendor/llama.cpp/ggml/src/ggml-cpu/llamafile/sgemm.cpp")
file(READ "${kernel_file}" kernel)

function(replace_in_kernel old new)
    string(FIND "${kernel}" "${old}" at)
    if(at EQUAL -1)
        message(FATAL_ERROR "Paceline's llama-build.cmake does not fit this ${kernel_file}")
    endif()
    string(REPLACE "${old}" "${new}" kernel "${kernel}")
    set(kernel "${kernel}" PARENT_SCOPE)
endfunction()

if(NOT kernel MATCHES "FETCH_AHEAD")
    set(signature "    NOINLINE void gemm4xN(int64_t m0, int64_t m, int64_t n0, int64_t n) {")
    replace_in_kernel("template <int RN>\n${signature}" "template <int RN, bool FETCH_AHEAD = false>
${signature}
        if (!FETCH_AHEAD && n - n0 < 2 * RN)
            return gemm4xN<RN, true>(m0, m, n0, n);")

    set(loop_start "uint64_t a_delta = ((uint64_t)A[lda * (ii + 3) + l].d << 48)")
    replace_in_kernel("${loop_start}" "if (FETCH_AHEAD)
                    for (size_t at = 0; at < 4 * sizeof(TA); at += 64)
                        _mm_prefetch((const char *)(A + lda * (ii + 4) + 4 * l) + at, _MM_HINT_T0);
                ${loop_start}")
    file(WRITE "${kernel_file}" "${kernel}")
endif()

# Adjusts llama-cpp-python's build. CMake runs this at that project's `project()` call.

# Paceline does not use llama.cpp's `common` library, which takes half of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)

set(kernel_folder "${PROJECT_SOURCE_DIR}/vendor/llama.cpp/ggml/src/ggml-cpu")

function(replace_in_kernel old new)
    string(FIND "${kernel}" "${old}" at)
    if(at EQUAL -1)
        message(FATAL_ERROR "Paceline's llama-build.cmake does not fit this ${kernel_file}")
    endif()
    string(REPLACE "${old}" "${new}" kernel "${kernel}")
    set(kernel "${kernel}" PARENT_SCOPE)
endfunction()

# With more than one row, the x86 kernel for Q8_0, Q5_0 and IQ4_NL walks four lines of weights side
# by side. The CPU's prefetcher does not follow that, so a pass of a few rows waits on memory for
# most of its time, and verifying a draft costs nearly what it saves. This has the kernel fetch its
# next four lines in order while it works on the present ones. No result changes.
#
# With two tiles of rows or more, a pass is bound by arithmetic, and on some CPUs the prefetch slows
# it. So the kernel is compiled twice, and those passes run the stock code.
set(kernel_file "${kernel_folder}/llamafile/sgemm.cpp")
file(READ "${kernel_file}" kernel)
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

# The quick kernel for flash attention works on tiles of 64 rows, and shorter passes go row by row.
# But a chunk of prompt beside running streams is shorter. This has the kernel work on only the rows
# that there are, and uses it from 10 rows on if most of them attend to the same cells. It adds up in
# F32 where row by row uses F16, so logits move as they do between batches of two shapes.
set(kernel_file "${kernel_folder}/ops.cpp")
file(READ "${kernel_file}" kernel)

if(NOT kernel MATCHES "has_dense_mask")
    set(neighbour "static void ggml_compute_forward_flash_attn_ext_f16_one_chunk(")
    replace_in_kernel("${neighbour}" "static bool has_dense_mask(const ggml_tensor * mask, int64_t rows) {
    const ggml_fp16_t masked = 0xfc00;
    int64_t seen = 0, seen_by_any = 0;
    for (int64_t cell = 0; mask && rows > 8 && cell < mask->ne[0]; cell += 16) {
        int64_t seers = 0;
        for (int64_t row = 0; row < rows; row++)
            seers += ((const ggml_fp16_t *) ((const char *) mask->data + row*mask->nb[1]))[cell] != masked;
        seen += seers;
        seen_by_any += seers > 0;
    }
    return seen > seen_by_any * (6 + rows / 3);
}

${neighbour}")
    replace_in_kernel("neq1 >= Q_TILE_SZ);" "(neq1 >= Q_TILE_SZ || has_dense_mask(dst->src[3], neq1)));")
    replace_in_kernel("K_f32, Q_TILE_SZ, DK, KV_TILE_SZ)" "K_f32, tile_rows, DK, KV_TILE_SZ)")
    replace_in_kernel("V32, Q_TILE_SZ, KV_TILE_SZ, DV)" "V32, tile_rows, KV_TILE_SZ, DV)")
    set(softmax "; tq++) {\n                float * kq_row")
    replace_in_kernel("tq < Q_TILE_SZ${softmax}" "tq < tile_rows${softmax}")
    file(WRITE "${kernel_file}" "${kernel}")
endif()

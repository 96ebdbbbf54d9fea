// Repacking is a transposition, and changes no size. For each block in turn, a panel has the first
// scale of all its 32 rows, any second scale likewise, then the first word of all rows, and so on.
//
// A vector of words thus has one row in each lane. Four activations are broadcast against it, so a
// product needs no sum across lanes, and reads its weights strictly in order.
#include "repack.h"

#include <emmintrin.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace paceline {
namespace {

// Q5_0 and Q5_1 have weight i's fifth bit at bit i. It moves to the byte that the weight has in its
// word, at the bit of that word's number, where one shift and one mask reach it.
uint32_t spread_fifth_bits(uint32_t bits) {
    uint32_t spread = 0;
    for (int word = 0; word < 8; word++)
        spread |= ((bits >> 4 * word & 0xf) * 0x00204081u & 0x01010101u) << word;
    return spread;
}

// Transposes four rows' words in 4x4 squares. A block has four or more, so the last may overlap.
void transpose_words(const uint8_t* from, size_t row_bytes, int count, uint32_t flipped,
                     uint32_t* to) {
    const __m128 flip = _mm_castsi128_ps(_mm_set1_epi32(flipped));
    for (int next = 0; next < count; next += 4) {
        const int word = std::min(next, count - 4);
        __m128 square[4];
        for (int i = 0; i < 4; i++)
            memcpy(&square[i], from + i * row_bytes + 4 * word, sizeof(__m128));
        _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
        for (int i = 0; i < 4; i++)
            _mm_storeu_ps(reinterpret_cast<float*>(to + (word + i) * PANEL_ROWS),
                          _mm_xor_ps(square[i], flip));
    }
}

}  // namespace

void repack_panel(const BlockLayout& layout, const uint8_t* from, int rows, int64_t blocks,
                  uint8_t* to) {
    const size_t bytes = layout.bytes(), row_bytes = bytes * blocks;
    // One read in order is much quicker than 32 side by side, and brings the rows into the cache.
    thread_local std::vector<uint8_t> panel;
    panel.assign(from, from + rows * row_bytes);
    panel.resize(PANEL_ROWS * row_bytes);
    from = panel.data();

    // The dot product instructions take unsigned weights.
    const uint32_t signs = layout.type == ggml::Type::Q8_0 ? 0x80808080 : 0;
    const bool has_fifth_bits = layout.type == ggml::Type::Q5_0 || layout.type == ggml::Type::Q5_1;
    const int scales = layout.scales, scale_bytes = layout.scale_bytes;
    for (int64_t block = 0; block < blocks; block++, from += bytes, to += PANEL_ROWS * bytes) {
        for (int i = 0; i < scales; i++)
            for (int row = 0; row < PANEL_ROWS; row++) {
                const uint8_t* scale = from + row * row_bytes + layout.scales_at;
                if (scale_bytes == 1)
                    to[row] = *scale;
                else
                    memcpy(to + 2 * (i * PANEL_ROWS + row), scale + 2 * i, 2);
            }
        auto* words = reinterpret_cast<uint32_t*>(to + PANEL_ROWS * scales * scale_bytes);
        for (int row = 0; row < PANEL_ROWS; row += 4)
            transpose_words(from + row * row_bytes + layout.words_at, row_bytes, layout.words,
                            signs, words + row);
        if (has_fifth_bits) std::transform(words, words + PANEL_ROWS, words, spread_fifth_bits);
    }
}

}  // namespace paceline

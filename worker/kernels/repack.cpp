// Repacking is a transposition, and changes no size. For each block in turn, a panel has the first
// scale of all its 32 rows, any second scale likewise, then the first word of all rows, and so on.
//
// A vector of words thus has one row in each lane. Four activations are broadcast against it, so a
// product needs no sum across lanes, and reads its weights strictly in order.
#include "repack.h"

#include <cstring>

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

}  // namespace

void repack_panel(const BlockLayout& layout, const uint8_t* from, int rows, int64_t blocks,
                  uint8_t* to) {
    const int bytes = layout.bytes(), scale_bytes = layout.scale_bytes, count = layout.words;
    // The dot product instructions take unsigned weights.
    const uint32_t signs = layout.type == ggml::Type::Q8_0 ? 0x80808080 : 0;
    const bool has_fifth_bits = layout.type == ggml::Type::Q5_0 || layout.type == ggml::Type::Q5_1;
    if (rows < PANEL_ROWS) memset(to, 0, PANEL_ROWS * bytes * blocks);
    for (int64_t block = 0; block < blocks; block++, to += PANEL_ROWS * bytes) {
        auto* words = reinterpret_cast<uint32_t*>(to + PANEL_ROWS * layout.scales * scale_bytes);
        for (int row = 0; row < rows; row++) {
            const uint8_t* source = from + (row * blocks + block) * bytes;
            if (scale_bytes == 1)
                to[row] = source[layout.scales_at];
            else
                for (int i = 0; i < layout.scales; i++)
                    memcpy(to + 2 * (i * PANEL_ROWS + row), source + layout.scales_at + 2 * i, 2);
            for (int i = 0; i < count; i++) {
                uint32_t word;
                memcpy(&word, source + layout.words_at + 4 * i, 4);
                words[i * PANEL_ROWS + row] = word ^ signs;
            }
            if (has_fifth_bits) words[row] = spread_fifth_bits(words[row]);
        }
    }
}

}  // namespace paceline

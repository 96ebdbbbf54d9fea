// The block layouts of the quantized types, and their repacking into panels: see repack.cpp.
#pragma once

#include "kernels.h"

namespace paceline {

// How a file stores one block of a row: a scale or two, and the rest as 32-bit words.
struct BlockLayout {
    ggml::Type type;
    int weights;
    int scales_at, scales, scale_bytes;
    int words_at, words;

    constexpr int bytes() const { return scales * scale_bytes + 4 * words; }
    constexpr size_t panel_bytes(int64_t columns) const {
        return size_t(PANEL_ROWS) * bytes() * (columns / weights);
    }
};

constexpr BlockLayout LAYOUTS[] = {
    {ggml::Type::Q8_0, 32, 0, 1, 2, 2, 8},   {ggml::Type::Q4_0, 32, 0, 1, 2, 2, 4},
    {ggml::Type::Q5_0, 32, 0, 1, 2, 2, 5},   {ggml::Type::Q5_1, 32, 0, 2, 2, 4, 5},
    {ggml::Type::MXFP4, 32, 0, 1, 1, 1, 4},  {ggml::Type::Q4_K, 256, 0, 2, 2, 4, 35},
    {ggml::Type::Q5_K, 256, 0, 2, 2, 4, 43}, {ggml::Type::Q6_K, 256, 208, 1, 2, 0, 52},
};

// Null for a type that has no kernel.
constexpr const BlockLayout* layout_of(ggml::Type type) {
    for (const BlockLayout& layout : LAYOUTS)
        if (layout.type == type) return &layout;
    return nullptr;
}

// Writes one panel from `rows` rows in the file's layout, and pads it with rows of scale zero.
void repack_panel(const BlockLayout&, const uint8_t* from, int rows, int64_t blocks, uint8_t* to);

}  // namespace paceline

// A decoder for each type of weights. It reads one block of LANES rows of a panel, a row in each
// lane. A block has groups of GROUP weights that share a scale, and a weight is
//
//     scale(group) * (quant - BIAS) + offset of the group
//
// `quants(group, i)` gives the group's weights 4i to 4i + 3, as unsigned bytes of up to LARGEST.
// `offsets(sums)` is what the offsets add to a product, given each group's sum of activations.
#pragma once

#include "../repack.h"
#include "simd.h"

namespace paceline {
namespace {

constexpr uint32_t EACH_BYTE = 0x01010101;

template <ggml::Type TYPE, int GROUP_WEIGHTS, int LARGEST_QUANT, int QUANT_BIAS>
struct Block {
    static constexpr BlockLayout LAYOUT = *layout_of(TYPE);
    static constexpr int GROUP = GROUP_WEIGHTS, GROUPS = LAYOUT.weights / GROUP;
    static constexpr int LARGEST = LARGEST_QUANT, BIAS = QUANT_BIAS;
    // A type has either a bias or offsets.
    static constexpr bool HAS_OFFSET = BIAS == 0;

    const uint8_t* data;  // the panel's block
    int row;              // of the first lane

    INLINE Floats half(int index) const {
        return load_halves(data + 2 * (index * PANEL_ROWS + row));
    }

    INLINE Words word(int index) const {
        constexpr int SCALE_BYTES = LAYOUT.scales * LAYOUT.scale_bytes;
        return load<Words>(data + PANEL_ROWS * (SCALE_BYTES + 4 * index) + 4 * row);
    }

    // Extracts `count` bits, from bit `shift` up, from each byte of a word.
    INLINE Words bits(int index, int shift, int count) const {
        return word(index) >> shift & ((1 << count) - 1) * EACH_BYTE;
    }

    // Of a block of 32 weights, four words hold the first 16 in their low nibbles, the rest high.
    INLINE Words nibbles(int first_word, int i) const {
        return bits(first_word + i % 4, i / 4 * 4, 4);
    }

    INLINE Floats scale(int) const { return half(0); }
};

struct Q8_0 : Block<ggml::Type::Q8_0, 32, 255, 128> {
    INLINE Words quants(int, int i) const { return word(i); }
};

struct Q4_0 : Block<ggml::Type::Q4_0, 32, 15, 8> {
    INLINE Words quants(int, int i) const { return nibbles(0, i); }
};

struct Q5_0 : Block<ggml::Type::Q5_0, 32, 31, 16> {
    INLINE Words quants(int, int i) const { return nibbles(1, i) | bits(0, i, 1) << 4; }
};

struct Q5_1 : Block<ggml::Type::Q5_1, 32, 31, 0> {
    INLINE Words quants(int, int i) const { return nibbles(1, i) | bits(0, i, 1) << 4; }
    INLINE Floats offsets(const int16_t* sums) const { return half(1) * float(*sums); }
};

// A nibble is a sign, two bits of exponent and one of mantissa. Twice its value is an integer.
struct MXFP4 : Block<ggml::Type::MXFP4, 32, 24, 12> {
    INLINE Words quants(int, int i) const {
        const __m128i biased =
            _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
        return look_up(biased, nibbles(0, i));
    }

    // The scale is 2^(byte - 128). The two subnormal ones, below 1e-38, count as zero.
    INLINE Floats scale(int) const {
        return Floats(max((load_bytes(data + row) & 0xff) - 1, Ints{}) << 23);
    }
};

// The first three words have a scale and a minimum of six bits for each of eight groups.
template <ggml::Type TYPE, int LARGEST>
struct SixBitScales : Block<TYPE, 32, LARGEST, 0> {
    INLINE Floats scale(int group) const {
        return this->half(0) * to_floats(Ints(four(0, group / 4) >> 8 * (group % 4) & 0xff));
    }

    INLINE Floats offsets(const int16_t* sums) const {
        Ints total{};
        UNROLLED for (int group = 0; group < 8; group += 2) {
            const Words bytes = four(1, group / 4) >> 8 * (group % 4);
            const Words pair = (bytes & 0xff) | (bytes << 8 & 0xff0000);
            total = add_short_dot(total, pair, splat(load<int32_t>(sums + group)));
        }
        return -this->half(1) * to_floats(total);
    }

    // The scales (0) or minimums (1) of the first or the last four groups, a byte for each.
    INLINE Words four(int which, bool are_last) const {
        if (!are_last) return this->bits(which, 0, 6);
        return this->bits(2, 4 * which, 4) | this->bits(which, 6, 2) << 4;
    }
};

// Two groups share eight words, the first in the low nibbles.
struct Q4_K : SixBitScales<ggml::Type::Q4_K, 15> {
    INLINE Words quants(unsigned group, int i) const {
        return bits(3 + group / 2 * 8 + i, group % 2 * 4, 4);
    }
};

struct Q5_K : SixBitScales<ggml::Type::Q5_K, 31> {
    INLINE Words quants(unsigned group, int i) const {
        return bits(11 + group / 2 * 8 + i, group % 2 * 4, 4) | bits(3 + i, group, 1) << 4;
    }
};

// Each half of the block has 16 words of low nibbles, and 8 of the top two bits. Signed bytes of
// scale come last.
struct Q6_K : Block<ggml::Type::Q6_K, 16, 63, 32> {
    INLINE Words quants(unsigned group, int i) const {
        const int part = group / 8, within = group % 8;
        return bits(16 * part + within % 4 * 4 + i, within / 4 * 4, 4) |
               bits(32 + 8 * part + within % 2 * 4 + i, within / 2 * 2, 2) << 4;
    }

    INLINE Floats scale(int group) const {
        return half(0) * to_floats(Ints(word(48 + group / 4) << (24 - 8 * (group % 4))) >> 24);
    }
};

}  // namespace
}  // namespace paceline

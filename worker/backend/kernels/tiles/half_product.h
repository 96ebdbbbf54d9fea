// The inner loops of a product with F16 weights, in 16-bit integers: twice as many fit in an
// instruction as floats do.
//
// Each row of weights and each token is scaled to the same Euclidean length, and rounded. By the
// Cauchy-Schwarz inequality their whole dot product then fits in 32 bits, so it needs no blocks.
// The rounding costs about as much precision as llama.cpp's rounding of activations to F16.
#pragma once

#include <algorithm>
#include <cmath>

#include "../kernels.h"
#include "simd.h"

namespace paceline {
namespace {

constexpr float ROUNDED_LENGTH = 46000;  // its square is under 2^31, with room for the rounding
constexpr int HALF_VECTORS = 2, HALF_TOKENS = LANES == 16 ? 8 : 6;

INLINE Floats floats_at(const float* from) { return load<Floats>(from); }
INLINE Floats floats_at(const uint16_t* from) { return load_halves(from); }

// As `add_short_dot`, but in place: a tile leaves no register for the copies that GCC would make.
INLINE Ints add_pair_dot(Ints sum, Words a, Ints b) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    Ints products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
#endif
    return sum;
}

// Writes a row as pairs of integers, and returns their scale. That is not finite if a value is not.
// The columns' order changes, in the same way for weights and tokens.
template <class Value>
float round_row(const Value* row, int64_t columns, int32_t* pairs) {
    Floats sums[2] = {}, largest[2] = {};
    for (int64_t at = 0; at < columns; at += 2 * LANES)
        UNROLLED for (int i = 0; i < 2; i++) {
            const Floats value = floats_at(row + at + i * LANES), square = value * value;
            sums[i] += square, largest[i] = max(largest[i], square);
        }
    const float scale = std::max(std::sqrt(sum_of(sums[0] + sums[1])) / ROUNDED_LENGTH,
                                 std::sqrt(max_of(max(largest[0], largest[1]))) / INT16_MAX);
    const Floats factor = splat(scale > 0 ? 1 / scale : 0);
    const auto rounded = [&](int64_t at) { return Raw(nearest(floats_at(row + at) * factor)); };
    for (int64_t at = 0; at < columns; at += 2 * LANES)
        store(pairs + at / 2, SIMD(packs_epi32)(rounded(at), rounded(at + LANES)));
    return scale;
}

// Rounds LANES rows of weights into their lanes of a panel. Past the last row it repeats that.
Floats fill_lanes(const HalfTask& task, int first, int32_t* panel, int32_t* rounded) {
    const int64_t pairs = task.columns / 2;
    Floats scales;
    for (int lane = 0; lane < LANES; lane++) {
        const uint16_t* row = task.weights + std::min(first + lane, task.rows - 1) * task.columns;
        scales[lane] = round_row(row, task.columns, rounded + lane * pairs);
    }
    for (int64_t pair = 0; pair < pairs; pair += LANES) {
        Floats square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            square[i] = load<Floats>(rounded + i * pairs + pair);
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++)
            store(panel + (pair + i) * HALF_VECTORS * LANES, square[i]);
    }
    return scales;
}

template <int TOKENS>
__attribute__((noinline)) void half_tile(const HalfTask& task, const int32_t* panel,
                                         const Floats* scales, int64_t token, float* out,
                                         size_t stride) {
    const int64_t pairs = task.columns / 2;
    const int32_t* tokens = task.tokens + token * pairs;
    Ints sums[TOKENS][HALF_VECTORS] = {};
    int64_t pair = 0;
    do {
        Words weights[HALF_VECTORS];
        UNROLLED for (int v = 0; v < HALF_VECTORS; v++)
            weights[v] = load<Words>(panel + (pair * HALF_VECTORS + v) * LANES);
        UNROLLED for (int t = 0; t < TOKENS; t++) {
            const Ints both = splat(tokens[t * pairs + pair]);
            UNROLLED for (int v = 0; v < HALF_VECTORS; v++)
                sums[t][v] = add_pair_dot(sums[t][v], weights[v], both);
        }
    } while (++pair < pairs);
    UNROLLED for (int t = 0; t < TOKENS; t++)
        UNROLLED for (int v = 0; v < HALF_VECTORS; v++)
            store(out + t * stride + v * LANES,
                  to_floats(sums[t][v]) * scales[v] * task.scales[token + t]);
}

void multiply_halves(const HalfTask& task) {
    constexpr int TILE_ROWS = HALF_VECTORS * LANES;
    int32_t *panel = task.scratch, *rounded = panel + TILE_ROWS * task.columns / 2;
    for (int row = 0; row < task.rows; row += TILE_ROWS) {
        Floats scales[HALF_VECTORS];
        for (int v = 0; v < HALF_VECTORS; v++)
            scales[v] = fill_lanes(task, row + v * LANES, panel + v * LANES, rounded);
        const int rows = std::min(task.rows - row, TILE_ROWS);
        for (int64_t token = 0; token < task.token_count; token += HALF_TOKENS)
            with_count<HALF_TOKENS>(task.token_count - token, [&](auto count) {
                float* out = task.out + token * task.out_stride + row;
                if (rows == TILE_ROWS)
                    return half_tile<count.value>(task, panel, scales, token, out, task.out_stride);
                float padded[HALF_TOKENS * TILE_ROWS];
                half_tile<count.value>(task, panel, scales, token, padded, TILE_ROWS);
                for (int t = 0; t < count.value; t++)
                    std::copy_n(padded + t * TILE_ROWS, rows, out + t * task.out_stride);
            });
    }
}

}  // namespace
}  // namespace paceline

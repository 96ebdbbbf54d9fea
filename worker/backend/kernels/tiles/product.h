// The inner loops of a matrix product: one tile, for any decoder and any instruction set.
//
// Activations are rounded to bytes with a scale for each block, as in llama.cpp. Within a group the
// sum is exact, and the floating-point steps after it come in one fixed order. So a token's result
// depends on neither the other tokens, nor the threads, nor the instruction set.
// tests/worker/backend/kernels/reference.py is the plain version.
#pragma once

#include <algorithm>
#include <iterator>
#include <type_traits>

#include "formats.h"

namespace paceline {
namespace {

// A tile is TILE_VECTORS vectors of rows by up to TILE_TOKENS tokens, which fills the registers.
constexpr int TILE_VECTORS = 2;
template <class Format>
constexpr int TILE_TOKENS = LANES == 16 ? (Format::GROUPS == 1 ? 8 : 6)
                            : HAS_VNNI  ? 5
                                        : 4;
constexpr int PREFETCH_BYTES = 4096;

// One token's activations for one block. A TokenGroup has them by block, and then by token.
template <class Format>
struct Activations {
    int8_t quants[Format::LAYOUT.weights];
    float scale;
    // For each group, the sum of its quants, which an offset multiplies. With a bias instead, it is
    // multiplied already, and is the value that the dot product starts from.
    std::conditional_t<Format::HAS_OFFSET, int16_t, int32_t> sums[Format::GROUPS];
};

template <class Format>
INLINE void quantize_block(const float* values, Activations<Format>& out) {
    // Compared as integers, a NaN is the largest, and so reaches the result through the scale.
    Ints magnitudes{};
    UNROLLED for (int i = 0; i < Format::LAYOUT.weights; i += LANES)
        magnitudes = max(magnitudes, load<Ints>(values + i) & 0x7fffffff);
    const int32_t bits = max_of(magnitudes);
    const float largest = load<float>(&bits);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    out.scale = largest / 127;
    for (int group = 0; group < Format::GROUPS; group++) {
        Words sums{};
        UNROLLED for (int i = 0; i < Format::GROUP; i += LANES) {
            const int at = group * Format::GROUP + i;
            const Ints quants = nearest(load<Floats>(values + at) * inverse);
            store_bytes(out.quants + at, quants);
            sums += Words(quants);
        }
        out.sums[group] = int16_t(sum_of(Ints(sums))) * (Format::HAS_OFFSET ? 1 : -Format::BIAS);
    }
}

template <class Format>
void quantize(const TokenGroup& group, Range blocks) {
    auto* out = reinterpret_cast<Activations<Format>*>(group.activations);
    for (int token = 0; token < group.count; token++)
        for (int64_t block = blocks.begin; block < blocks.end; block++)
            quantize_block(group.tokens[token].in + block * Format::LAYOUT.weights,
                           out[block * group.count + token]);
}

// Weights are fetched ahead at an even pace, so that memory and arithmetic are busy together.
struct Prefetcher {
    uintptr_t next;
    int stride;

    INLINE void fetch(int count) {
        UNROLLED for (int i = 0; i < count; i++, next += stride)
            _mm_prefetch(reinterpret_cast<const char*>(next), _MM_HINT_T1);
    }
};

template <class Format, int TOKENS>
struct Tile {
    using Weights = Format[TILE_VECTORS];
    using Sums = Ints[TOKENS][TILE_VECTORS];
    static constexpr int STEPS = Format::GROUP / 4;
    // Cache lines of a panel for each group.
    static constexpr int LINES =
        divide_up(PANEL_ROWS * Format::LAYOUT.bytes(), CACHE_LINE * Format::GROUPS);

    // Groups in one turn of the loop. More would outgrow the cache of decoded instructions.
    static constexpr int AT_ONCE = TOKENS <= 2 || Format::GROUPS == 1 ? Format::GROUPS : 2;

    static INLINE Ints four(const Activations<Format>& token, int group, int step) {
        return splat(load<int32_t>(token.quants + group * Format::GROUP + 4 * step));
    }

    static INLINE void dot_with_vnni(const Weights& weights, const Activations<Format>* tokens,
                                     int group, Sums& sums, Prefetcher& ahead) {
        UNROLLED for (int step = 0; step < STEPS; step++) {
            ahead.fetch((step + 1) * LINES / STEPS - step * LINES / STEPS);
            Words quants[TILE_VECTORS];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                quants[v] = weights[v].quants(group, step);
            UNROLLED for (int t = 0; t < TOKENS; t++) {
                const Ints activations = four(tokens[t], group, step);
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                    add_dot(sums[t][v], quants[v], activations);
            }
        }
    }

    // Sums stay in 16 bits for as many steps as cannot overflow. Whole bytes would overflow at
    // once, so they go as two nibbles.
    static INLINE void dot_in_shorts(const Weights& weights, const Activations<Format>* tokens,
                                     int group, Sums& sums, Prefetcher& ahead) {
        constexpr bool IS_SPLIT = Format::LARGEST > 127;
        constexpr int RUN = IS_SPLIT || Format::LARGEST < 16 ? 8 : Format::LARGEST < 32 ? 4 : 2;
        ahead.fetch(LINES);
        UNROLLED for (int shift = 0; shift <= 4 * IS_SPLIT; shift += 4)
            UNROLLED for (int first = 0; first < STEPS; first += RUN) {
                Shorts pairs[TOKENS][TILE_VECTORS] = {};
                UNROLLED for (int step = first; step < first + RUN; step++) {
                    Words quants[TILE_VECTORS];
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                        quants[v] = weights[v].quants(group, step);
                        if (IS_SPLIT) quants[v] = quants[v] >> shift & 15 * EACH_BYTE;
                    }
                    UNROLLED for (int t = 0; t < TOKENS; t++) {
                        const Ints activations = four(tokens[t], group, step);
                        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                            pairs[t][v] += pair_products(quants[v], activations);
                            // Keeps the compiler from regrouping the sums, which spills them.
                            asm("" : "+x"(pairs[t][v]));
                        }
                    }
                }
                UNROLLED for (int t = 0; t < TOKENS; t++)
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                        sums[t][v] += widen(pairs[t][v], 1 << shift);
                // Likewise, activations are loaded again for the next run, and not kept.
                asm volatile("" ::: "memory");
            }
    }

    static INLINE void add_group(const Weights& weights, const Activations<Format>* tokens,
                                 int group, const Floats (&scales)[TILE_VECTORS],
                                 Floats (&block)[TOKENS][TILE_VECTORS], Prefetcher& ahead) {
        Sums sums = {};
        if constexpr (!Format::HAS_OFFSET) {
            UNROLLED for (int t = 0; t < TOKENS; t++)
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                    sums[t][v] = splat(tokens[t].sums[group]);
        }
        if constexpr (HAS_VNNI)
            dot_with_vnni(weights, tokens, group, sums, ahead);
        else
            dot_in_shorts(weights, tokens, group, sums, ahead);
        UNROLLED for (int t = 0; t < TOKENS; t++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                const Floats dot = to_floats(sums[t][v]);
                const bool is_all = Format::GROUPS == 1 && !Format::HAS_OFFSET;
                block[t][v] = is_all ? dot * scales[v] : fma(dot, scales[v], block[t][v]);
            }
    }

    // Multiplies the tile's rows of a panel, from `row` on, by a group of tokens.
    __attribute__((noinline)) static void multiply(const PanelTask& task, const TokenGroup& group,
                                                   int row, Prefetcher& prefetcher) {
        Prefetcher ahead = prefetcher;
        const auto* tokens = reinterpret_cast<const Activations<Format>*>(group.activations);
        const uint8_t* data = task.weights;
        Floats totals[TOKENS][TILE_VECTORS] = {};
        for (int64_t left = task.blocks; left; left--) {
            Weights weights;
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                weights[v].data = data, weights[v].row = (LANES == 16 ? 0 : row) + v * LANES;
            Floats block[TOKENS][TILE_VECTORS] = {};
            Floats scales[Format::GROUPS][TILE_VECTORS];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                UNROLLED for (int g = 0; g < Format::GROUPS; g++)
                    scales[g][v] = weights[v].scale(g);
                if constexpr (Format::HAS_OFFSET) {
                    UNROLLED for (int t = 0; t < TOKENS; t++)
                        block[t][v] = weights[v].offsets(tokens[t].sums);
                }
            }
            ROLLED for (int first = 0; first < Format::GROUPS; first += AT_ONCE)
                UNROLLED for (int i = 0; i < AT_ONCE; i++)
                    add_group(weights, tokens, first + i, scales[first + i], block, ahead);
            UNROLLED for (int t = 0; t < TOKENS; t++)
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                    totals[t][v] = fma(block[t][v], splat(tokens[t].scale), totals[t][v]);
            data += PANEL_ROWS * Format::LAYOUT.bytes(), tokens += TOKENS;
        }
        prefetcher = ahead;

        const int rows = task.rows - row;
        UNROLLED for (int t = 0; t < TOKENS; t++) {
            float* out = group.tokens[t].out + task.first_row + row;
            float padded[TILE_VECTORS * LANES];
            float* to = rows >= TILE_VECTORS * LANES ? out : padded;
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                store(to + v * LANES, totals[t][v]);
            if (to != out) __builtin_memcpy(out, padded, rows * sizeof(float));
        }
    }
};

template <class Format>
void multiply(const PanelTask& task) {
    constexpr int TILE_ROWS = TILE_VECTORS * LANES;
    // A single tile prefetches a little ahead of itself. Several share prefetching the next panel.
    const int tiles = task.group_count * (PANEL_ROWS / TILE_ROWS);
    Prefetcher ahead{tiles == 1 ? uintptr_t(task.weights) + PREFETCH_BYTES : uintptr_t(task.next),
                     int(divide_up(CACHE_LINE, tiles))};
    for (int i = 0; i < task.group_count; i++)
        for (int row = 0; row < task.rows; row += TILE_ROWS)
            with_count<TILE_TOKENS<Format>>(task.groups[i].count, [&](auto tokens) {
                Tile<Format, tokens.value>::multiply(task, task.groups[i], row, ahead);
            });
}

template <class... Formats>
ProductKernel product_kernel_among(ggml::Type type) {
    static constexpr ggml::Type TYPES[] = {Formats::LAYOUT.type...};
    static constexpr ProductKernel KERNELS[] = {
        {TILE_TOKENS<Formats>, sizeof(Activations<Formats>), quantize<Formats>,
         multiply<Formats>}...};
    return KERNELS[std::find(std::begin(TYPES), std::end(TYPES), type) - TYPES];
}

constexpr auto product_kernel =
    product_kernel_among<Q8_0, Q4_0, Q5_0, Q5_1, MXFP4, Q4_K, Q5_K, Q6_K>;

}  // namespace
}  // namespace paceline

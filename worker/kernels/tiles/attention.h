// The inner loops of attention, in F32, with an online softmax over blocks of cells.
//
// A block's keys and values are converted once, and then serve all tokens and all query heads of
// their KV head. The keys are transposed, so both products are the same tile and sum across no lanes.
// tests/worker/kernels/reference.py is the plain version.
#pragma once

#include <algorithm>
#include <cmath>

#include "../kernels.h"
#include "simd.h"

namespace paceline {
namespace {

constexpr int QUERY_TILE = 6, COLUMN_VECTORS = LANES == 16 ? 4 : 2;
constexpr int16_t HALF_MINUS_INFINITY = int16_t(0xfc00);

void visible(const uint16_t* mask, int64_t columns, uint32_t* bits) {
    for (; columns >= 32; columns -= 32, mask += 32) *bits++ = ~halves_equal(mask, HALF_MINUS_INFINITY);
    if (columns) *bits = 0;
    for (int i = 0; i < columns; i++) *bits |= uint32_t(int16_t(mask[i]) != HALF_MINUS_INFINITY) << i;
}

// LANES of a head's elements in one cell.
template <ggml::Type TYPE>
INLINE Floats elements(const uint8_t* head, int first) {
    if (TYPE == ggml::Type::F16) return load_halves(head + 2 * first);
    const uint8_t* block = head + first / 32 * 34;  // Q8_0: a scale, and 32 signed bytes
    return to_floats(load_bytes(block + 2 + first % 32)) * _cvtsh_ss(load<uint16_t>(block));
}

// The addresses of a block's cells. A short block repeats its last cell, which the mask hides.
struct BlockCells {
    const uint8_t* at[BLOCK_CELLS];

    BlockCells(const Cache& cache, const int32_t* cells, int count) {
        for (int i = 0; i < BLOCK_CELLS; i++)
            at[i] = cache.data + cells[std::min(i, count - 1)] * cache.cell_stride;
    }
};

template <ggml::Type TYPE>
void transpose_keys(const BlockCells& cells, int count, size_t offset, int size, float* tile) {
    for (int cell = 0; cell < count; cell += LANES)
        for (int first = 0; first < size; first += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = elements<TYPE>(cells.at[cell + i] + offset, first);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) store(tile + (first + i) * BLOCK_CELLS + cell, square[i]);
        }
}

template <ggml::Type TYPE>
void convert_values(const BlockCells& cells, int count, size_t offset, int size, float* tile) {
    for (int cell = 0; cell < count; cell++)
        for (int first = 0; first < size; first += LANES)
            store(tile + cell * size + first, elements<TYPE>(cells.at[cell] + offset, first));
}

// Walks the next block's cells in the order of their addresses, a few cache lines at a time. A
// head's part of a cell is too short for the CPU's own prefetcher.
struct CellPrefetcher {
    const Cache& cache;
    const int32_t *cell, *end;
    size_t cell_bytes, done = 0;

    INLINE void fetch(int lines) {
        for (; lines > 0 && cell < end; lines--) {
            _mm_prefetch(reinterpret_cast<const char*>(cache.data + *cell * cache.cell_stride + done), _MM_HINT_T1);
            if ((done += CACHE_LINE) >= cell_bytes) done = 0, cell++;
        }
    }
};

// out[query][column] (+)= sum over i of left[query][i] * right[i][column]
struct SmallProduct {
    const float* left;
    int left_stride;
    const float* right;
    float* out;
    int stride;  // of `right` and `out`
    int depth;
    bool accumulates;

    template <int QUERIES, int VECTORS>
    void tile(int query, int column, CellPrefetcher& ahead, int lines) const {
        Floats sums[QUERIES][VECTORS];
        float* to = out + query * stride + column;
        UNROLLED for (int q = 0; q < QUERIES; q++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[q][v] = accumulates ? load<Floats>(to + q * stride + v * LANES) : Floats{};
        const float *factors = left + query * left_stride, *from = right + column;
        for (int i = 0; i < depth; i++, from += stride) {
            ahead.fetch(lines);
            Floats row[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) row[v] = load<Floats>(from + v * LANES);
            UNROLLED for (int q = 0; q < QUERIES; q++) {
                const Floats factor = splat(factors[q * left_stride + i]);
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[q][v] = fma(factor, row[v], sums[q][v]);
            }
        }
        UNROLLED for (int q = 0; q < QUERIES; q++)
            UNROLLED for (int v = 0; v < VECTORS; v++) store(to + q * stride + v * LANES, sums[q][v]);
    }

    void run(int queries, int columns, CellPrefetcher& ahead) const {
        const int tiles = divide_up(queries, QUERY_TILE);
        for (int column = 0; column < columns; column += COLUMN_VECTORS * LANES)
            for (int i = 0; i < tiles; i++) {
                const Range own = Range{0, queries}.part(i, tiles);
                with_count<QUERY_TILE>(own.size(), [&](auto count) {
                    with_count<COLUMN_VECTORS>((columns - column) / LANES, [&](auto vectors) {
                        tile<decltype(count)::value, vectors.value>(own.begin, column, ahead, tiles == 1 ? 2 : i < 2);
                    });
                });
            }
    }
};

void gather_mask(const uint16_t* mask, const int32_t* columns, int count, float* out) {
    uint16_t gathered[BLOCK_CELLS];
    const uint16_t* halves = gathered;
    if (count == BLOCK_CELLS && columns[count - 1] - columns[0] == count - 1)
        halves = mask + columns[0];
    else
        for (int i = 0; i < BLOCK_CELLS; i++) gathered[i] = i < count ? mask[columns[i]] : HALF_MINUS_INFINITY;
    for (int i = 0; i < BLOCK_CELLS; i += LANES) store(out + i, load_halves(halves + i));
}

INLINE Floats tanh(Floats x) {
    const Ints sign = Ints(x) & INT32_MIN;
    const Floats small = exp(Floats(Ints(x) ^ sign) * -2.0f);
    return Floats(Ints((1.0f - small) / (1.0f + small)) | sign);
}

// Turns a query's scores into weights, and rescales what it has summed if there is a new maximum.
INLINE void weigh(float* scores, const float* mask, float softcap, Softmax& softmax, float* sums, int size) {
    constexpr int VECTORS = BLOCK_CELLS / LANES;
    const Floats hidden = splat(-INFINITY);
    Floats masked[VECTORS], largest = hidden;
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        Floats score = load<Floats>(scores + v * LANES);
        if (softcap != 0) score = tanh(score) * softcap;
        const Floats bias = load<Floats>(mask + v * LANES);
        masked[v] = bias == hidden ? hidden : score + bias;
        largest = max(largest, masked[v]);
    }
    if (const float block_max = max_of(largest); block_max > softmax.max) {
        const Floats factor = exp(splat(softmax.max - block_max));
        for (int i = 0; i < size; i += LANES) store(sums + i, load<Floats>(sums + i) * factor);
        softmax = {block_max, softmax.sum * factor[0]};
    }
    Floats total{};
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const Floats weight = exp(masked[v] - softmax.max);
        store(scores + v * LANES, weight);
        total += weight;
    }
    softmax.sum += sum_of(total);
}

void attend(const AttentionTask& task) {
    using ggml::Type;
    const Cache &keys = task.keys, &values = task.values;
    const auto read_keys = keys.type == Type::F16 ? transpose_keys<Type::F16> : transpose_keys<Type::Q8_0>;
    const auto read_values = values.type == Type::F16 ? convert_values<Type::F16> : convert_values<Type::Q8_0>;
    const int queries = task.tokens * task.group;
    float* masks = task.scratch;
    float* scores = masks + task.tokens * BLOCK_CELLS;
    float* tile = scores + queries * BLOCK_CELLS;

    for (int first = 0; first < task.cell_count; first += BLOCK_CELLS) {
        const int count = std::min(task.cell_count - first, BLOCK_CELLS);
        const int32_t* cells = task.cells + first;
        const int32_t* next_end = cells + std::min(task.cell_count - first, 2 * BLOCK_CELLS);
        CellPrefetcher next_keys{keys, cells + count, next_end, task.heads * keys.head_stride};
        CellPrefetcher next_values{values, cells + count, next_end, task.heads * values.head_stride};
        const BlockCells key_cells(keys, cells, count), value_cells(values, cells, count);
        for (int token = 0; token < task.tokens; token++)
            gather_mask(task.masks[token], task.columns + first, count, masks + token * BLOCK_CELLS);

        for (int head = 0; head < task.heads; head++) {
            float* sums = task.sums + head * queries * values.head_size;
            read_keys(key_cells, count, head * keys.head_stride, keys.head_size, tile);
            SmallProduct{task.queries + head * queries * keys.head_size, keys.head_size, tile, scores,
                         BLOCK_CELLS, keys.head_size, false}
                .run(queries, round_up(count, LANES), next_keys);
            for (int token = 0, query = 0; token < task.tokens; token++)
                for (int i = 0; i < task.group; i++, query++)
                    weigh(scores + query * BLOCK_CELLS, masks + token * BLOCK_CELLS, task.softcap,
                          task.softmax[head * queries + query], sums + query * values.head_size,
                          values.head_size);
            read_values(value_cells, count, head * values.head_stride, values.head_size, tile);
            SmallProduct{scores, BLOCK_CELLS, tile, sums, values.head_size, count, true}
                .run(queries, values.head_size, next_values);
        }
    }
}

}  // namespace
}  // namespace paceline

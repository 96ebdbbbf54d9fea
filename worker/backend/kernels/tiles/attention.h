// The inner loops of attention, in F32, with an online softmax over blocks of cells.
//
// A block's keys and values are read from memory once, and serve all tokens and all query heads of
// their KV head. Up to FEW_QUERIES read them in place. For more, they are converted to F32 first.
// tests/worker/backend/kernels/reference.py is the plain version.
#pragma once

#include <algorithm>
#include <cmath>

#include "../kernels.h"
#include "simd.h"

namespace paceline {
namespace {

constexpr int FEW_QUERIES = 16;
// Tiles that fill the registers: queries by four cells, and queries by vectors of columns.
constexpr int DOT_QUERIES = LANES == 16 ? 6 : 3;
constexpr int SUM_QUERIES = 6, SUM_VECTORS = LANES == 16 ? 4 : 2;
constexpr int16_t HALF_MINUS_INFINITY = int16_t(0xfc00);

void visible(const uint16_t* mask, int64_t columns, uint32_t* bits) {
    for (; columns >= 32; columns -= 32, mask += 32)
        *bits++ = ~halves_equal(mask, HALF_MINUS_INFINITY);
    if (columns) *bits = 0;
    for (int i = 0; i < columns; i++)
        *bits |= uint32_t(int16_t(mask[i]) != HALF_MINUS_INFINITY) << i;
}

// Prefetches the next block's cells in the order of their addresses, a few lines at a time. A
// head's part of a cell is too short for the CPU's own prefetcher.
class CellPrefetcher {
public:
    CellPrefetcher(const Cache& cache, int heads, const int32_t* cells, const int32_t* end)
        : cache(&cache), cell_bytes(heads * cache.head_stride), cell(cells), end(end) {}

    INLINE void fetch(int lines) {
        for (; lines > 0; lines--, next += CACHE_LINE) {
            if (next >= cell_end) {
                if (cell == end) return;
                next = uintptr_t(cache->data) + *cell++ * cache->cell_stride;
                cell_end = next + cell_bytes;
                next -= next % CACHE_LINE;
            }
            _mm_prefetch(reinterpret_cast<const char*>(next), _MM_HINT_T1);
        }
    }

private:
    const Cache* cache;
    size_t cell_bytes;
    const int32_t *cell, *end;
    uintptr_t next = 0, cell_end = 0;
};

// The keys or the values of a block of cells.
struct CacheBlock {
    const Cache& cache;
    const int count;
    // Where each cell starts. A short block repeats its last one, which the mask hides.
    const uint8_t* cells[BLOCK_CELLS];
    CellPrefetcher ahead;

    CacheBlock(const Cache& cache, const AttentionTask& task, int first)
        : cache(cache),
          count(std::min(task.cell_count - first, BLOCK_CELLS)),
          ahead(cache, task.heads, task.cells + first + count,
                task.cells + std::min(task.cell_count, first + 2 * BLOCK_CELLS)) {
        for (int i = 0; i < BLOCK_CELLS; i++)
            cells[i] = cache.data + task.cells[first + std::min(i, count - 1)] * cache.cell_stride;
    }

    // The cache lines to prefetch in each step, if one head's part of a cell takes `steps` steps.
    int lines(int steps) const { return divide_up(cache.head_stride, CACHE_LINE * steps); }
};

// The two kinds of matrix that the tiles read. `at` gives LANES columns of a row.
template <ggml::Type TYPE>
struct CachedHead {
    const uint8_t* const* cells;
    size_t offset;

    INLINE Floats at(int cell, unsigned column) const {
        const uint8_t* head = cells[cell] + offset;
        if (TYPE == ggml::Type::F16) return load_halves(head + 2 * column);
        const uint8_t* block = head + column / 32 * 34;  // Q8_0: a scale, and 32 signed bytes
        return to_floats(load_bytes(block + 2 + column % 32)) * _cvtsh_ss(load<uint16_t>(block));
    }
};

struct FloatMatrix {
    float* data;
    size_t stride;

    INLINE float* row(int index) const { return data + index * stride; }
    INLINE Floats at(int index, int column) const { return load<Floats>(row(index) + column); }
    FloatMatrix from(int index) const { return {row(index), stride}; }
};

// Calls call(first, Count<n>) for nearly equal tiles of up to MOST queries.
template <int MOST, class Call>
INLINE void for_query_tiles(int queries, Call call) {
    for (int first = 0, tiles = divide_up(queries, MOST); tiles; tiles--) {
        const int count = unsigned(queries - first) / tiles;
        with_count<MOST>(count, [&](auto constant) { call(first, constant); });
        first += count;
    }
}

// scores[query][cell] = queries[query] . keys[cell]
template <int QUERIES, class Keys>
void dot_tile(FloatMatrix queries, Keys keys, int cells, FloatMatrix scores,
              CellPrefetcher& prefetcher, int lines) {
    CellPrefetcher ahead = prefetcher;
    for (int first = 0; first < cells; first += LANES) {
        Floats partial[QUERIES][LANES / 4];
        ROLLED for (int four = 0; four < LANES / 4; four++) {
            ahead.fetch(4 * lines);
            Floats sums[QUERIES][4] = {};
            for (size_t column = 0; column < queries.stride; column += LANES)
                UNROLLED for (int i = 0; i < 4; i++) {
                    const Floats key = keys.at(first + 4 * four + i, column);
                    UNROLLED for (int q = 0; q < QUERIES; q++)
                        sums[q][i] = fma(queries.at(q, column), key, sums[q][i]);
                }
            UNROLLED for (int q = 0; q < QUERIES; q++)
                partial[q][four] = sum_within_parts(sums[q]);
        }
        UNROLLED for (int q = 0; q < QUERIES; q++)
            store(scores.row(q) + first, sum_across_parts(partial[q]));
    }
    prefetcher = ahead;
}

// out[query][column] += the sum over i below `depth` of left[query][i] * right[i][column]
template <int QUERIES, int VECTORS, class Right>
void sum_tile(FloatMatrix left, Right right, int depth, FloatMatrix out, int column,
              CellPrefetcher& prefetcher, int lines) {
    CellPrefetcher ahead = prefetcher;
    Floats sums[QUERIES][VECTORS];
    UNROLLED for (int q = 0; q < QUERIES; q++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[q][v] = out.at(q, column + v * LANES);
    for (int i = 0; i < depth; i++) {
        ahead.fetch(lines);
        Floats row[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            row[v] = right.at(i, column + v * LANES);
        UNROLLED for (int q = 0; q < QUERIES; q++) {
            const Floats factor = splat(left.row(q)[i]);
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[q][v] = fma(factor, row[v], sums[q][v]);
        }
    }
    UNROLLED for (int q = 0; q < QUERIES; q++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            store(out.row(q) + column + v * LANES, sums[q][v]);
    prefetcher = ahead;
}

template <class Right>
void add_product(FloatMatrix left, int queries, Right right, int depth, int columns,
                 FloatMatrix out, CacheBlock& block) {
    constexpr int WIDTH = SUM_VECTORS * LANES;
    const int lines = block.lines(divide_up(queries, SUM_QUERIES) * divide_up(columns, WIDTH));
    for (int column = 0; column < columns; column += WIDTH)
        for_query_tiles<SUM_QUERIES>(queries, [&](int first, auto count) {
            with_count<SUM_VECTORS>((columns - column) / LANES, [&](auto vectors) {
                sum_tile<decltype(count)::value, vectors.value>(
                    left.from(first), right, depth, out.from(first), column, block.ahead, lines);
            });
        });
}

template <ggml::Type TYPE>
void score(FloatMatrix queries, int count, CacheBlock& block, int head, FloatMatrix scores,
           float* scratch) {
    const CachedHead<TYPE> keys{block.cells, head * block.cache.head_stride};
    if (count <= FEW_QUERIES) {
        const int lines = block.lines(divide_up(count, DOT_QUERIES));
        return for_query_tiles<DOT_QUERIES>(count, [&](int first, auto tile) {
            dot_tile<tile.value>(queries.from(first), keys, block.count, scores.from(first),
                                 block.ahead, lines);
        });
    }
    // With a cell in each lane, no sums across lanes are needed.
    const FloatMatrix transposed{scratch, BLOCK_CELLS};
    for (int cell = 0; cell < block.count; cell += LANES)
        for (int column = 0; column < block.cache.head_size; column += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                square[i] = keys.at(cell + i, column);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                store(transposed.row(column + i) + cell, square[i]);
        }
    std::fill_n(scores.data, count * BLOCK_CELLS, 0.0f);
    add_product(queries, count, transposed, block.cache.head_size, round_up(block.count, LANES),
                scores, block);
}

template <ggml::Type TYPE>
void add_values(FloatMatrix weights, int count, CacheBlock& block, int head, FloatMatrix sums,
                float* scratch) {
    const CachedHead<TYPE> values{block.cells, head * block.cache.head_stride};
    const int size = block.cache.head_size;
    if (count <= FEW_QUERIES)
        return add_product(weights, count, values, block.count, size, sums, block);
    const FloatMatrix converted{scratch, size_t(size)};
    for (int cell = 0; cell < block.count; cell++)
        for (int column = 0; column < size; column += LANES)
            store(converted.row(cell) + column, values.at(cell, column));
    add_product(weights, count, converted, block.count, size, sums, block);
}

void gather_mask(const uint16_t* mask, const int32_t* columns, int count, float* out) {
    uint16_t gathered[BLOCK_CELLS];
    const uint16_t* halves = gathered;
    if (count == BLOCK_CELLS && columns[count - 1] - columns[0] == count - 1)
        halves = mask + columns[0];
    else
        for (int i = 0; i < BLOCK_CELLS; i++)
            gathered[i] = i < count ? mask[columns[i]] : HALF_MINUS_INFINITY;
    for (int i = 0; i < BLOCK_CELLS; i += LANES) store(out + i, load_halves(halves + i));
}

INLINE Floats tanh(Floats x) {
    const Ints sign = Ints(x) & INT32_MIN;
    const Floats small = exp(Floats(Ints(x) ^ sign) * -2.0f);
    return Floats(Ints((1.0f - small) / (1.0f + small)) | sign);
}

// Turns a query's scores into weights, and rescales what it has summed if there is a new maximum.
INLINE void weigh(float* scores, const float* mask, float softcap, Softmax& softmax, float* sums,
                  int size) {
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
    const auto score_keys = task.keys.type == Type::F16 ? score<Type::F16> : score<Type::Q8_0>;
    const auto sum_values =
        task.values.type == Type::F16 ? add_values<Type::F16> : add_values<Type::Q8_0>;
    const int count = task.tokens * task.group;
    const FloatMatrix queries{task.queries, size_t(task.keys.head_size)};
    const FloatMatrix sums{task.sums, size_t(task.values.head_size)};
    const FloatMatrix masks{task.scratch, BLOCK_CELLS}, scores = masks.from(task.tokens);
    float* scratch = scores.row(count);

    for (int first = 0; first < task.cell_count; first += BLOCK_CELLS) {
        CacheBlock keys(task.keys, task, first), values(task.values, task, first);
        for (int token = 0; token < task.tokens; token++)
            gather_mask(task.masks[token], task.columns + first, keys.count, masks.row(token));
        for (int head = 0; head < task.heads; head++) {
            const int base = head * count;
            score_keys(queries.from(base), count, keys, head, scores, scratch);
            for (int token = 0, query = 0; token < task.tokens; token++)
                for (int i = 0; i < task.group; i++, query++)
                    weigh(scores.row(query), masks.row(token), task.softcap,
                          task.softmax[base + query], sums.row(base + query), sums.stride);
            sum_values(scores, count, values, head, sums.from(base), scratch);
        }
    }
}

}  // namespace
}  // namespace paceline

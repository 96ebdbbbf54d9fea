// The interface between the code that divides work among threads and the inner loops in tiles/.
#pragma once

#include "ggml_abi.h"

namespace paceline {

constexpr int CACHE_LINE = 64;

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

struct Range {
    int64_t begin, end;

    int64_t size() const { return end - begin; }
    // Splits the range into `parts` of nearly equal length, and returns the one at `index`.
    Range part(int64_t index, int64_t parts) const {
        return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
    }
};

// Matrix products

// A panel is this many rows of a weight matrix, interleaved: see repack.cpp.
constexpr int PANEL_ROWS = 32;

struct Token {
    const float* in;
    float* out;
};

// A few tokens whose quantized activations lie together, and which share each weight that is read.
struct TokenGroup {
    const Token* tokens;
    int count;
    uint8_t* activations;
};

struct PanelTask {
    const uint8_t* weights;
    const uint8_t* next;  // the panel that this thread takes next, to prefetch
    int64_t blocks;       // in a row
    int64_t first_row;
    int rows;  // fewer than PANEL_ROWS where a matrix ends in padding
    const TokenGroup* groups;
    int group_count;
};

struct ProductKernel {
    int group_tokens;      // the most in a TokenGroup
    int activation_bytes;  // for one token and block
    void (*quantize)(const TokenGroup&, Range blocks);
    void (*multiply)(const PanelTask&);
};

// Products with F16 weights

// A row's length is a multiple of this.
constexpr int HALF_COLUMN_UNIT = 32;

// Up to PANEL_ROWS consecutive rows of weights, and all tokens, as `round_token` leaves them.
struct HalfTask {
    const uint16_t* weights;
    int rows;
    int64_t columns;
    const int32_t* tokens;
    const float* scales;  // of the tokens
    int64_t token_count;
    float* out;
    size_t out_stride;  // between tokens
    int32_t* scratch;   // of `half_scratch_words`
};

// A panel of pairs, and half of one more for its rows before they are transposed.
constexpr int64_t half_scratch_words(int64_t columns) { return 3 * PANEL_ROWS * columns / 4; }

// Attention

// KV cells are processed in blocks of this size.
constexpr int BLOCK_CELLS = 64;
// A head's size is a multiple of this.
constexpr int HEAD_UNIT = 16;

// One query's online softmax over the cells so far. Its sum of values is in AttentionTask::sums.
struct Softmax {
    float max, sum;
};

struct Cache {
    ggml::Type type;
    const uint8_t* data;  // of the task's first head
    size_t cell_stride, head_stride;
    int head_size;
};

// Some tokens, and the cells that any of them sees, for a run of KV heads. Queries and results are
// ordered by KV head, then by token, then by the query heads that share the KV head.
struct AttentionTask {
    Cache keys, values;
    int heads, tokens, group;
    const uint16_t* const* masks;  // F16, for each token
    const int32_t* columns;        // of the masks, ascending
    const int32_t* cells;          // in the cache, for each of those columns
    int cell_count;
    float softcap;   // 0 for none
    float* queries;  // already scaled
    Softmax* softmax;
    float* sums;
    float* scratch;  // of `attention_scratch_floats`
};

constexpr size_t attention_scratch_floats(int tokens, int group, int head_size) {
    return size_t(tokens + tokens * group + head_size) * BLOCK_CELLS;
}

struct InstructionSet {
    ProductKernel (*product)(ggml::Type);
    void (*attend)(const AttentionTask&);
    // Sets a bit for each of a mask's columns that is not minus infinity.
    void (*visible)(const uint16_t* mask, int64_t columns, uint32_t* bits);
    // Writes a token's activations as pairs of 16-bit integers, and returns their scale.
    float (*round_token)(const float* values, int64_t columns, int32_t* pairs);
    void (*multiply_halves)(const HalfTask&);
};

extern const InstructionSet avx2, avx_vnni, avx_512_vnni;

}  // namespace paceline

// Divides a product with F16 weights among the threads: first the rounding of its tokens, and then
// its panels. Weights are rounded as they are needed, so they stay in the model's mapped file.
#include <algorithm>

#include "operations.h"

namespace paceline {
namespace {

// Offsets in the scratch memory, in words: the tokens' pairs come first.
struct Scratch {
    int64_t scales, panels, panel_words;

    explicit Scratch(const ggml::Tensor& op)
        : scales(op.ne[1] * op.src[0]->ne[0] / 2),
          panels(round_up(scales + op.ne[1], CACHE_LINE)),
          panel_words(half_scratch_words(op.src[0]->ne[0])) {}
};

bool is_matrix(const ggml::Tensor& tensor, ggml::Type type, size_t value_bytes) {
    return tensor.type == type && tensor.nb[0] == value_bytes && tensor.ne[2] * tensor.ne[3] == 1;
}

}  // namespace

// A view is a part of a KV cache, whose unused cells may hold anything.
bool can_multiply_halves(const ggml::Tensor& op) {
    const ggml::Tensor &weights = *op.src[0], &in = *op.src[1];
    return is_matrix(weights, ggml::Type::F16, 2) && is_matrix(in, ggml::Type::F32, 4) &&
           !weights.view_src && weights.ne[0] % HALF_COLUMN_UNIT == 0;
}

size_t half_product_scratch_bytes(const InstructionSet&, const ggml::Tensor& op, int threads) {
    const Scratch scratch(op);
    return CACHE_LINE + sizeof(int32_t) * (scratch.panels + threads * scratch.panel_words);
}

void compute_half_product(const InstructionSet& isa, const ggml::Tensor& op,
                          const ggml::Thread& thread) {
    const ggml::Tensor &weights = *op.src[0], &in = *op.src[1];
    const int64_t columns = weights.ne[0], rows = op.ne[0];
    const Scratch scratch(op);
    auto* pairs = reinterpret_cast<int32_t*>(aligned(thread.scratch));
    auto* scales = reinterpret_cast<float*>(pairs + scratch.scales);
    int32_t* panel = pairs + scratch.panels + thread.index * scratch.panel_words;

    const Range own = Range{0, op.ne[1]}.part(thread.index, thread.count);
    for (int64_t token = own.begin; token < own.end; token++)
        scales[token] = isa.round_token(in.row<float>(token), columns, pairs + token * columns / 2);
    if (thread.index == 0) ggml::call.set_counter(thread.pool, thread.count);
    ggml::call.barrier(thread.pool);

    for (int64_t row = thread.index * PANEL_ROWS; row < rows;
         row = int64_t(ggml::call.add_to_counter(thread.pool, 1)) * PANEL_ROWS)
        isa.multiply_halves({weights.row<uint16_t>(row),
                             int(std::min<int64_t>(rows - row, PANEL_ROWS)), columns, pairs, scales,
                             op.ne[1], op.row<float>(0) + row, op.nb[1] / sizeof(float), panel});
}

}  // namespace paceline

// Divides a matrix product among the threads.
//
// Tokens are sorted by the matrix that multiplies them: there is usually one, and one for each
// expert in MUL_MAT_ID. A batch is some of one matrix's tokens, and a thread's unit of work is one
// batch with one panel. Every thread lists the same batches for itself, which needs no barrier.
#include <algorithm>
#include <cstring>
#include <vector>

#include "operations.h"
#include "repack.h"

namespace paceline {
namespace {

// The activations of this many tokens stay in the CPU's cache while the weights stream through.
constexpr int BATCH_TOKENS = 128;
// Up to this many activations, and weights for each thread, a product takes a few microseconds: too
// few for a barrier. Each thread then quantizes all activations itself, and has a fixed share.
constexpr int64_t FEW_ACTIVATIONS = 8192, FEW_WEIGHTS = 1 << 20;
// Otherwise this share of the work is fixed, and the rest goes to the threads that finish first.
constexpr double FIXED_SHARE = 0.75;

struct Batch {
    const uint8_t* weights;
    Range groups;
};

int64_t token_count(const ggml::Tensor& op) { return op.ne[1] * op.ne[2] * op.ne[3]; }

bool is_small(const ggml::Tensor& op, int threads) {
    const int64_t columns = op.src[0]->ne[0];
    return columns * token_count(op) <= FEW_ACTIVATIONS &&
           columns * op.ne[0] <= FEW_WEIGHTS * threads;
}

size_t activation_bytes(const ProductKernel& kernel, const ggml::Tensor& op) {
    const int64_t blocks = op.src[0]->ne[0] / layout_of(op.src[0]->type)->weights;
    return round_up(token_count(op) * blocks * kernel.activation_bytes, CACHE_LINE);
}

// Calls visit(matrix, token) for each row of the result. An expert of -1 stands for none.
template <class Visit>
void for_each_token(const ggml::Tensor& op, Visit visit) {
    const ggml::Tensor &weights = *op.src[0], &in = *op.src[1], *experts = op.src[2];
    for (int64_t i3 = 0; i3 < op.ne[3]; i3++)
        for (int64_t i2 = 0; i2 < op.ne[2]; i2++) {
            if (experts) {
                for (int64_t i1 = 0; i1 < op.ne[1]; i1++)
                    visit(*reinterpret_cast<int32_t*>(experts->row<char>(i2) + i1 * experts->nb[0]),
                          Token{in.row<float>(i1 % in.ne[1], i2), op.row<float>(i1, i2)});
                continue;
            }
            const int64_t matrix =
                i2 / (op.ne[2] / weights.ne[2]) + i3 / (op.ne[3] / weights.ne[3]) * weights.ne[2];
            for (int64_t i1 = 0; i1 < op.ne[1]; i1++)
                visit(matrix, Token{in.row<float>(i1, i2, i3), op.row<float>(i1, i2, i3)});
        }
}

class Product {
public:
    void plan(const InstructionSet& isa, const ggml::Tensor& op, uint8_t* activations) {
        const ggml::Tensor& weights = *op.src[0];
        const BlockLayout& layout = *layout_of(weights.type);
        kernel = isa.product(weights.type);
        rows = weights.ne[1];
        panels = divide_up(rows, PANEL_ROWS);
        blocks = weights.ne[0] / layout.weights;
        panel_bytes = layout.panel_bytes(weights.ne[0]);
        sort_tokens(op);
        batches.clear();
        groups.clear();
        for (size_t matrix = 0; matrix + 2 < ends.size(); matrix++)
            if (const Range own{ends[matrix], ends[matrix + 1]}; own.size())
                add_batches(weights.row<uint8_t>(0, matrix % weights.ne[2], matrix / weights.ne[2]),
                            own, activations);
    }

    void clear_unrouted() const {
        for (int64_t i = 0; i < ends[0]; i++) memset(tokens[i].out, 0, rows * sizeof(float));
    }

    void quantize(int part, int parts) const {
        const Range own = Range{0, int64_t(groups.size()) * blocks}.part(part, parts);
        for (int64_t group = own.begin / blocks; group * blocks < own.end; group++)
            kernel.quantize(groups[group], {std::max<int64_t>(own.begin - group * blocks, 0),
                                            std::min(own.end - group * blocks, blocks)});
    }

    int64_t units() const { return int64_t(batches.size()) * panels; }

    void multiply(int64_t unit, int64_t next_unit) const {
        const Range own = batches[unit / panels].groups;
        const int64_t first = unit % panels * PANEL_ROWS;
        kernel.multiply({panel(unit), panel(next_unit < units() ? next_unit : unit), blocks, first,
                         int(std::min<int64_t>(rows - first, PANEL_ROWS)), &groups[own.begin],
                         int(own.size())});
    }

private:
    const uint8_t* panel(int64_t unit) const {
        return batches[unit / panels].weights + unit % panels * panel_bytes;
    }

    // A counting sort. Afterwards matrix m's tokens lie from ends[m] to ends[m + 1].
    void sort_tokens(const ggml::Tensor& op) {
        ends.assign(op.src[0]->ne[2] * op.src[0]->ne[3] + 2, 0);
        tokens.resize(token_count(op));
        for_each_token(op, [&](int64_t matrix, Token) { ends[matrix + 2]++; });
        for (size_t i = 1; i < ends.size(); i++) ends[i] += ends[i - 1];
        for_each_token(op,
                       [&](int64_t matrix, Token token) { tokens[ends[matrix + 1]++] = token; });
    }

    void add_batches(const uint8_t* weights, Range own, uint8_t* activations) {
        const int64_t first = groups.size(), count = divide_up(own.size(), kernel.group_tokens);
        for (int64_t i = 0; i < count; i++) {
            const Range group = own.part(i, count);
            groups.push_back({&tokens[group.begin], int(group.size()),
                              activations + group.begin * blocks * kernel.activation_bytes});
        }
        const int64_t batch_count = divide_up(own.size(), BATCH_TOKENS);
        for (int64_t i = 0; i < batch_count; i++)
            batches.push_back({weights, Range{first, first + count}.part(i, batch_count)});
    }

    ProductKernel kernel;
    int64_t rows, panels, blocks;
    size_t panel_bytes;
    std::vector<int64_t> ends;
    std::vector<Token> tokens;
    std::vector<TokenGroup> groups;
    std::vector<Batch> batches;
};

}  // namespace

size_t product_scratch_bytes(const InstructionSet& isa, const ggml::Tensor& op, int threads) {
    const size_t copies = is_small(op, threads) ? threads : 1;
    return CACHE_LINE + copies * activation_bytes(isa.product(op.src[0]->type), op);
}

void compute_product(const InstructionSet& isa, const ggml::Tensor& op,
                     const ggml::Thread& thread) {
    thread_local Product kept;  // for its vectors' memory
    Product& product = kept;
    const bool small = is_small(op, thread.count);
    const size_t own_bytes = small ? activation_bytes(isa.product(op.src[0]->type), op) : 0;
    product.plan(isa, op, aligned(thread.scratch) + thread.index * own_bytes);
    if (thread.index == 0) product.clear_unrouted();

    const int64_t units = product.units();
    if (small) {
        const Range own = Range{0, units}.part(thread.index, thread.count);
        if (own.size()) product.quantize(0, 1);
        for (int64_t unit = own.begin; unit < own.end; unit++) product.multiply(unit, unit + 1);
        return;
    }

    const int64_t share = std::max<int64_t>(FIXED_SHARE * units / thread.count, 1);
    if (thread.index == 0) ggml::call.set_counter(thread.pool, share * thread.count);
    product.quantize(thread.index, thread.count);
    ggml::call.barrier(thread.pool);
    // A thread takes its next unit before it works on this one, so that it can prefetch it.
    const int64_t fixed_end = (thread.index + 1) * share;
    for (int64_t unit = thread.index * share, next; unit < units; unit = next) {
        next = unit + 1 < fixed_end ? unit + 1 : ggml::call.add_to_counter(thread.pool, 1);
        product.multiply(unit, next);
    }
}

}  // namespace paceline

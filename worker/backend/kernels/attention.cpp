// Divides attention among the threads, and finds the cells that tokens see.
//
// A unit of work is a window of consecutive tokens with a run of KV heads. Within it, tokens that
// see mostly the same cells, such as one slot's, are computed together over just those cells. With
// too few units for the threads, the cells are split into parts, whose results are then merged.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "operations.h"

namespace paceline {
namespace {

// The most queries for one KV head, and for a unit, so that their sums stay in the CPU's cache.
constexpr int WINDOW_QUERIES = 96, UNIT_QUERIES = 384;
// With fewer cells in each part, merging the parts costs more than splitting gains.
constexpr int LEAST_PART_CELLS = 128;

class Attention {
public:
    Attention(const ggml::Tensor& op, int threads, size_t room)
        : op(op),
          q(*op.src[0]),
          k(*op.src[1]),
          v(*op.src[2]),
          mask(*op.src[3]),
          sinks(op.src[4]),
          cells_of_columns(op.src[5]),
          kv_heads(k.ne[2]),
          group(q.ne[2] / kv_heads),
          key_size(k.ne[0]),
          value_size(v.ne[0]),
          columns(cells_of_columns ? cells_of_columns->ne[0] : k.ne[1]),
          windows(divide_up(q.ne[1], std::max(WINDOW_QUERIES / group, 1))),
          window_tokens(divide_up(q.ne[1], windows)) {
        // Runs of heads are long, since a cell's heads lie side by side in memory.
        const int longest_run = std::max(UNIT_QUERIES / (window_tokens * group), 1);
        const int64_t others = windows * q.ne[3];
        head_runs = divide_up(kv_heads, longest_run);
        while (head_runs < kv_heads && !is_balanced(others * head_runs, threads)) head_runs++;
        const int64_t whole = others * head_runs;
        while (parts < columns / LEAST_PART_CELLS && !is_balanced(whole * parts, threads)) parts++;
        // OpenMP may start fewer threads than the scratch memory was sized for.
        if (shared_bytes() > room) parts = 1;
        units = whole * parts;
    }

    int64_t units;

    bool has_parts() const { return parts > 1; }
    size_t shared_bytes() const {
        return has_parts() ? queries() * parts * part_floats() * sizeof(float) : 0;
    }

    void run(const InstructionSet& isa, int64_t unit, float* shared) const {
        const int part = unit % parts;
        const Range heads = Range{0, kv_heads}.part(unit / parts % head_runs, head_runs);
        // The last windows of a prompt see the most cells, so they go first.
        const int64_t rest = unit / parts / head_runs, slice = rest / windows;
        const Range window = Range{0, q.ne[1]}.part(windows - 1 - rest % windows, windows);

        thread_local Workspace kept;
        Workspace& space = kept;
        const int64_t words = divide_up(columns, 32);
        space.seen.resize(words);
        space.own.resize(words);
        isa.visible(mask_of(window.begin, slice), columns, space.seen.data());
        for (int64_t first = window.begin, token = first + 1; token <= window.end; token++) {
            if (token < window.end) {
                isa.visible(mask_of(token, slice), columns, space.own.data());
                if (join(space.seen, space.own)) continue;
            }
            attend(isa, {slice, {first, token}, heads, part}, space, shared);
            first = token;
            space.seen.swap(space.own);
        }
    }

    void merge(const ggml::Thread& thread, float* shared) const {
        const Range own = Range{0, queries()}.part(thread.index, thread.count);
        for (int64_t query = own.begin; query < own.end; query++) {
            float* first = shared + query * parts * part_floats();
            Softmax total{first[value_size], first[value_size + 1]};
            for (int part = 1; part < parts; part++) {
                const float* sums = first + part * part_floats();
                const float max = std::max(total.max, sums[value_size]);
                const float old = std::exp(total.max - max),
                            added = std::exp(sums[value_size] - max);
                for (int i = 0; i < value_size; i++) first[i] = old * first[i] + added * sums[i];
                total = {max, old * total.sum + added * sums[value_size + 1]};
            }
            finish(query, total, first);
        }
    }

private:
    using Bits = std::vector<uint32_t>;

    struct Workspace {
        Bits seen, own;  // the columns that the tokens so far see, and those of the next token
        std::vector<int32_t> columns, cells;
        std::vector<const uint16_t*> masks;
        std::vector<Softmax> softmax;
        std::vector<float> floats;
    };

    struct Share {
        int64_t slice;
        Range tokens, heads;
        int part;
    };

    static bool is_balanced(int64_t units, int threads) {
        return 8 * round_up(units, threads) <= 9 * units;
    }

    int64_t queries() const { return q.ne[1] * q.ne[2] * q.ne[3]; }
    int part_floats() const { return value_size + 2; }  // the sums, and their Softmax

    const uint16_t* mask_of(int64_t token, int64_t slice) const {
        return mask.row<uint16_t>(token, 0, slice % mask.ne[3]);
    }

    // Adds a token's columns to those seen so far. Returns false instead if too few are common.
    static bool join(Bits& seen, const Bits& own) {
        int common = 0, apart = 0;
        for (size_t i = 0; i < seen.size(); i++) {
            common += __builtin_popcount(seen[i] & own[i]);
            apart += __builtin_popcount(seen[i] ^ own[i]);
        }
        if (apart > common / 4 + 2) return false;
        for (size_t i = 0; i < seen.size(); i++) seen[i] |= own[i];
        return true;
    }

    // Lists the columns in `space.seen` with their cells, and returns how many there are.
    int list_cells(int64_t slice, Workspace& space) const {
        space.columns.resize(columns);
        space.cells.resize(columns);
        const int32_t* cell_of = cells_of_columns ? cells_of_columns->row<int32_t>(slice) : nullptr;
        int count = 0;
        for (size_t word = 0; word < space.seen.size(); word++)
            for (uint32_t bits = space.seen[word]; bits; bits &= bits - 1) {
                const int column = 32 * word + __builtin_ctz(bits);
                const int cell = cell_of ? cell_of[column] : column;
                space.columns[count] = column, space.cells[count] = cell;
                count += cell >= 0;
            }
        return count;
    }

    Cache cache_of(const ggml::Tensor& tensor, const Share& share) const {
        return {tensor.type, tensor.row<uint8_t>(0, share.heads.begin, share.slice % tensor.ne[3]),
                tensor.nb[1], tensor.nb[2], int(tensor.ne[0])};
    }

    // Calls visit(index, token, query head), in the order that an AttentionTask has.
    template <class Visit>
    void for_each_query(const Share& share, Visit visit) const {
        int index = 0;
        for (int64_t head = share.heads.begin; head < share.heads.end; head++)
            for (int64_t token = share.tokens.begin; token < share.tokens.end; token++)
                for (int i = 0; i < group; i++) visit(index++, token, head * group + i);
    }

    void attend(const InstructionSet& isa, const Share& share, Workspace& space,
                float* shared) const {
        const int tokens = share.tokens.size(), count = tokens * group * share.heads.size();
        const Range cells = Range{0, list_cells(share.slice, space)}.part(share.part, parts);
        space.masks.resize(tokens);
        for (int i = 0; i < tokens; i++)
            space.masks[i] = mask_of(share.tokens.begin + i, share.slice);
        space.softmax.assign(count, {-FLT_MAX, 0});

        const size_t floats =
            CACHE_LINE + count * (key_size + value_size) +
            attention_scratch_floats(tokens, group, std::max(key_size, value_size));
        if (space.floats.size() < floats) space.floats.resize(floats);
        float* scaled = aligned(space.floats.data());
        float* sums = scaled + count * key_size;
        std::fill_n(sums, count * value_size, 0.0f);
        const float softcap = op.float_param(2),
                    scale = op.float_param(0) / (softcap ? softcap : 1);
        for_each_query(share, [&](int index, int64_t token, int64_t head) {
            const float* query = q.row<float>(token, head, share.slice);
            for (int i = 0; i < key_size; i++) scaled[index * key_size + i] = scale * query[i];
        });

        isa.attend({cache_of(k, share), cache_of(v, share), int(share.heads.size()), tokens, group,
                    space.masks.data(), space.columns.data() + cells.begin,
                    space.cells.data() + cells.begin, int(cells.size()), softcap, scaled,
                    space.softmax.data(), sums, sums + count * value_size});

        for_each_query(share, [&](int index, int64_t token, int64_t head) {
            const int64_t query = (share.slice * q.ne[1] + token) * q.ne[2] + head;
            const Softmax softmax = space.softmax[index];
            if (!has_parts()) return finish(query, softmax, sums + index * value_size);
            float* part = shared + (query * parts + share.part) * part_floats();
            std::copy_n(sums + index * value_size, value_size, part);
            part[value_size] = softmax.max, part[value_size + 1] = softmax.sum;
        });
    }

    // Normalizes and writes a query's result. An attention sink adds a score, but no value.
    void finish(int64_t query, Softmax softmax, const float* sums) const {
        float total = softmax.sum;
        if (sinks) total += std::exp(sinks->row<float>(0)[query % q.ne[2]] - softmax.max);
        const float factor = total == 0 ? 0 : 1 / total;
        float* out = op.row<float>(query);
        for (int i = 0; i < value_size; i++) out[i] = factor * sums[i];
    }

    const ggml::Tensor &op, &q, &k, &v, &mask, *sinks, *cells_of_columns;
    const int kv_heads, group, key_size, value_size;
    const int64_t columns;  // of the mask
    const int windows, window_tokens;
    int head_runs, parts = 1;
};

bool can_read(const ggml::Tensor& cache) {
    return (cache.type == ggml::Type::F16 || cache.type == ggml::Type::Q8_0) &&
           cache.ne[0] % HEAD_UNIT == 0;
}

}  // namespace

// ALiBi, a mask for each head and other types of cache are left to llama.cpp.
bool can_attend(const ggml::Tensor& op) {
    const ggml::Tensor &q = *op.src[0], &k = *op.src[1], &v = *op.src[2], *mask = op.src[3];
    const bool has_alibi = op.float_param(1) > 0;
    return q.type == ggml::Type::F32 && q.ne[1] && can_read(k) && can_read(v) &&
           k.ne[2] == v.ne[2] && mask && mask->ne[2] == 1 && !has_alibi;
}

size_t attention_scratch_bytes(const InstructionSet&, const ggml::Tensor& op, int threads) {
    return CACHE_LINE + Attention(op, threads, SIZE_MAX).shared_bytes();
}

void compute_attention(const InstructionSet& isa, const ggml::Tensor& op,
                       const ggml::Thread& thread) {
    const Attention attention(op, thread.count, thread.scratch_bytes - CACHE_LINE);
    float* shared = reinterpret_cast<float*>(aligned(thread.scratch));
    const bool has_more = attention.units > thread.count;
    if (has_more) {
        if (thread.index == 0) ggml::call.set_counter(thread.pool, thread.count);
        ggml::call.barrier(thread.pool);
    }
    for (int64_t unit = thread.index; unit < attention.units;) {
        attention.run(isa, unit, shared);
        unit = has_more ? ggml::call.add_to_counter(thread.pool, 1) : attention.units;
    }
    if (attention.has_parts()) {
        ggml::call.barrier(thread.pool);
        attention.merge(thread, shared);
    }
}

}  // namespace paceline

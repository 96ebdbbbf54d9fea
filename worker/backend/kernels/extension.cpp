// Registers the kernels as an "extra buffer type" of the CPU backend, like llama.cpp's repacking.
//
// llama.cpp asks such a type whether it supports each weight's operation, and loads the weight into
// one of its buffers if so. During a pass it offers the type every operation, inside ggml's
// threads.
#include <cpuid.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <thread>
#include <vector>

#include "operations.h"
#include "repack.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

ggml::Functions ggml::call;

namespace paceline {
namespace {

constexpr size_t HUGE_PAGE = 2 << 20;
// Weights are repacked in pieces of about PIECE_BYTES. All threads fault in a buffer's pages ahead
// of that, STRETCH_BYTES at a time, since zeroing new pages takes longer than the repacking does.
constexpr size_t PIECE_BYTES = 1 << 20, STRETCH_BYTES = 32 << 20;

extern ggml::BufferType buffer_type;

const InstructionSet* isa;
bool is_enabled, takes_halves;
int32_t mul_mat, mul_mat_id, flash_attention;  // ggml's numbers for these operations

// How the next model is loaded.
struct {
    int threads = 1;
    bool is_mapped = false, is_locked = false;
} loading;

int64_t row_count(const ggml::Tensor& weights) {
    return weights.ne[1] * weights.ne[2] * weights.ne[3];
}

// Only a single matrix can be padded to whole panels. In a stack, ggml's strides must stay valid.
bool can_repack(const ggml::Tensor& weights) {
    return layout_of(weights.type) &&
           (weights.ne[1] % PANEL_ROWS == 0 || row_count(weights) == weights.ne[1]);
}

size_t repacked_size(ggml::BufferType*, const ggml::Tensor* weights) {
    return divide_up(row_count(*weights), PANEL_ROWS) *
           layout_of(weights->type)->panel_bytes(weights->ne[0]);
}

// Unmaps the pages of a file that have been repacked, so the weights are never resident twice.
void release(const uint8_t* from, size_t size) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), begin = round_up(uintptr_t(from), page);
    const uintptr_t end = (uintptr_t(from) + size) / page * page;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

template <class Work>
void in_parallel(Range indices, Work work) {
    int64_t taken = indices.begin;
    const auto take = [&] {
        for (int64_t index;
             (index = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < indices.end;)
            work(index);
    };
    std::vector<std::thread> helpers;
    try {
        for (int64_t i = 1; i < std::min<int64_t>(loading.threads, indices.size()); i++)
            helpers.emplace_back(take);
    } catch (const std::system_error&) {  // the threads that did start do all the work
    }
    take();
    for (std::thread& helper : helpers) helper.join();
}

// Faults in the pages of each stretch of STRETCH_BYTES that begins within this tensor.
void touch_ahead(const ggml::Buffer& buffer, const ggml::Tensor& weights) {
    auto* base = static_cast<volatile uint8_t*>(buffer.context);
    const int64_t offset = weights.data - base;
    const auto page_after = [&](int64_t at) {
        return divide_up(std::min<int64_t>(round_up(at, STRETCH_BYTES), buffer.size), HUGE_PAGE);
    };
    in_parallel(
        {page_after(offset), page_after(offset + repacked_size(nullptr, &weights))},
        [&](int64_t page) { __atomic_fetch_or(base + page * HUGE_PAGE, 0, __ATOMIC_RELAXED); });
}

void set_tensor(ggml::Buffer* buffer, ggml::Tensor* weights, const void* data, size_t offset,
                size_t size) {
    const BlockLayout& layout = *layout_of(weights->type);
    const int64_t rows = row_count(*weights), panels = divide_up(rows, PANEL_ROWS);
    const size_t panel_bytes = layout.panel_bytes(weights->ne[0]);
    if (offset || size != rows * weights->nb[1]) abort();  // llama.cpp sets whole tensors
    touch_ahead(*buffer, *weights);
    const auto* file = static_cast<const uint8_t*>(data);
    const int64_t pieces = std::min(divide_up(size, PIECE_BYTES), panels);
    in_parallel({0, pieces}, [&](int64_t index) {
        const Range piece = Range{0, panels}.part(index, pieces);
        for (int64_t i = piece.begin; i < piece.end; i++)
            repack_panel(layout, file + i * panel_bytes,
                         std::min<int64_t>(rows - i * PANEL_ROWS, PANEL_ROWS),
                         weights->ne[0] / layout.weights, weights->data + i * panel_bytes);
        const size_t begin = piece.begin * panel_bytes;
        if (loading.is_mapped)
            release(file + begin, std::min(piece.end * panel_bytes, size) - begin);
    });
    // Reading a piece may have mapped its neighbours' edges again.
    if (loading.is_mapped) release(file, size);
}

ggml::Buffer* allocate(ggml::BufferType* type, size_t size) {
    void* memory;
    if (posix_memalign(&memory, HUGE_PAGE, size)) return nullptr;
    madvise(memory, size, MADV_HUGEPAGE);
    if (loading.is_locked && mlock2(memory, size, MLOCK_ONFAULT))
        perror("paceline: --mlock cannot lock the repacked weights (see `ulimit -l`)");
    ggml::BufferFunctions functions{};
    functions.free = [](ggml::Buffer* buffer) { free(buffer->context); };
    functions.base = [](ggml::Buffer* buffer) { return buffer->context; };
    functions.set_tensor = set_tensor;
    functions.clear = [](ggml::Buffer* buffer, uint8_t value) {
        memset(buffer->context, value, buffer->size);
    };
    return ggml::call.new_buffer(type, functions, memory, size);
}

bool is_repacked_product(const ggml::Tensor& op) {
    return (op.op == mul_mat || op.op == mul_mat_id) && op.src[0]->buffer &&
           op.src[0]->buffer->type == &buffer_type;
}

template <auto scratch, auto run>
struct Kernel : ggml::Operation {
    bool scratch_bytes(int threads, const ggml::Tensor* op, size_t& bytes) override {
        bytes = scratch(*isa, *op, threads);
        return true;
    }

    bool compute(ggml::Thread* thread, ggml::Tensor* op) override {
        run(*isa, *op, *thread);
        return true;
    }
};

struct Kernels : ggml::Extension {
    Kernel<product_scratch_bytes, compute_product> product;
    Kernel<half_product_scratch_bytes, compute_half_product> half_product;
    Kernel<attention_scratch_bytes, compute_attention> attention;

    bool supports(void*, const ggml::Tensor* op) override {
        if (!is_repacked_product(*op)) return false;
        const ggml::Tensor &weights = *op->src[0], &in = *op->src[1];
        // A weight has no data while llama.cpp is still choosing its buffer. Once it is repacked,
        // only these kernels can read it, enabled or not.
        return (is_enabled || weights.data) && can_repack(weights) && in.type == ggml::Type::F32 &&
               in.nb[0] == sizeof(float);
    }

    ggml::Operation* operation(const ggml::Tensor* op) override {
        if (is_repacked_product(*op)) return &product;
        if (is_enabled && takes_halves && op->op == mul_mat && can_multiply_halves(*op))
            return &half_product;
        if (is_enabled && op->op == flash_attention && can_attend(*op)) return &attention;
        return nullptr;
    }
} kernels;

ggml::BufferType buffer_type = {
    [](ggml::BufferType*) { return "CPU_PACELINE"; },
    allocate,
    nullptr,
    [](ggml::BufferType*) { return size_t(CACHE_LINE); },
    nullptr,
    repacked_size,
    nullptr,
    nullptr,
    nullptr,
    &kernels,
};

struct Choice {
    const char* name;
    const InstructionSet& isa;
    bool is_supported;
};

// The instruction sets that the kernels are built for, the quickest first.
std::vector<Choice> choices() {
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 =
        __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    unsigned features = 0, unused;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    return {{"AVX-512 VNNI", avx_512_vnni, has_avx2 && has_avx512},
            {"AVX-VNNI", avx_vnni, has_avx2 && (features & bit_AVXVNNI)},
            {"AVX2", avx2, has_avx2}};
}

}  // namespace
}  // namespace paceline

using namespace paceline;

// The names of the instruction sets that this CPU has, the quickest first, and then null.
EXPORTED const char* paceline_instruction_set(int index) {
    for (const Choice& choice : choices())
        if (choice.is_supported && index-- == 0) return choice.name;
    return nullptr;
}

// Takes one of those names, or null to leave attention and new models to llama.cpp.
// With `halves`, the kernels also multiply F16 weights.
EXPORTED void paceline_use(const char* name, bool halves) {
    is_enabled = false, takes_halves = halves;
    for (const Choice& choice : choices())
        if (name && choice.is_supported && !strcmp(name, choice.name))
            isa = &choice.isa, is_enabled = true;
}

EXPORTED void paceline_prepare_loading(int threads, bool is_mapped, bool is_locked) {
    loading = {threads, is_mapped, is_locked};
}

EXPORTED ggml::BufferType* paceline_buffer_type() { return &buffer_type; }

// Adds the buffer type to llama.cpp's list, which it copies when the first model is loaded.
// `llama` is libllama's handle from dlopen. Returns null, or the name of a symbol that it lacks.
EXPORTED const char* paceline_register(void* llama) {
    const char* missing = nullptr;
    const auto find = [&](auto& function, const char* name) {
        if (!(function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(llama, name))))
            missing = name;
    };
    const char* (*op_name)(int32_t);
    void* (*device_by_name)(const char*);
    std::vector<ggml::BufferType*>& (*extra_buffer_types)();
    find(ggml::call.barrier, "ggml_barrier");
    find(ggml::call.set_counter, "ggml_threadpool_chunk_set");
    find(ggml::call.add_to_counter, "ggml_threadpool_chunk_add");
    find(ggml::call.new_buffer, "ggml_backend_buffer_init");
    find(op_name, "ggml_op_name");
    find(device_by_name, "ggml_backend_dev_by_name");
    find(extra_buffer_types, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
    if (missing) return missing;

    const auto op_number = [&](const char* name) {
        int32_t number = 0;
        while (strcmp(op_name(number), name)) number++;
        return number;
    };
    mul_mat = op_number("MUL_MAT"), mul_mat_id = op_number("MUL_MAT_ID");
    flash_attention = op_number("FLASH_ATTN_EXT");
    buffer_type.device = device_by_name("CPU");

    // The first type that supports a weight gets it. AMX keeps those that it has kernels for.
    std::vector<ggml::BufferType*>& types = extra_buffer_types();
    const bool has_amx = !types.empty() && !strcmp(types[0]->name(types[0]), "AMX");
    types.insert(types.begin() + has_amx, &buffer_type);
    return nullptr;
}

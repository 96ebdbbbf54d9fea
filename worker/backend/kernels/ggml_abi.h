// The part of ggml's binary interface that the kernels use.
//
// llama-cpp-python installs no internal headers, and Paceline's wheel is built without it, so the
// layouts are declared here. They hold for the pinned version alone, which the loader checks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml {

// The numbers are those of the GGUF format.
enum class Type : int32_t {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    MXFP4 = 39,
};

struct Buffer;
struct BufferType;

struct Tensor {
    Type type;
    Buffer* buffer;
    int64_t ne[4];  // elements in each dimension
    size_t nb[4];   // strides, in bytes
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offset;
    uint8_t* data;

    template <class T>
    T* row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T*>(data + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]);
    }

    float float_param(int index) const {
        float value;
        __builtin_memcpy(&value, op_params + index, sizeof value);
        return value;
    }
};

// ggml's `ggml_compute_params`: one thread's part in an operation. The scratch memory is shared.
struct Thread {
    int index, count;
    size_t scratch_bytes;
    uint8_t* scratch;
    void* pool;
};

// Null stands for an optional function that the kernels do not have.
using Absent = void*;

struct BufferFunctions {
    void (*free)(Buffer*);
    void* (*base)(Buffer*);
    Absent init_tensor, memset_tensor;
    void (*set_tensor)(Buffer*, Tensor*, const void* data, size_t offset, size_t size);
    Absent get_tensor, set_tensor_2d, get_tensor_2d, copy_tensor;
    void (*clear)(Buffer*, uint8_t value);
    Absent reset, set_tensors, get_tensors, copy_tensors;
};

struct Buffer {
    BufferFunctions functions;
    BufferType* type;
    void* context;
    size_t size;
};

// These two have the virtual tables of `ggml::cpu::tensor_traits` and `extra_buffer_type`.
struct Operation {
    virtual ~Operation() = default;
    virtual bool scratch_bytes(int threads, const Tensor* op, size_t& bytes) = 0;
    virtual bool compute(Thread* thread, Tensor* op) = 0;
};

struct Extension {
    virtual ~Extension() = default;
    virtual bool supports(void* device, const Tensor* op) = 0;
    virtual Operation* operation(const Tensor* op) = 0;
};

struct BufferType {
    const char* (*name)(BufferType*);
    Buffer* (*allocate)(BufferType*, size_t size);
    Absent allocate_tensors;
    size_t (*alignment)(BufferType*);
    Absent max_size;
    size_t (*tensor_size)(BufferType*, const Tensor*);
    Absent tensors_size, is_host;
    void* device;
    Extension* extension;
};

// ggml's own functions. They are found through the handle of libllama, because the wheel holds
// several copies of each library, and only those that libllama has loaded count.
struct Functions {
    void (*barrier)(void* pool);
    void (*set_counter)(void* pool, int value);
    int (*add_to_counter)(void* pool, int value);
    Buffer* (*new_buffer)(BufferType*, BufferFunctions, void* context, size_t size);
};

extern Functions call;

}  // namespace ggml

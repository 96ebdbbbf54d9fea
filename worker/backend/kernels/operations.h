// The operations that the kernels take over. Every thread of ggml's pool calls `compute_...`.
#pragma once

#include "kernels.h"

namespace paceline {

// Rounds an address up to a cache line. The sizes of scratch memory include room for that.
template <class T>
T* aligned(T* address) {
    return address + -reinterpret_cast<uintptr_t>(address) % CACHE_LINE / sizeof(T);
}

// MUL_MAT and MUL_MAT_ID, on repacked weights.
size_t product_scratch_bytes(const InstructionSet&, const ggml::Tensor& op, int threads);
void compute_product(const InstructionSet&, const ggml::Tensor& op, const ggml::Thread&);

// MUL_MAT, on F16 weights as the file has them.
bool can_multiply_halves(const ggml::Tensor& op);
size_t half_product_scratch_bytes(const InstructionSet&, const ggml::Tensor& op, int threads);
void compute_half_product(const InstructionSet&, const ggml::Tensor& op, const ggml::Thread&);

// FLASH_ATTN_EXT.
bool can_attend(const ggml::Tensor& op);
size_t attention_scratch_bytes(const InstructionSet&, const ggml::Tensor& op, int threads);
void compute_attention(const InstructionSet&, const ggml::Tensor& op, const ggml::Thread&);

}  // namespace paceline

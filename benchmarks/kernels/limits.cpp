// Loops that do nothing but read memory, or nothing but multiply: the limits for any kernel.
#include "../../worker/backend/kernels/tiles/simd.h"

using namespace paceline;

// Reads memory as `runs` interleaved streams, and prefetches `ahead` bytes ahead unless that is 0.
extern "C" __attribute__((visibility("default"))) int read_memory(const uint8_t* data, size_t size,
                                                                  int runs, int ahead) {
    Words seen{};
    for (size_t at = 0, length = size / runs; at + 256 <= length; at += 256)
        for (const uint8_t* from = data + at; from + 256 <= data + size; from += length)
            UNROLLED for (int i = 0; i < 256; i += sizeof seen) {
                if (ahead && i % 64 == 0) _mm_prefetch((const char*)from + ahead + i, _MM_HINT_T1);
                seen |= load<Words>(from + i);
            }
    return sum_of(Ints(seen));
}

// Returns how many multiply-adds of bytes it has done.
extern "C" __attribute__((visibility("default"))) double multiply(int rounds) {
    constexpr int CHAINS = 12;
    Ints sums[CHAINS] = {}, activations = splat(rounds);
    Words weights = Words(activations);
    for (int round = 0; round < rounds; round++)
        UNROLLED for (Ints& sum : sums) {
            if (HAS_VNNI)
                add_dot(sum, weights, activations);
            else
                sum = Ints(Shorts(sum) + pair_products(weights, activations));
            asm volatile("" : "+v"(sum), "+v"(weights));
        }
    return double(rounds) * CHAINS * sizeof weights;
}

// The vector operations that differ between instruction sets. The compiler's flags choose one.
#pragma once

// GCC 12 takes the undefined vectors within its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <initializer_list>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")

namespace paceline {
namespace {

#if defined(__AVX512VNNI__)
constexpr int LANES = 16;
#define SIMD(name) _mm512_##name
#else
constexpr int LANES = 8;
#define SIMD(name) _mm256_##name
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));  // four bytes in each lane
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using Raw = long long __attribute__((vector_size(4 * LANES)));  // as the intrinsics take integers

template <class T>
INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return SIMD(set1_ps)(value); }
INLINE Ints splat(int32_t value) { return Ints(SIMD(set1_epi32)(value)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return SIMD(fmadd_ps)(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return SIMD(max_ps)(a, b); }
INLINE Ints max(Ints a, Ints b) { return Ints(SIMD(max_epi32)(Raw(a), Raw(b))); }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Ints nearest(Floats values) { return Ints(SIMD(cvtps_epi32)(values)); }

// Without VNNI, a dot product is these two: products summed in pairs, and then pairs of those.
INLINE Shorts pair_products(Words weights, Ints activations) {
    return Shorts(SIMD(maddubs_epi16)(Raw(weights), Raw(activations)));
}

INLINE Ints widen(Shorts sums, int16_t factor) {
    return Ints(SIMD(madd_epi16)(Raw(sums), SIMD(set1_epi16)(factor)));
}

// Adds four products of unsigned and signed bytes to each lane. Given the intrinsic, GCC before 13
// copies the sum around every one.
INLINE void add_dot([[maybe_unused]] Ints& sum, [[maybe_unused]] Words weights,
                    [[maybe_unused]] Ints activations) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(activations));
#endif
}

// Adds two products of 16-bit numbers to each lane.
INLINE Ints add_short_dot(Ints sum, Words a, Ints b) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpwssd_epi32(Raw(sum), Raw(a), Raw(b)));
#else
    return sum + Ints(_mm256_madd_epi16(Raw(a), Raw(b)));
#endif
}

#if defined(__AVX512VNNI__)

INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(void* to, Ints values) { store(to, _mm512_cvtepi32_epi8(Raw(values))); }

INLINE Words look_up(__m128i table, Words indices) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), Raw(indices)));
}

// Compares 32 F16 numbers with `value`, and returns a bit for each.
INLINE uint32_t halves_equal(const uint16_t* from, int16_t value) {
    return _mm512_cmpeq_epi16_mask(load<Raw>(from), _mm512_set1_epi16(value));
}

INLINE float sum_of(Floats values) { return _mm512_reduce_add_ps(values); }
INLINE int32_t sum_of(Ints values) { return _mm512_reduce_add_epi32(Raw(values)); }
INLINE float max_of(Floats values) { return _mm512_reduce_max_ps(values); }
INLINE int32_t max_of(Ints values) { return _mm512_reduce_max_epi32(Raw(values)); }

// The even and the odd 128-bit parts of two vectors.
INLINE Floats even_parts(Floats a, Floats b) { return _mm512_shuffle_f32x4(a, b, 0x88); }
INLINE Floats odd_parts(Floats a, Floats b) { return _mm512_shuffle_f32x4(a, b, 0xdd); }

#else

INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE Ints load_bytes(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

INLINE void store_bytes(void* to, Ints values) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(Raw(values)),
                                           _mm256_extracti128_si256(Raw(values), 1));
    store<int64_t>(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

INLINE Words look_up(__m128i table, Words indices) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), Raw(indices)));
}

INLINE uint32_t halves_equal(const uint16_t* from, int16_t value) {
    const Raw low = Raw(load<Shorts>(from) == value), high = Raw(load<Shorts>(from + 16) == value);
    return _mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xd8));
}

INLINE Floats even_parts(Floats a, Floats b) { return _mm256_permute2f128_ps(a, b, 0x20); }
INLINE Floats odd_parts(Floats a, Floats b) { return _mm256_permute2f128_ps(a, b, 0x31); }

template <class Vector, class Combine>
INLINE auto fold(Vector v, Combine combine) {
    v = combine(v, Vector(_mm256_permute2f128_ps(Floats(v), Floats(v), 1)));
    v = combine(v, Vector(_mm256_permute_ps(Floats(v), 0x4e)));
    return combine(v, Vector(_mm256_permute_ps(Floats(v), 0xb1)))[0];
}

template <class Vector>
INLINE auto sum_of(Vector values) {
    return fold(values, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
INLINE auto max_of(Vector values) {
    return fold(values, [](Vector a, Vector b) { return max(a, b); });
}

#endif

template <int DISTANCE>
INLINE void exchange_parts(Floats* rows) {
    UNROLLED for (int pair = 0; pair < LANES / 2; pair++) {
        const int i = pair / DISTANCE * DISTANCE + pair;
        const Floats a = rows[i], b = rows[i + DISTANCE];
        rows[i] = even_parts(a, b), rows[i + DISTANCE] = odd_parts(a, b);
    }
}

// Transposes a square matrix: 4x4 squares first, and then the 128-bit parts that hold them.
INLINE void transpose(Floats (&rows)[LANES]) {
    UNROLLED for (int i = 0; i < LANES; i += 4) {
        const Floats a = SIMD(unpacklo_ps)(rows[i], rows[i + 1]);
        const Floats b = SIMD(unpackhi_ps)(rows[i], rows[i + 1]);
        const Floats c = SIMD(unpacklo_ps)(rows[i + 2], rows[i + 3]);
        const Floats d = SIMD(unpackhi_ps)(rows[i + 2], rows[i + 3]);
        rows[i] = SIMD(shuffle_ps)(a, c, 0x44), rows[i + 1] = SIMD(shuffle_ps)(a, c, 0xee);
        rows[i + 2] = SIMD(shuffle_ps)(b, d, 0x44), rows[i + 3] = SIMD(shuffle_ps)(b, d, 0xee);
    }
    exchange_parts<4>(rows);
    if constexpr (LANES == 16) exchange_parts<8>(rows);
}

// Two steps that sum the lanes of each of LANES vectors into one lane each. The first takes four
// vectors, and leaves their partial sums in every 128-bit part. The second takes its results.
INLINE Floats sum_within_parts(const Floats (&four)[4]) {
    const Floats a = SIMD(unpacklo_ps)(four[0], four[1]) + SIMD(unpackhi_ps)(four[0], four[1]);
    const Floats b = SIMD(unpacklo_ps)(four[2], four[3]) + SIMD(unpackhi_ps)(four[2], four[3]);
    return SIMD(shuffle_ps)(a, b, 0x44) + SIMD(shuffle_ps)(a, b, 0xee);
}

INLINE Floats sum_across_parts(const Floats* partial) {
    const auto pairs = [](Floats a, Floats b) { return even_parts(a, b) + odd_parts(a, b); };
    const Floats first = pairs(partial[0], partial[1]);
    return LANES == 8 ? first : pairs(first, pairs(partial[2], partial[3]));
}

// e^x for x up to 80. Below -60 it gives 0, which keeps slow subnormal numbers out of the sums.
INLINE Floats exp(Floats x) {
    const Ints power = nearest(x * 1.44269504f);
    const Floats whole = to_floats(power);
    // The logarithm of 2 comes in two parts, of which the first multiplies exactly.
    const Floats rest = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = fma(series, rest, splat(coefficient));
    return x < -60.0f ? Floats{} : series * Floats((Words(power) + 127) << 23);
}

// Calls call(Count<n>) for a number n from 1 to MOST that is known only at run time.
template <int N>
struct Count {
    static constexpr int value = N;
};

template <int MOST, class Call>
INLINE void with_count(int n, Call call) {
    if constexpr (MOST > 1)
        if (n < MOST) return with_count<MOST - 1>(n, call);
    call(Count<MOST>{});
}

}  // namespace
}  // namespace paceline

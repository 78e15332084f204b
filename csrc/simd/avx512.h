// AVX-512 with VNNI.
#pragma once

#if defined(RELUME_EMULATE)
#include "avx512_emulation.h"
#elif defined(__clang__)
#include <immintrin.h>
#else
// GCC 12 warns of the undefined values in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "base.h"

namespace {

constexpr int kLanes = 16;
constexpr int kQuantPanels = 2, kQuantTokens = 6, kFloatPanels = 2, kFloatTokens = 12, kFloatAccumulators = 24;
#if defined(RELUME_EMULATE)
constexpr int kUnrolledTokens = 1;  // over SIMDe, more would take four times as long to compile
#else
constexpr int kUnrolledTokens = 8;
#endif
constexpr int kStreamedQuantTokens = 8, kByteZero = 128;
constexpr bool kSpeedBeforeSize = true, kWideSums = true;

using NativeFloats = Register<float, kLanes>;
using NativeInts = Register<int32_t, kLanes>;

INLINE NativeFloats fused(NativeFloats a, NativeFloats b, NativeFloats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE NativeFloats larger(NativeFloats a, NativeFloats b) { return _mm512_max_ps(a, b); }
INLINE NativeFloats smaller(NativeFloats a, NativeFloats b) { return _mm512_min_ps(a, b); }

INLINE NativeFloats load_halves(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE void store_halves(Half* to, NativeFloats x) { write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE NativeInts load_shorts(const uint16_t* from) { return NativeInts(_mm512_cvtepu16_epi32(read<__m256i>(from))); }
INLINE NativeInts load_bytes(const uint8_t* from) { return NativeInts(_mm512_cvtepu8_epi32(read<__m128i>(from))); }
INLINE NativeInts load_bytes(const int8_t* from) { return NativeInts(_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE void store_bytes(int8_t* to, NativeInts x) { write(to, _mm512_cvtsepi32_epi8(__m512i(x))); }

INLINE NativeInts look_up(const int8_t* table, NativeInts indices) {
    return NativeInts(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(indices)));
}

// Around the intrinsics of these two products, GCC copies every sum twice in each turn of a loop, and never lets
// the instruction itself spread its last operand over the lanes.
INLINE NativeInts dot_shorts(NativeInts sum, NativeInts pairs, int32_t pair) {
#if defined(RELUME_EMULATE)
    return NativeInts(_mm512_dpwssd_epi32(__m512i(sum), __m512i(pairs), _mm512_set1_epi32(pair)));
#else
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(pairs), "v"(pair - NativeInts{}));
    return sum;
#endif
}

template <bool Signed>
INLINE int32_t dot_start(int low, int high, int zero) {
    return -zero * (low + high);
}

template <bool Signed, int Line>
INLINE NativeInts dot(NativeInts sum, NativeInts codes, const int8_t* activations) {
#if defined(RELUME_EMULATE)
    const __m512i four = _mm512_set1_epi32(read<int32_t>(activations + 4 * Line));
    return NativeInts(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), four));
#else
    const auto& four = *reinterpret_cast<const int8_t (*)[4]>(activations + 4 * Line);
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(four));
    return sum;
#endif
}

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return sum;
}

}  // namespace

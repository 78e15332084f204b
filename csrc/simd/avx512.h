// AVX-512 with VNNI.
#pragma once

#include "avx512_f.h"

namespace {

constexpr int kQuantPanels = 2, kQuantTokens = 6, kStreamedQuantTokens = 8, kByteZero = 128;
#if defined(RELUME_EMULATE)
constexpr int kUnrolledTokens = 1;  // over SIMDe, more would take four times as long to compile
#else
constexpr int kUnrolledTokens = 8;
#endif
constexpr bool kWideSums = true;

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

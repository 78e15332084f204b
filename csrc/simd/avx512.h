// AVX-512 with VNNI.
#pragma once

#include "avx512_f.h"

#if !defined(RELUME_EMULATE)
#define RELUME_DOT_FROM_MEMORY
#endif

namespace {

constexpr int kQuantPanels = 2, kQuantTokens = 6, kStreamedQuantTokens = 8, kByteZero = 128;
#if defined(RELUME_EMULATE)
constexpr int kUnrolledTokens = 1;  // over SIMDe, more would take four times as long to compile
#else
constexpr int kUnrolledTokens = 8;
#endif
constexpr bool kWideSums = true;

// Around the intrinsics of these products, GCC copies every sum twice in each turn of a loop.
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
    const NativeInts four = read<int32_t>(activations + 4 * Line) - NativeInts{};
#if defined(RELUME_EMULATE)
    return NativeInts(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(four)));
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(four));
    return sum;
#endif
}

#if defined(RELUME_DOT_FROM_MEMORY)
// `dot` as one instruction, which loads the activations itself. So two products cannot share that load.
template <int Line>
INLINE NativeInts dot_from_memory(NativeInts sum, NativeInts codes, const int8_t* activations) {
    const auto& four = *reinterpret_cast<const int8_t (*)[4]>(activations + 4 * Line);
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(four));
    return sum;
}
#endif

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return sum;
}

}  // namespace

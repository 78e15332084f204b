// AVX-512 without VNNI, as in Intel's Skylake servers: the products of avx2.h, twice as wide.
#pragma once

#include "avx512_f.h"

namespace {

constexpr int kQuantPanels = 2, kQuantTokens = 6, kStreamedQuantTokens = 8, kUnrolledTokens = 1, kByteZero = 0;
constexpr bool kWideSums = false;

INLINE NativeInts dot_shorts(NativeInts sum, NativeInts pairs, int32_t pair) {
    __m512i total = _mm512_add_epi32(__m512i(sum), _mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi32(pair)));
    asm("" : "+v"(total));  // as in `dot`
    return NativeInts(total);
}

template <bool Signed>
INLINE int32_t dot_start(int low, int high, int zero) {
    return start_of_halves(low, high, zero);
}

template <bool Signed, int Line>
INLINE NativeInts dot(NativeInts sum, NativeInts codes, const int8_t* activations) {
    const __m512i four = _mm512_set1_epi32(read<int32_t>(activations + 4 * Line));
    __m512i total;
    if constexpr (Signed) {  // maddubs wants one side unsigned, so the codes' signs move over
        const __m512i turned = _mm512_mask_sub_epi8(four, _mm512_movepi8_mask(__m512i(codes)), __m512i{}, four);
        const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(codes)), turned);
        total = _mm512_add_epi32(__m512i(sum), _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
    } else {
        total = _mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(codes), four));
    }
    asm("" : "+v"(total));  // or the compiler regroups the additions and runs out of registers
    return NativeInts(total);
}

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return Signed ? sum : NativeInts(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
}

}  // namespace

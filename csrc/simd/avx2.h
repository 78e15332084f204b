// AVX2 with FMA and F16C.
#pragma once

#include "avx.h"

namespace {

constexpr int kQuantPanels = 1, kQuantTokens = 4, kStreamedQuantTokens = 4, kByteZero = 0;
constexpr bool kWideSums = false;

INLINE NativeInts dot_shorts(NativeInts sum, NativeInts pairs, int32_t pair) {
    __m256i total = _mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi32(pair)));
    asm("" : "+x"(total));  // as in `dot`
    return NativeInts(total);
}

template <bool Signed>
INLINE int32_t dot_start(int low, int high, int zero) {
    return start_of_halves(low, high, zero);
}

template <bool Signed, int Line>
INLINE NativeInts dot(NativeInts sum, NativeInts codes, const int8_t* activations) {
    const __m256i four = __m256i(_mm256_set1_ps(read<float>(activations + 4 * Line)));
    __m256i total;
    if constexpr (Signed) {  // maddubs wants one side unsigned, so the codes' signs move over
        const __m256i pairs =
            _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(codes)), _mm256_sign_epi8(four, __m256i(codes)));
        total = _mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    } else {
        total = _mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(codes), four));
    }
    asm("" : "+x"(total));  // or the compiler regroups the additions and runs out of registers
    return NativeInts(total);
}

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return Signed ? sum : NativeInts(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}

}  // namespace

// For tests only: AVX-VNNI's two products in AVX2, so that any x86 CPU can check the kernels that use them.
#pragma once

#include <immintrin.h>

static inline __m256i emulated_dpwssd(__m256i sum, __m256i a, __m256i b) {
    return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
}

static inline __m256i emulated_dpbusd(__m256i sum, __m256i plain, __m256i with_sign) {
    const auto even = [](__m256i bytes) { return _mm256_slli_epi16(bytes, 8); };
    sum = emulated_dpwssd(sum, _mm256_srli_epi16(even(plain), 8), _mm256_srai_epi16(even(with_sign), 8));
    return emulated_dpwssd(sum, _mm256_srli_epi16(plain, 8), _mm256_srai_epi16(with_sign, 8));
}

#undef _mm256_dpwssd_avx_epi32
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpwssd_avx_epi32 emulated_dpwssd
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd

// AVX2 with AVX-VNNI, as in Intel's laptops and desktops since 2021.
#pragma once

#include "avx.h"

#if defined(RELUME_EMULATE)
#include "avx_vnni_emulation.h"
#endif

namespace {

// Ten sums hide the products' latency. The totals, which are touched once a group, then live in memory.
constexpr int kQuantPanels = 1, kQuantTokens = 5, kStreamedQuantTokens = 4, kByteZero = 128;
constexpr bool kWideSums = true;

INLINE NativeInts dot_shorts(NativeInts sum, NativeInts pairs, int32_t pair) {
    return NativeInts(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(pairs), _mm256_set1_epi32(pair)));
}

template <bool Signed>
INLINE int32_t dot_start(int low, int high, int zero) {
    return -zero * (low + high);
}

template <bool Signed, int Line>
INLINE NativeInts dot(NativeInts sum, NativeInts codes, const int8_t* activations) {
    const __m256i four = __m256i(_mm256_set1_ps(read<float>(activations + 4 * Line)));
    return NativeInts(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), four));
}

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return sum;
}

}  // namespace

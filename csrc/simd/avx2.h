// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "base.h"

namespace {

constexpr int kLanes = 8;
constexpr int kQuantPanels = 1, kQuantTokens = 4, kFloatPanels = 1, kFloatTokens = 6, kFloatAccumulators = 6;
constexpr Streaming kStreaming = three_streams(kQuantTokens);
constexpr bool kSpeedBeforeSize = true;

using NativeFloats = Register<float, kLanes>;
using NativeInts = Register<int32_t, kLanes>;

INLINE NativeFloats fused(NativeFloats a, NativeFloats b, NativeFloats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE NativeFloats larger(NativeFloats a, NativeFloats b) { return _mm256_max_ps(a, b); }
INLINE NativeFloats smaller(NativeFloats a, NativeFloats b) { return _mm256_min_ps(a, b); }

INLINE NativeFloats load_halves(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void store_halves(Half* to, NativeFloats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE NativeInts load_shorts(const uint16_t* from) { return NativeInts(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
INLINE NativeInts load_bytes(const uint8_t* from) { return NativeInts(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }

INLINE void store_bytes(int8_t* to, NativeInts x) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE NativeInts look_up(const int8_t* table, NativeInts indices) {
    return NativeInts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(indices)));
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

// What avx2.h and avx_vnni.h share: all but the integer products.
#pragma once

#include <immintrin.h>

#include "base.h"

namespace {

constexpr int kLanes = 8;
constexpr int kFloatPanels = 1, kFloatTokens = 6, kFloatAccumulators = 6, kUnrolledTokens = 1;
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
INLINE NativeInts load_bytes(const int8_t* from) { return NativeInts(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }

INLINE void store_bytes(int8_t* to, NativeInts x) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE NativeInts look_up(const int8_t* table, NativeInts indices) {
    return NativeInts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(indices)));
}

}  // namespace

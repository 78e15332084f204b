// AVX-512 with VNNI.
#pragma once

#if defined(RELUME_EMULATE_AVX512)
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
#if defined(RELUME_EMULATE_AVX512)
constexpr int kUnrolledTokens = 1;  // over SIMDe, more would take four times as long to compile
#else
constexpr int kUnrolledTokens = 8;
#endif
// Timed on Zen 4.
constexpr Streaming kStreaming = {.streams = 1,
                                  .quant_tokens = 8,
                                  .tiles = 2,
                                  .unrolled_tokens = kUnrolledTokens,
                                  .into = CacheLevel::kSecond,
                                  .bytes_ahead = {6144, 8192, 4096}};
constexpr bool kSpeedBeforeSize = true;

using NativeFloats = Register<float, kLanes>;
using NativeInts = Register<int32_t, kLanes>;

INLINE NativeFloats fused(NativeFloats a, NativeFloats b, NativeFloats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE NativeFloats larger(NativeFloats a, NativeFloats b) { return _mm512_max_ps(a, b); }
INLINE NativeFloats smaller(NativeFloats a, NativeFloats b) { return _mm512_min_ps(a, b); }

INLINE NativeFloats load_halves(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE void store_halves(Half* to, NativeFloats x) { write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE NativeInts load_shorts(const uint16_t* from) { return NativeInts(_mm512_cvtepu16_epi32(read<__m256i>(from))); }
INLINE NativeInts load_bytes(const uint8_t* from) { return NativeInts(_mm512_cvtepu8_epi32(read<__m128i>(from))); }
INLINE void store_bytes(int8_t* to, NativeInts x) { write(to, _mm512_cvtsepi32_epi8(__m512i(x))); }

INLINE NativeInts look_up(const int8_t* table, NativeInts indices) {
    return NativeInts(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(indices)));
}

// dpbusd wants unsigned codes, so signed ones are counted from 128.
template <bool Signed>
INLINE int32_t dot_start(int low, int high, int zero) {
    return -(Signed ? 128 : zero) * (low + high);
}

template <bool Signed, int Line>
INLINE NativeInts dot(NativeInts sum, NativeInts codes, const int8_t* activations) {
    if constexpr (Signed) codes ^= int32_t(0x80808080);
    const __m512i four = _mm512_set1_epi32(read<int32_t>(activations + 4 * Line));
    return NativeInts(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), four));
}

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return sum;
}

}  // namespace

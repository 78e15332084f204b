// What avx512.h and avx512_bw.h share: all but the integer products.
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
constexpr int kFloatPanels = 2, kFloatTokens = 12, kFloatAccumulators = 24;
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
INLINE NativeInts load_bytes(const int8_t* from) { return NativeInts(_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE void store_bytes(int8_t* to, NativeInts x) { write(to, _mm512_cvtsepi32_epi8(__m512i(x))); }

INLINE NativeInts look_up(const int8_t* table, NativeInts indices) {
    return NativeInts(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(indices)));
}

}  // namespace

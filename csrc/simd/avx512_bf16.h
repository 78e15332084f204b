// AVX-512 with BF16 products. It adds to avx512.h, and only BF16 matrices use it.
#pragma once

#include "avx512.h"

namespace {

// Rounds to nearest even.
INLINE void store_bf16(uint16_t* to, NativeFloats x) { write(to, _mm512_cvtneps_pbh(x)); }

// In each lane, a running sum of two BF16 values times two others.
INLINE NativeFloats dot_bf16(NativeFloats sum, NativeInts pairs, int32_t pair) {
    return _mm512_dpbf16_ps(sum, __m512bh(pairs), __m512bh(_mm512_set1_epi32(pair)));
}

}  // namespace

// Tables of 16-bit values that AVX-512 reads by permutes, 32 values at a time.
#pragma once

#include "avx512_f.h"

namespace {

// Past this, a load for each value is faster.
constexpr int kMostPermutedEntries = 256;

// Each half of a lane is an index.
template <int Entries>
INLINE NativeInts look_up_shorts(const uint16_t* table, NativeInts indices) {
    const __mmask32 upper = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(Entries / 2));
    if constexpr (Entries == 64) {
        const __m512i lower = _mm512_permutexvar_epi16(__m512i(indices), read<__m512i>(table));
        return NativeInts(_mm512_mask_permutexvar_epi16(lower, upper, __m512i(indices), read<__m512i>(table + 32)));
    } else {
        return NativeInts(_mm512_mask_blend_epi16(upper, __m512i(look_up_shorts<Entries / 2>(table, indices)),
                                                  __m512i(look_up_shorts<Entries / 2>(table + Entries / 2, indices))));
    }
}

}  // namespace

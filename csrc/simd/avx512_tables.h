// Tables of 16-bit values that AVX-512 reads by permutes, 32 values at a time.
#pragma once

#include "avx512_f.h"

namespace {

// Past this, a load for each value is faster.
constexpr int kMostPermutedEntries = 512;

// Each half of a lane is an index.
template <int Entries>
INLINE NativeInts look_up_shorts(const uint16_t* table, NativeInts indices) {
    if constexpr (Entries == 64) {
        return NativeInts(_mm512_permutex2var_epi16(read<__m512i>(table), __m512i(indices), read<__m512i>(table + 32)));
    } else {
        const __mmask32 upper = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(Entries / 2));
        return NativeInts(_mm512_mask_blend_epi16(upper, __m512i(look_up_shorts<Entries / 2>(table, indices)),
                                                  __m512i(look_up_shorts<Entries / 2>(table + Entries / 2, indices))));
    }
}

}  // namespace

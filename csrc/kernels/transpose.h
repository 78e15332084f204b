// Transposing a square of 16 vectors.
#pragma once

#include "common.h"

namespace {

// The lanes of two registers in turn: `to[0]` gets their first halves, and `to[1]` their second.
template <class Native>
INLINE void interleave(Native* to, Native a, Native b) {
    if constexpr (sizeof(Native) == 16) {
        to[0] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
        to[1] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    } else if constexpr (sizeof(Native) == 32) {
        to[0] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
        to[1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
    } else {
        to[0] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        to[1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
}

// Four perfect shuffles of the 256 values swap the four bits of a value's row with those of its lane.
INLINE void transpose(Floats (&rows)[kWidth]) {
    constexpr int kHalf = kWidth / 2 * kParts;
    UNROLL
    for (int round = 0; round < 4; ++round) {
        Floats::Native shuffled[2 * kHalf];
        UNROLL
        for (int i = 0; i < kHalf; ++i)
            interleave(shuffled + 2 * i, rows[i / kParts].part[i % kParts],
                       rows[(i + kHalf) / kParts].part[i % kParts]);
        UNROLL
        for (int i = 0; i < 2 * kHalf; ++i) rows[i / kParts].part[i % kParts] = shuffled[i];
    }
}

}  // namespace

// NEON with i8mm, which multiplies eight columns of two rows by those of two tokens in one instruction. That fits no
// `dot`, so this header supplies the integer tile over unpacked weights, and their layout. The sums are the same.
#pragma once

#include "neon.h"

#define RELUME_OWN_INTEGER_TILE

namespace {

// Stores two lines of 16 rows, so that each row's eight codes lie together.
INLINE void store_two_lines(int32_t* to, const NativeInts* first, const NativeInts* second) {
    UNROLL
    for (int part = 0; part < 4; ++part) {
        const int32x4x2_t both{{first[part], second[part]}};
        vst2q_s32(to + 8 * part, both);  // a macro in Clang, which would split braces at their commas
    }
}

// Each token's sums for 16 rows, from its `start` and `codes`. An odd token out is paired with itself.
template <int Lines, int Tokens, class Sums, class Token>
INLINE void multiply_lines(Sums (&sums)[Tokens], const int32_t* lines, const Token* tokens) {
    constexpr int kPairs = (Tokens + 1) / 2, kRowPairs = 8;
    const auto second = [](int pair) { return 2 * pair + 1 < Tokens ? 2 * pair + 1 : 2 * pair; };
    int32x4_t squares[kPairs][kRowPairs];
    UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
        const int32x4_t start =
            vcombine_s32(vdup_n_s32(tokens[2 * pair].start), vdup_n_s32(tokens[second(pair)].start));
        UNROLL
        for (int rows = 0; rows < kRowPairs; ++rows) squares[pair][rows] = start;
    }
    UNROLL
    for (int column = 0; column < 4 * Lines; column += 8) {
        int8x16_t codes[kPairs];
        UNROLL
        for (int pair = 0; pair < kPairs; ++pair)
            codes[pair] =
                vcombine_s8(vld1_s8(tokens[2 * pair].codes + column), vld1_s8(tokens[second(pair)].codes + column));
        UNROLL
        for (int rows = 0; rows < kRowPairs; ++rows) {
            const int8x16_t weights = read<int8x16_t>(lines + 4 * column + 4 * rows);
            UNROLL
            for (int pair = 0; pair < kPairs; ++pair)
                squares[pair][rows] = vmmlaq_s32(squares[pair][rows], codes[pair], weights);
        }
    }
    UNROLL
    for (int token = 0; token < Tokens; ++token) {
        UNROLL
        for (int part = 0; part < 4; ++part) {
            const int64x2_t low = int64x2_t(squares[token / 2][2 * part]),
                            high = int64x2_t(squares[token / 2][2 * part + 1]);
            sums[token].part[part] = NativeInts(token % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
        }
    }
}

}  // namespace

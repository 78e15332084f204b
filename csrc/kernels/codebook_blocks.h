// The IQ1, IQ2 and IQ3 types, in which an index names four or eight weights in a codebook. As in blocks.h, a struct is
// a block of 16 rows, but backends/cpu/codebooks.py has rearranged its bits. Each says where these are:
//
//   high(word)       the upper bits of the four indices whose low bytes are `low[word]`. Bytes 0 and 2 are a pair
//   signs(index)     of 32 columns. Each eight have theirs in their own nibbles, the first eight in the highest bit
//   scale(group)     a small integer s, for which the group's factor is d * unit * (2 * s + 1)
#pragma once

#include "blocks.h"

namespace {

// A group of weights whose levels are at most `Largest` in size.
template <int Columns, int Largest>
using Levels = Quantised<Columns, 64, false, false, false, !kWideSums && (Columns * Largest > 512)>;

template <int Id, class GroupCoding, int EntryColumns, int IndexBits>
struct Coded {
    using Coding = GroupCoding;
    static constexpr int kId = Id;  // in GGUF
    static constexpr int kEntries = 1 << IndexBits, kIndexWords = 64 / EntryColumns;
    INLINE Ints high(int) const { return 0; }
};

// Consecutive words of indices share a word of a plane, byte by byte.
template <int Bits, int To = 0>
INLINE Ints plane_bits(const Words* plane, int word) {
    return byte_bits<Bits, To>(plane[word / (8 / Bits)], word % (8 / Bits) * Bits);
}

INLINE Ints nibble(const Words* words, int index) { return word_bits(words[index / 8], index % 8 * 4, 4); }

// An even number of eight signs is set. So their running parity is stored, and a scale where its last would be 0.
INLINE Ints from_parities(const Words& stored) { return (load(stored) & 0x0FFFFFFF) ^ load(stored) << 4; }

struct IQ1_S : Coded<19, Levels<32, 9>, 8, 11> {
    Halves d;
    Words low[8], middle[2], top[1], scales;  // a scale's fourth bit is its group's sign
    INLINE Ints high(int word) const { return plane_bits<2>(middle, word) | plane_bits<1, 2>(top, word); }
    INLINE Ints signs(int index) const { return load(scales) << (28 - 4 * index) >> 31; }
    INLINE Ints scale(int group) const { return word_bits(scales, 4 * group, 3); }
};

struct IQ1_M : Coded<29, Levels<16, 9>, 8, 11> {
    Halves d, scales_high;
    Words low[8], middle[2], top[1], entry_signs, scales_low;
    INLINE Ints high(int word) const { return plane_bits<2>(middle, word) | plane_bits<1, 2>(top, word); }
    INLINE Ints signs(int index) const {
        const Ints four = nibble(&entry_signs, index);
        return four * 0x01111111 | four << 28;
    }
    INLINE Ints scale(int group) const {
        return word_bits(scales_low, 2 * group, 2) | (widen(scales_high) << 2 >> group & 4);
    }
};

template <int Id, class Coding, int EntryColumns>
struct ByteIndices : Coded<Id, Coding, EntryColumns, 8> {
    Halves d;
    Words low[64 / EntryColumns], seven_signs[8];
    INLINE Ints signs(int index) const { return from_parities(seven_signs[index]); }
    INLINE Ints scale(int group) const { return word_bits(seven_signs[group], 28, 4); }
};

using IQ2_XXS = ByteIndices<16, Levels<32, 43>, 8>;
using IQ3_XXS = ByteIndices<18, Levels<32, 31>, 4>;

struct IQ2_XS : Coded<17, Levels<16, 43>, 8, 9> {
    Halves d;
    Words low[8], top[1], seven_signs[8], later_scales;
    INLINE Ints high(int word) const { return plane_bits<1>(top, word); }
    INLINE Ints signs(int index) const { return from_parities(seven_signs[index]); }
    INLINE Ints scale(int group) const {
        return group < 8 ? word_bits(seven_signs[group], 28, 4) : nibble(&later_scales, group - 8);
    }
};

struct IQ2_S : Coded<22, Levels<16, 43>, 8, 10> {
    Halves d;
    Words low[8], top[2], all_signs[8], scales[2];
    INLINE Ints high(int word) const { return plane_bits<2>(top, word); }
    INLINE Ints signs(int index) const { return load(all_signs[index]); }
    INLINE Ints scale(int group) const { return nibble(scales, group); }
};

struct IQ3_S : Coded<21, Levels<32, 15>, 4, 9> {
    Halves d;
    Words low[16], top[2], all_signs[8], scales[1];
    INLINE Ints high(int word) const { return plane_bits<1>(top, word); }
    INLINE Ints signs(int index) const { return load(all_signs[index]); }
    INLINE Ints scale(int group) const { return nibble(scales, group); }
};

}  // namespace

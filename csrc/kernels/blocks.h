// The weight types. Each struct is one stored block of 16 rows, with every field interleaved so that a lane is a
// row (backends/cpu/packing.py writes them). A block is made of groups of columns that share a scale:
//
//   weight = scale(group) * (code - kZero) + minimum(group)
//
// `codes(group, line)` holds, in each lane's four bytes, the codes of columns 4 * line to 4 * line + 3.
#pragma once

#include "../simd/vectors.h"

namespace {

using Words = int32_t[kWidth];
using Halves = Half[kWidth];

// How a type's groups are multiplied; the activations' form depends on this alone.
template <int Columns, int Zero, bool Signed, bool Minimum, bool Precise = false, bool WidenLines = false>
struct Quantised {
    using Coding = Quantised;
    static constexpr bool kFloat = false, kSigned = Signed, kMinimum = Minimum, kMinimaApart = false;
    static constexpr int kColumns = Columns, kLines = Columns / 4, kZero = Zero;
    static constexpr int kPanels = kQuantPanels, kTokens = kQuantTokens, kLinesAhead = 2;
    static constexpr int kStreamedTokens = kStreamedQuantTokens;
    static constexpr bool kRare = false;  // a rare type is not worth the time that unrolled tiles take to compile
    // Scaling activations by powers of two saves a product a group (see activations.h) and costs half a bit of
    // their eight. That is lost in the error of the weights, unless those are as precise.
    static constexpr bool kScaledSums = kWideSums && !Precise;
    // Unsigned codes so large that a group would overflow the 16-bit sums of some instruction sets.
    static constexpr bool kWidenLines = WidenLines;
};

// Q4_K's minima are small integers under one factor. Times the groups' sums of activations they make one short
// product for the block, which follows its groups as if it were one more.
struct MinimaApart : Quantised<32, 0, false, false> {
    using Coding = MinimaApart;
    static constexpr bool kMinimaApart = true;
    static constexpr int kBlockGroups = 8, kMinimaLines = 4;
};

// Types whose codes take all eight bits.
template <bool Precise>
using WholeBytes = Quantised<32, kByteZero, kByteZero == 0, false, Precise>;

// A float type's group is a number of steps, each with one `operand` that `Activations::add_product` takes.
struct Unquantised {
    using Coding = Unquantised;
    static constexpr bool kFloat = true, kRare = false, kMinimaApart = false;
    static constexpr int kColumns = 16, kGroups = 1, kPanels = kFloatPanels, kTokens = kFloatTokens, kLinesAhead = 3;
    static constexpr int kStreamedTokens = kFloatTokens, kSteps = kColumns;
};

// From each byte, `Count` bits starting at `from`, moved to start at `To`.
template <int Count, int To = 0>
INLINE Ints byte_bits(const Words& words, int from) {
    const Ints moved = To ? load(words) << most(To - from, 0) >> most(from - To, 0) : load(words) >> from;
    return moved & 0x01010101 * (((1 << Count) - 1) << To);
}

// From each word, `count` bits starting at `from`.
INLINE Ints word_bits(const Words& words, int from, int count) { return load(words) >> from & ((1 << count) - 1); }

// Sixteen bytes whose low nibbles are the first 16 columns, and whose high nibbles are the rest.
INLINE Ints nibbles(const Words* words, int line) { return byte_bits<4>(words[line % 4], line / 4 * 4); }

struct F32 : Unquantised {
    float values[kColumns][kWidth];
    INLINE Floats operand(int index) const { return load(values[index]); }
};

struct F16 : Unquantised {
    Halves values[kColumns];
    INLINE Floats operand(int index) const { return load_f16(values[index]); }
};

struct BF16 : Unquantised {
    Words pairs[kColumns / 2];
    INLINE Floats operand(int index) const {
        const Ints pair = load(pairs[index / 2]);
        return from_bits(index % 2 ? pair & int32_t(0xFFFF0000) : pair << 16);
    }
};

struct Q4_0 : Quantised<32, 8, false, false> {
    static constexpr int kGroups = 1;
    Halves d;
    Words low[4];
    INLINE Ints codes(int, int line) const { return nibbles(low, line); }
    INLINE Floats scale(int) const { return load_f16(d); }
};

struct Q4_1 : Quantised<32, 0, false, true> {
    static constexpr int kGroups = 1;
    Halves d, m;
    Words low[4];
    INLINE Ints codes(int, int line) const { return nibbles(low, line); }
    INLINE Floats scale(int) const { return load_f16(d); }
    INLINE Floats minimum(int) const { return load_f16(m); }
};

struct Q5_0 : Quantised<32, 16, false, false> {
    static constexpr int kGroups = 1;
    Halves d;
    Words high, low[4];  // packing has moved the high bit of column 4 * line + i to bit `line` of byte i
    INLINE Ints codes(int, int line) const { return nibbles(low, line) | byte_bits<1, 4>(high, line); }
    INLINE Floats scale(int) const { return load_f16(d); }
};

// Five-bit codes must be counted from their middle for the sums to fit, so the minimum makes up for it.
struct Q5_1 : Quantised<32, 16, false, true> {
    static constexpr int kGroups = 1;
    Halves d, m;
    Words high, low[4];
    INLINE Ints codes(int, int line) const { return nibbles(low, line) | byte_bits<1, 4>(high, line); }
    INLINE Floats scale(int) const { return load_f16(d); }
    INLINE Floats minimum(int) const { return fma(scale(0), 16.0f, load_f16(m)); }
};

struct Q8_0 : WholeBytes<true> {
    static constexpr int kGroups = 1;
    Halves d;
    Words bytes[8];
    INLINE Ints codes(int, int line) const { return load(bytes[line]) ^ int32_t(0x01010101u * kZero); }
    INLINE Floats scale(int) const { return load_f16(d); }
};

// Q2_K and Q3_K: each half of the block has 32 bytes, whose four pairs of bits are 32 columns apart.
template <int To = 0>
INLINE Ints bit_pairs(const Words* words, int group, int line) {
    return byte_bits<2, To>(words[group / 8 * 8 + group % 2 * 4 + line], group / 2 % 4 * 2);
}

struct Q2_K : Quantised<16, 0, false, true> {
    static constexpr bool kRare = true;
    static constexpr int kGroups = 16;
    Words scales[4], low[16];
    Halves d, dmin;
    INLINE Floats factor(int group, int from) const {
        return to_floats(word_bits(scales[group / 4], group % 4 * 8 + from, 4));
    }
    INLINE Ints codes(int group, int line) const { return bit_pairs(low, group, line); }
    INLINE Floats scale(int group) const { return load_f16(d) * factor(group, 0); }
    INLINE Floats minimum(int group) const { return 0.0f - load_f16(dmin) * factor(group, 4); }
};

struct Q3_K : Quantised<16, 4, false, false> {
    static constexpr bool kRare = true;
    static constexpr int kGroups = 16;
    Words high[8], low[16], scales[3];
    Halves d;
    INLINE Ints codes(int group, int line) const {
        return bit_pairs(low, group, line) | byte_bits<1, 2>(high[group % 2 * 4 + line], group / 2);
    }
    INLINE Floats scale(int group) const {
        const int byte = group % 4 * 8;
        const Ints bottom = word_bits(scales[group / 4 % 2], byte + group / 8 * 4, 4);
        return load_f16(d) * to_floats((bottom | word_bits(scales[2], byte + group / 4 * 2, 2) << 4) - 32);
    }
};

// Q4_K and Q5_K: eight six-bit scales (`which` is 0) and minima (1) in twelve bytes.
INLINE Floats six_bits(const Words* scales, int group, int which) {
    const int byte = group % 4 * 8;
    if (group < 4) return to_floats(word_bits(scales[which], byte, 6));
    return to_floats(word_bits(scales[2], byte + 4 * which, 4) | word_bits(scales[which], byte + 6, 2) << 4);
}

struct Q4_K : MinimaApart {
    static constexpr int kGroups = 8;
    Halves d, dmin;
    Words scales[3], low[32];
    INLINE Ints codes(int group, int line) const { return byte_bits<4>(low[group / 2 * 8 + line], group % 2 * 4); }
    INLINE Floats scale(int group) const { return load_f16(d) * six_bits(scales, group, 0); }
    INLINE Floats minimum(int group) const { return minima_scale() * six_bits(scales, group, 1); }
    INLINE Floats minima_scale() const { return 0.0f - load_f16(dmin); }
    // As int16, those of the groups 0 and 2, 1 and 3, 4 and 6, or 5 and 7.
    INLINE Ints minima(int line) const {
        const Ints four =
            line < 2 ? byte_bits<6>(scales[1], 0) : byte_bits<4>(scales[2], 4) | byte_bits<2, 4>(scales[1], 6);
        return byte_pairs(four, line % 2);
    }
};

struct Q5_K : Quantised<32, 16, false, true> {
    static constexpr int kGroups = 8;
    Halves d, dmin;
    Words scales[3], high[8], low[32];
    INLINE Ints codes(int group, int line) const {
        return byte_bits<4>(low[group / 2 * 8 + line], group % 2 * 4) | byte_bits<1, 4>(high[line], group);
    }
    INLINE Floats scale(int group) const { return load_f16(d) * six_bits(scales, group, 0); }
    INLINE Floats minimum(int group) const {
        return scale(group) * 16.0f - load_f16(dmin) * six_bits(scales, group, 1);
    }
};

struct Q6_K : Quantised<16, 32, false, false> {
    static constexpr int kGroups = 16;
    Words low[32], high[16], scales[4];
    Halves d;
    INLINE Ints codes(int group, int line) const {
        const Ints bottom = byte_bits<4>(low[group / 8 * 16 + group % 4 * 4 + line], group / 4 % 2 * 4);
        return bottom | bit_pairs<4>(high, group, line);
    }
    INLINE Floats scale(int group) const {
        return load_f16(d) * to_floats(load(scales[group / 4]) << (24 - group % 4 * 8) >> 24);
    }
};

template <int... Levels>
constexpr int8_t kCodesOf[] = {int8_t(Levels + kByteZero)...};
constexpr const int8_t* kNonLinearLevels =
    kCodesOf<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

struct IQ4_NL : WholeBytes<false> {
    static constexpr int kGroups = 1;
    Halves d;
    Words low[4];
    INLINE Ints codes(int, int line) const { return translate(kNonLinearLevels, nibbles(low, line)); }
    INLINE Floats scale(int) const { return load_f16(d); }
};

struct IQ4_XS : WholeBytes<false> {
    static constexpr int kGroups = 8;
    Halves d, scales_high;
    Words scales_low, low[32];
    INLINE Ints codes(int group, int line) const { return translate(kNonLinearLevels, nibbles(low + 4 * group, line)); }
    INLINE Floats scale(int group) const {
        const Ints top = widen(scales_high) >> 2 * group & 3;
        return load_f16(d) * to_floats((word_bits(scales_low, 4 * group, 4) | top << 4) - 32);
    }
};

// Twice the E2M1 values, counted from 16.
constexpr int8_t kFloat4Levels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

struct MXFP4 : Quantised<32, 16, false, false> {
    static constexpr int kGroups = 1;
    uint8_t exponent[kWidth];
    Words low[4];
    INLINE Ints codes(int, int line) const { return translate(kFloat4Levels, nibbles(low, line)); }
    INLINE Floats scale(int) const { return from_bits(widen(exponent) << 23) * 0.5f; }
};

// Nibbles with a zero point for each block. Counted from 16 instead, they are multiplied just as Q5_0's codes are.
template <int Groups>
struct NibblesWithZero : Quantised<32, 16, false, false> {
    static constexpr int kGroups = Groups;
    Halves d;
    uint8_t zero[kWidth];
    Words low[4 * Groups];
    INLINE Ints codes(int group, int line) const {
        return nibbles(low + 4 * group, line) + (16 - widen(zero)) * 0x01010101;
    }
    INLINE Floats scale(int) const { return load_f16(d); }
};
using Q4_Z64 = NibblesWithZero<2>;
using Q4_Z128 = NibblesWithZero<4>;

// The same for a group of 16 columns. Counted from 32, its codes are multiplied just as Q6_K's are.
struct Q4_Z16 : Quantised<16, 32, false, false> {
    static constexpr bool kRare = true;
    static constexpr int kGroups = 1;
    Halves d;
    uint8_t zero[kWidth];
    Words low[2];  // the low nibbles are the first 8 columns
    INLINE Ints codes(int, int line) const {
        return byte_bits<4>(low[line % 2], line / 2 * 4) + (32 - widen(zero)) * 0x01010101;
    }
    INLINE Floats scale(int) const { return load_f16(d); }
};

// A byte less a zero point needs nine bits, so the codes are counted from 128 and a minimum makes up for it.
struct Q8_Z64 : Quantised<32, kByteZero, kByteZero == 0, true, true> {
    static constexpr int kGroups = 2;
    Halves d;
    uint8_t zero[kWidth];
    Words bytes[16];
    INLINE Ints codes(int group, int line) const {
        return load(bytes[8 * group + line]) ^ int32_t(0x01010101u * (128 - kZero));
    }
    INLINE Floats scale(int) const { return load_f16(d); }
    INLINE Floats minimum(int) const { return scale(0) * to_floats(128 - widen(zero)); }
};

// A group after unpacking, for when many tokens will run over it.
template <class Coding>
struct Unpacked : Coding {
    static constexpr int kGroups = 1;
    Words lines[Coding::kLines];
    float factors[1 + Coding::kMinimum][kWidth];

    INLINE Ints codes(int, int line) const { return load(lines[line]); }
    INLINE Floats scale(int) const { return load(factors[0]); }
    INLINE Floats minimum(int) const { return load(factors[Coding::kMinimum]); }
    INLINE Ints minima(int line) const { return codes(0, line); }
    INLINE Floats minima_scale() const { return scale(0); }

    template <class Block>
    INLINE void fill_minima(const Block& block) {
        UNROLL
        for (int line = 0; line < Block::kMinimaLines; ++line) store(lines[line], block.minima(line));
        store(factors[0], block.minima_scale());
    }

    template <class Block>
    INLINE void fill(const Block& block, int group) {
#if defined(RELUME_OWN_INTEGER_TILE)
        UNROLL
        for (int line = 0; line < Coding::kLines; line += 2)
            store_two_lines(lines[line], block.codes(group, line).part, block.codes(group, line + 1).part);
#else
        UNROLL
        for (int line = 0; line < Coding::kLines; ++line) store(lines[line], block.codes(group, line));
#endif
        store(factors[0], block.scale(group));
        if constexpr (Coding::kMinimum) store(factors[1], block.minimum(group));
    }
};

template <>
struct Unpacked<Unquantised> : F32 {
    template <class Block>
    INLINE void fill(const Block& block, int) {
        UNROLL
        for (int index = 0; index < kColumns; ++index) store(values[index], block.operand(index));
    }
};

}  // namespace

// A block of a codebook type once its entries are looked up. From there on, the types share their kernels.
#pragma once

#include "codebook_blocks.h"
#include "linear.h"

#if defined(__AVX512BW__)
#include "../simd/avx512_tables.h"
#endif

namespace {

// backends/cpu/codebooks.py makes these.
struct Codebook {
    int8_t codes[4][16];  // by a weight's nibble, for each eight of 32 columns
    float unit;
    int32_t type, row_bytes;  // the id in GGUF, and the size of one row's block

    // The entries follow, twice: as the first of a pair, and as the second. OR-ed, a pair of four columns each has the
    // ranks of columns i and 4 + i in the nibbles of byte i. A pair of eight columns each shares all those nibbles.
    const uint32_t* entries() const { return reinterpret_cast<const uint32_t*>(this + 1); }
    // And once more, with each entry's upper half moved into the gaps of its lower.
    const uint16_t* folded(int count) const { return reinterpret_cast<const uint16_t*>(entries() + 2 * count); }
};

// Of each byte. Some CPUs shift bytes, and then need no mask.
INLINE Ints high_nibbles(Ints x) {
    for (NativeInts& part : x.part) part = NativeInts(Register<uint8_t, 4 * kLanes>(part) >> 4);
    return x;
}

// Replaces each pair of 16-bit indices by its entries, with scalar loads: gathers are slow on most CPUs.
OUTLINE void look_up_pairs(Words* pairs, int count, const uint32_t* first, const uint32_t* second) {
    ROLLED
    for (const Words* end = pairs + count; pairs < end; ++pairs) {
        UNROLL
        for (int lane = 0; lane < kWidth; lane += 2) {
            const uint64_t four = read<uint64_t>(*pairs + lane);
            uint32_t left = first[four & 0xFFFF] | second[uint32_t(four) >> 16];
            uint32_t right = first[four >> 32 & 0xFFFF] | second[four >> 48];
            asm("" : "+r"(left), "+r"(right));  // or the compiler makes vectors of them
            (*pairs)[lane] = int32_t(left);
            (*pairs)[lane + 1] = int32_t(right);
        }
    }
}

template <int Entries, int Count>
OUTLINE void look_up(Words (&pairs)[Count], const Codebook& codebook) {
#if defined(__AVX512BW__)
    if constexpr (Entries <= kMostPermutedEntries) {
        // The first's upper half and the second's lower change places.
        constexpr int kDistance = Count == 32 ? 12 : 14, kGaps = Count == 32 ? 0xF0F0 : 0xCCCC;
        ROLLED
        for (Words& pair : pairs) {
            const NativeInts both = look_up_shorts<Entries>(codebook.folded(Entries), read<NativeInts>(pair));
            const NativeInts difference = (both ^ both >> kDistance) & kGaps;
            write(pair, both ^ difference ^ difference << kDistance);
        }
        return;
    }
#endif
    look_up_pairs(pairs, Count, codebook.entries(), codebook.entries() + Entries);
}

INLINE Ints select_bits(int32_t mask, Ints where_set, Ints elsewhere) {
    return (where_set & mask) | (elsewhere & ~mask);
}

struct Entries {
    alignas(64) Words eights[32];  // byte i has columns i and 4 + i as nibbles, each with a rank and a sign
    float scales[16][kWidth];
    const Codebook* codebook;

    template <class Block>
    OUTLINE void fill(const char* __restrict stored) __restrict {
        const Block& block = *reinterpret_cast<const Block*>(stored);
        constexpr int kPairs = 2 * Block::kIndexWords;
        alignas(64) Words pairs[kPairs];
        UNROLL
        for (int word = 0; word < Block::kIndexWords; ++word) {
            constexpr int kLines = divide_up(sizeof(Block), 64 * Block::kIndexWords);
            prefetch_lines<kLines>(uintptr_t(stored) + 2 * sizeof(Block) + 64 * kLines * word);
            const Ints low = load(block.low[word]), high = block.high(word);
            store(pairs[2 * word], select_bits(0x00FF00FF, low, high << 8));
            store(pairs[2 * word + 1], select_bits(0x00FF00FF, low >> 8, high));
        }
        look_up<Block::kEntries>(pairs, *codebook);
        UNROLL
        for (int index = 0; index < 8; ++index) {
            const Ints signs = block.signs(index);
            UNROLL
            for (int place = 0; place < 4; ++place) {
                Words& eight = eights[4 * index + place];
                if constexpr (kPairs == 32)
                    store(eight, load(pairs[4 * index + place]) | (signs << place & int32_t(0x88888888)));
                else  // Nothing moves: the codebook knows which two bits are the rank, and which other is the sign.
                    store(eight,
                          select_bits(place < 2 ? 0x33333333 : ~0x33333333, load(pairs[2 * index + place % 2]), signs));
            }
        }
        const Floats d = load_f16(block.d) * codebook->unit;
        UNROLL
        for (int group = 0; group < 256 / Block::Coding::kColumns; ++group)
            store(scales[group], fma(to_floats(block.scale(group)), d + d, d));
    }

    Entries(const char* stored, const Codebook* codebook) : codebook(codebook) {
        switch (codebook->type) {
            case 16:
                fill<IQ2_XXS>(stored);
                break;
            case 17:
                fill<IQ2_XS>(stored);
                break;
            case 18:
                fill<IQ3_XXS>(stored);
                break;
            case 19:
                fill<IQ1_S>(stored);
                break;
            case 21:
                fill<IQ3_S>(stored);
                break;
            case 22:
                fill<IQ2_S>(stored);
                break;
            default:
                fill<IQ1_M>(stored);
        }
    }
};

template <class Coding>
struct Decoded : Coding, Entries {
    using Entries::Entries;
    static constexpr bool kRare = true;
    static constexpr int kGroups = 256 / Coding::kColumns, kStreamedTokens = least(kStreamedQuantTokens, 4);

    INLINE Ints codes(int group, int line) const {
        const unsigned eight = group * (Coding::kLines / 2) + line / 2;
        return translate(codebook->codes[eight % 4],
                         line % 2 ? high_nibbles(load(eights[eight])) : byte_bits<4>(eights[eight], 0));
    }
    INLINE Floats scale(int group) const { return load(scales[group]); }
};

template <class Coding>
struct Matrix<Decoded<Coding>> {
    using Block = Decoded<Coding>;
    using Stored = char;
    static constexpr bool kStreams = false;

    const char* data;
    int64_t rows, columns;
    const Codebook* codebook;

    int panels() const { return divide_up(int(rows), kWidth); }
    int blocks() const { return int(columns / 256); }
    int block_bytes() const { return codebook->row_bytes * kWidth; }
    int group_bytes() const { return block_bytes() / Block::kGroups; }
    const char* panel(const char* first, int64_t index) const { return first + index * blocks() * block_bytes(); }
    INLINE Block block(const char* panel, int64_t index) const { return {panel + index * block_bytes(), codebook}; }

    template <int Tokens>
    OUTLINE void multiply(const char* panel, int first_row, const Activations<Coding>* x, const TileOutput& out,
                          const Tuning&) const {
        Floats totals[Tokens];
        UNROLL
        for (int t = 0; t < Tokens; ++t) totals[t] = 0.0f;
        for (int index = 0; index < blocks(); ++index) {
            const Block decoded = block(panel, index);
            const Panel<Block> weights = {&decoded, first_row};
            ROLLED
            for (int group = 0; group < Block::kGroups; ++group, x += Tokens)
                add_group<1>(&totals, &weights, 0, group, x);
        }
        store_panel(totals, Panel<Block>{nullptr, first_row}, out);
    }
};

}  // namespace

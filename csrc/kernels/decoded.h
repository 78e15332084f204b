// A block of a codebook type once its entries are looked up. From there on, the types share their kernels.
#pragma once

#include "codebook.h"
#include "codebook_blocks.h"
#include "linear.h"

namespace {

INLINE Ints select_bits(int32_t mask, Ints where_set, Ints elsewhere) {
    return (where_set & mask) | (elsewhere & ~mask);
}

// Of each byte. Some CPUs shift bytes, and then need no mask.
INLINE Ints high_nibbles(Ints x) {
    for (NativeInts& part : x.part) part = NativeInts(Register<uint8_t, 4 * kLanes>(part) >> 4);
    return x;
}

struct LookedUp {
    alignas(64) Words eights[32];  // byte i has columns i and 4 + i as nibbles, each with a rank and a sign
    float scales[16][kWidth];
    const Codebook* codebook;

    LookedUp(const char* stored, const Codebook* codebook) : codebook(codebook) {
        fill_as<IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S>(stored);
    }

    template <class... Blocks>
    INLINE void fill_as(const char* stored) {
        const int type = codebook->type;
        ((type == Blocks::kId ? fill(*this, *reinterpret_cast<const Blocks*>(stored)) : void()), ...);
    }

    // Static, because Clang would take the `__restrict` of a method into the types of the members.
    template <class Block>
    static OUTLINE void fill(LookedUp& __restrict to, const Block& __restrict block) {
        alignas(64) Words pairs[2 * Block::kIndexWords];
        repeat<Block::kIndexWords>([&](int word) INLINE_LAMBDA {
            constexpr int kLines = divide_up(sizeof(Block), 64 * Block::kIndexWords);
            prefetch_lines<kLines>(uintptr_t(&block) + 2 * sizeof(Block) + 64 * kLines * word);
            const Ints low = load(block.low[word]), high = block.high(word);
            store(pairs[2 * word], select_bits(0x00FF00FF, low, high << 8));
            store(pairs[2 * word + 1], select_bits(0x00FF00FF, low >> 8, high));
        });
        look_up_pairs<Block::kEntries>(pairs, *to.codebook);
        repeat<8>([&](int index) INLINE_LAMBDA {
            const Ints signs = block.signs(index);
            UNROLL
            for (int place = 0; place < 4; ++place)
                store(to.eights[4 * index + place], with_signs(pairs, index, place, signs));
        });
        const Floats d = load_f16(block.d) * to.codebook->unit;
        repeat<256 / Block::Coding::kColumns>(
            [&](int group) INLINE_LAMBDA { store(to.scales[group], fma(to_floats(block.scale(group)), d + d, d)); });
    }

    // Ranks of three bits, with the sign above.
    static INLINE Ints with_signs(const Words (&ranks)[32], int index, int place, Ints signs) {
        return load(ranks[4 * index + place]) | (signs << place & int32_t(0x88888888));
    }

    // Ranks of two bits. Nothing moves: the codebook knows which bits are the rank, and which other is the sign.
    static INLINE Ints with_signs(const Words (&ranks)[16], int index, int place, Ints signs) {
        return select_bits(place < 2 ? 0x33333333 : ~0x33333333, load(ranks[2 * index + place % 2]), signs);
    }

    template <int Count, class Body>
    static INLINE void repeat(Body body) {
#if defined(RELUME_EMULATE)
        ROLLED
#else
        UNROLL
#endif
        for (int index = 0; index < Count; ++index) body(index);
    }
};

template <class Coding>
struct Decoded : Coding, LookedUp {
    using LookedUp::LookedUp;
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
    static constexpr bool kAsStored = false;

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

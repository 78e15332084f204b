// A block of a codebook type once its entries are looked up. From there on, the types share their kernels.
#pragma once

#include "codebook_blocks.h"
#include "linear.h"

namespace {

// backends/cpu/codebooks.py makes these.
struct Codebook {
    int8_t codes[16];  // by the rank of a level, plus 8 if the weight's sign bit is set
    float unit;
    int32_t type, row_bytes;  // the id in GGUF, and the size of one row's block

    // They follow. Byte i has the ranks of columns i and 4 + i as nibbles. If an entry has only four columns, all
    // entries come again in the high nibbles.
    const int32_t* entries() const { return reinterpret_cast<const int32_t*>(this + 1); }
};

// Gathers are slow on most CPUs, and scalar loads and stores run beside the vector units. The stores are volatile, or
// the compiler would make gathers of them.
template <int EntryColumns, int Entries>
INLINE void store_entries(volatile int32_t* to, const int32_t* entries, size_t a, size_t b, size_t c, size_t d) {
    if constexpr (EntryColumns == 8) {
        to[0] = entries[a];
        to[kWidth] = entries[b];
        to[2 * kWidth] = entries[c];
        to[3 * kWidth] = entries[d];
    } else {
        to[0] = entries[a] | entries[Entries + b];
        to[kWidth] = entries[c] | entries[Entries + d];
    }
}

template <class Block>
INLINE void look_up_entries(Words* ranks, const Block& block, const int32_t* entries) {
    constexpr auto store_four = store_entries<Block::kEntryColumns, Block::kEntries>;
    // Each lane of these has two whole indices.
    alignas(64) Words even[Block::kIndexWords], odd[Block::kIndexWords];
    if constexpr (Block::kEntries > 256) {
        UNROLL
        for (int word = 0; word < Block::kIndexWords; ++word) {
            const Ints low = load(block.low[word]), high = block.high(word);
            store(even[word], (low & 0x00FF00FF) | (high << 8 & ~0x00FF00FF));
            store(odd[word], (low >> 8 & 0x00FF00FF) | (high & ~0x00FF00FF));
        }
    }
    ROLLED
    for (int word = 0; word < Block::kIndexWords; ++word, ranks += Block::kEntryColumns / 2) {
        UNROLL
        for (int lane = 0; lane < kWidth; ++lane) {
            if constexpr (Block::kEntries > 256) {
                const uint32_t ac = even[word][lane], bd = odd[word][lane];
                store_four(*ranks + lane, entries, ac & 0xFFFF, bd & 0xFFFF, ac >> 16, bd >> 16);
            } else {
                const uint32_t four = block.low[word][lane];
                store_four(*ranks + lane, entries, four & 255, four >> 8 & 255, four >> 16 & 255, four >> 24);
            }
        }
    }
}

struct Entries {
    alignas(64) Words ranks[32];
    Words signs[8];
    float scales[16][kWidth];
    int8_t codes_of_levels[16];

    template <class Block>
    OUTLINE void fill(const char* __restrict stored, const Codebook& codebook) __restrict {
        const Block& block = *reinterpret_cast<const Block*>(stored);
        prefetch_lines<divide_up(sizeof(Block), 64)>(uintptr_t(stored) + 2 * sizeof(Block));
        look_up_entries(ranks, block, codebook.entries());
        UNROLL
        for (int index = 0; index < 8; ++index) store(signs[index], block.signs(index));
        const Floats d = load_f16(block.d) * codebook.unit;
        UNROLL
        for (int group = 0; group < 256 / Block::Coding::kColumns; ++group)
            store(scales[group], d * to_floats(block.scale(group) << 1 | 1));
        __builtin_memcpy(codes_of_levels, codebook.codes, sizeof codes_of_levels);
    }

    Entries(const char* stored, const Codebook& codebook) {
        switch (codebook.type) {
            case 16:
                fill<IQ2_XXS>(stored, codebook);
                break;
            case 17:
                fill<IQ2_XS>(stored, codebook);
                break;
            case 18:
                fill<IQ3_XXS>(stored, codebook);
                break;
            case 19:
                fill<IQ1_S>(stored, codebook);
                break;
            case 21:
                fill<IQ3_S>(stored, codebook);
                break;
            case 22:
                fill<IQ2_S>(stored, codebook);
                break;
            default:
                fill<IQ1_M>(stored, codebook);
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
        const Ints both = load(ranks[eight]) | (load(signs[eight / 4]) << int(3 - eight % 4) & int32_t(0x88888888));
        return translate(codes_of_levels, both >> line % 2 * 4 & 0x0F0F0F0F);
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
    INLINE Block block(const char* panel, int64_t index) const { return {panel + index * block_bytes(), *codebook}; }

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
            for (int pair = 0; pair < 8; ++pair) {
                UNROLL
                for (int group = 0; group < Block::kGroups / 8; ++group, x += Tokens)
                    add_group<1>(&totals, &weights, 0, pair * (Block::kGroups / 8) + group, x);
            }
        }
        store_panel(totals, Panel<Block>{nullptr, first_row}, out);
    }
};

}  // namespace

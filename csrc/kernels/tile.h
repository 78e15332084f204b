// The innermost loop of every matrix product: a few panels of 16 rows times a few tokens, in registers.
// Every output goes through the same float steps whatever the tile's size, and packed or unpacked.
#pragma once

#include "activations.h"
#include "common.h"

namespace {

// A token's place in a product.
struct Slot {
    const float* input;
    float* output;
};

struct TileOutput {
    const Slot* slots;
    const float* bias;
    int rows;
};

// Sixteen rows of a matrix. Nothing is stored for rows past its last.
template <class Block>
struct Panel {
    const Block* blocks;
    int first_row;
    uintptr_t upcoming = 0;  // beside unpacked weights: the packed ones that come next, to be prefetched on the way
};

template <int Panels, int Tokens, class Block>
INLINE void add_group(Floats (*totals)[Tokens], const Panel<Block>* panels, size_t block, int group,
                      const Activations<typename Block::Coding>* x) {
    if constexpr (Block::kFloat) {
        UNROLL
        for (int column = 0; column < Block::kColumns; ++column) {
            Floats weights[Panels];
            UNROLL
            for (int p = 0; p < Panels; ++p) weights[p] = panels[p].blocks[block].column(column);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                UNROLL
                for (int p = 0; p < Panels; ++p) totals[p][t] = fma(weights[p], x[t].values[column], totals[p][t]);
            }
        }
    } else {
        Ints sums[Panels][Tokens];
        UNROLL
        for (int t = 0; t < Tokens; ++t) {
            UNROLL
            for (int p = 0; p < Panels; ++p) sums[p][t] = Block::kZero || Block::kSigned ? x[t].start : 0;
        }
        unroll<Block::kLines>([&]<int Line>() INLINE_LAMBDA {
            Ints codes[Panels];
            UNROLL
            for (int p = 0; p < Panels; ++p) codes[p] = panels[p].blocks[block].codes(group, Line);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                UNROLL
                for (int p = 0; p < Panels; ++p) {
                    sums[p][t] = add_products<Block::kSigned, Line>(sums[p][t], codes[p], x[t].codes);
                }
            }
        });
        UNROLL
        for (int p = 0; p < Panels; ++p) {
            const Floats scale = panels[p].blocks[block].scale(group);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                totals[p][t] = fma(finish_products<Block::kSigned>(sums[p][t]), scale * x[t].scale, totals[p][t]);
                if constexpr (Block::kMinimum)
                    totals[p][t] = fma(panels[p].blocks[block].minimum(group), x[t].sum, totals[p][t]);
            }
        }
    }
}

template <int Tokens, class Block>
INLINE void store_panel(const Floats (&totals)[Tokens], const Panel<Block>& panel, const TileOutput& out) {
    const int row = panel.first_row, available = out.rows - row;
    if (available <= 0) return;
    const Floats bias = out.bias ? load(out.bias + row, available) : 0.0f;
    UNROLL
    for (int t = 0; t < Tokens; ++t) store(out.slots[t].output + row, totals[t] + bias, available);
}

// Unrolled, a block's shifts are constants. That pays where unpacking is much of the work.
template <class Block, bool Unrolled, class Body>
INLINE void for_groups(Body body) {
    if constexpr (Unrolled && kSpeedBeforeSize) {
        UNROLL
        for (int group = 0; group < Block::kGroups; ++group) body(group);
    } else {
        ROLLED
        for (int group = 0; group < Block::kGroups; ++group) body(group);
    }
}

template <int Lines, CacheLevel Into = CacheLevel::kFirst>
INLINE void prefetch_lines(uintptr_t address) {
    UNROLL
    for (int line = 0; line < Lines; ++line)
        __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line), 0, int(Into));
}

// Each token's results lie in a different place, which the CPU would fetch only when they are stored.
template <int Tokens, class Block>
INLINE void prefetch_outputs(const Panel<Block>& panel, const TileOutput& out) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) prefetch(uintptr_t(out.slots[t].output) + panel.first_row * sizeof(float));
}

// All panels at once, over unpacked weights. `x` holds all the tokens for each group. With each group, `step`
// bytes of each panel's upcoming weights are prefetched.
template <int Tokens, class Coding>
OUTLINE void multiply_tile(const Panel<Unpacked<Coding>>* panels, int groups, const Activations<Coding>* x,
                           const TileOutput& out, size_t step) {
    constexpr int kPanels = Coding::kPanels;
    Floats totals[kPanels][Tokens];
    UNROLL
    for (int p = 0; p < kPanels; ++p) {
        prefetch_outputs<Tokens>(panels[p], out);
        UNROLL
        for (int t = 0; t < Tokens; ++t) totals[p][t] = 0.0f;
    }
    for (size_t group = 0; group < size_t(groups); ++group, x += Tokens) {
        UNROLL
        for (int p = 0; p < kPanels; ++p) prefetch_lines<Coding::kLinesAhead>(panels[p].upcoming + group * step);
        add_group<kPanels>(totals, panels, group, 0, x);
    }
    UNROLL
    for (int p = 0; p < kPanels; ++p) store_panel(totals[p], panels[p], out);
}

constexpr int kStreams = kStreaming.streams;

// Asks for one group's share of the weights ahead of `block`.
template <int Tokens, class Block>
INLINE void prefetch_ahead(const Block* block, int group) {
    constexpr int kGroupBytes = sizeof(Block) / Block::kGroups;
    constexpr int kAttempts = Tokens <= 2 ? 3 : 1;  // more tokens are too slow to fill the queue
    unroll<kAttempts>([&]<int Attempt>() INLINE_LAMBDA {
        if constexpr (constexpr int kAhead = kStreaming.bytes_ahead[Attempt]; kAhead > 0) {
            constexpr int kDistance = most(kAhead, sizeof(Block) + 256);  // a block's fields are not read in order
            prefetch_lines<divide_up(kGroupBytes, 64), kStreaming.into>(uintptr_t(block) + group * kGroupBytes +
                                                                        kDistance);
        }
    });
    // With no loop over streams to hold them apart, the compiler would gather a block's prefetches into one burst.
    if constexpr (kStreams == 1) asm volatile("" ::);
}

// The panels in turn, a group of each, straight from the packed weights.
template <int Tokens, class Block>
OUTLINE void multiply_streams(const Panel<Block>* panels, int blocks, const Activations<typename Block::Coding>* x,
                              const TileOutput& out) {
    constexpr bool kUnrolled = Tokens <= (Block::kRare ? 1 : kStreaming.unrolled_tokens);
    Floats totals[kStreams][Tokens];
    for (int p = 0; p < kStreams; ++p) {
        prefetch_outputs<Tokens>(panels[p], out);
        UNROLL
        for (int t = 0; t < Tokens; ++t) totals[p][t] = 0.0f;
    }
    for (size_t block = 0; block < size_t(blocks); ++block) {
        for_groups<Block, kUnrolled>([&](int group) INLINE_LAMBDA {
            ROLLED
            for (int p = 0; p < kStreams; ++p) {
                prefetch_ahead<Tokens>(panels[p].blocks + block, group);
                Floats held[Tokens];
                UNROLL
                for (int t = 0; t < Tokens; ++t) held[t] = totals[p][t];
                add_group<1>(&held, panels + p, block, group, x);
                UNROLL
                for (int t = 0; t < Tokens; ++t) totals[p][t] = held[t];
            }
            x += Tokens;
        });
    }
    ROLLED
    for (int p = 0; p < kStreams; ++p) store_panel(totals[p], panels[p], out);
}

}  // namespace

// The innermost loop of every matrix product: a few panels of 16 rows times a few tokens, in registers.
// Every output goes through the same float steps whatever the tile's size, and packed or unpacked.
#pragma once

#include "activations.h"
#include "common.h"
#include "tuning.h"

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

template <bool ShareLoads, int Panels, int Tokens, class Block>
INLINE void sum_products(Ints (&sums)[Panels][Tokens], const Panel<Block>* panels, size_t block, int group,
                         const Activations<typename Block::Coding>* x) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
        UNROLL
        for (int p = 0; p < Panels; ++p) sums[p][t] = x[t].first_sums();
    }
    unroll<Block::kLines>([&]<int Line>() INLINE_LAMBDA {
        Ints codes[Panels];
        UNROLL
        for (int p = 0; p < Panels; ++p) codes[p] = panels[p].blocks[block].codes(group, Line);
        UNROLL
        for (int t = 0; t < Tokens; ++t) {
            UNROLL
            for (int p = 0; p < Panels; ++p)
                sums[p][t] = x[t].template add_line<Line, ShareLoads>(sums[p][t], codes[p]);
        }
    });
}

#if defined(RELUME_OWN_INTEGER_TILE)
template <bool ShareLoads, int Tokens, class Coding>
INLINE void sum_products(Ints (&sums)[1][Tokens], const Panel<Unpacked<Coding>>* panel, size_t group, int,
                         const Activations<Coding>* x) {
    multiply_lines<Coding::kLines>(sums[0], &panel->blocks[group].lines[0][0], x);
}
#endif

template <int Panels, bool ShareLoads = false, int Tokens, class Block>
INLINE void add_group(Floats (*totals)[Tokens], const Panel<Block>* panels, size_t block, int group,
                      const Activations<typename Block::Coding>* x) {
    if constexpr (Block::kFloat) {
        UNROLL
        for (int step = 0; step < Block::kSteps; ++step) {
            decltype(panels->blocks->operand(0)) weights[Panels];
            UNROLL
            for (int p = 0; p < Panels; ++p) weights[p] = panels[p].blocks[block].operand(step);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                UNROLL
                for (int p = 0; p < Panels; ++p) totals[p][t] = x[t].add_product(totals[p][t], weights[p], step);
            }
        }
    } else {
        Ints sums[Panels][Tokens];
        sum_products<ShareLoads>(sums, panels, block, group, x);
        UNROLL
        for (int p = 0; p < Panels; ++p) {
            const Floats scale = panels[p].blocks[block].scale(group);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                totals[p][t] = x[t].add_sums(totals[p][t], sums[p][t], scale);
                if constexpr (Block::kMinimum)
                    totals[p][t] = fma(panels[p].blocks[block].minimum(group), x[t].sum, totals[p][t]);
            }
        }
    }
}

template <int Panels, int Tokens, class Block>
INLINE void add_minima(Floats (*totals)[Tokens], const Panel<Block>* panels, size_t block,
                       const Activations<MinimaApart>* x) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
        UNROLL
        for (int p = 0; p < Panels; ++p) {
            const Block& weights = panels[p].blocks[block];
            Ints sums = bits_of(x[t].scale);
            UNROLL
            for (int line = 0; line < Block::kMinimaLines; ++line)
                sums = add_pair_products(sums, weights.minima(line), read<int32_t>(x[t].codes + 4 * line));
            totals[p][t] = fma(from_bits(sums) - x[t].scale, weights.minima_scale(), totals[p][t]);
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

// The values are those of __builtin_prefetch.
enum class CacheLevel { kFirst = 3, kSecond = 2 };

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
template <int Tokens, bool ShareLoads, class Coding>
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
    for (size_t group = 0, ahead = 0; group < size_t(groups);) {
        size_t end = groups;
        if constexpr (Coding::kMinimaApart) end = group + Coding::kBlockGroups;
        ROLLED
        for (; group < end; ++group, x += Tokens, ahead += step) {
            UNROLL
            for (int p = 0; p < kPanels; ++p) prefetch_lines<Coding::kLinesAhead>(panels[p].upcoming + ahead);
            add_group<kPanels, ShareLoads>(totals, panels, group, 0, x);
        }
        if constexpr (Coding::kMinimaApart) {
            add_minima<kPanels>(totals, panels, group++, x);
            x += Tokens;
        }
    }
    UNROLL
    for (int p = 0; p < kPanels; ++p) store_panel(totals[p], panels[p], out);
}

// Asks for one group's share of the weights ahead of `block`.
template <int Tokens, class Block>
INLINE void prefetch_ahead(const Block* block, int group, const Tuning& tuning) {
    constexpr int kGroupBytes = sizeof(Block) / Block::kGroups, kLines = divide_up(kGroupBytes, 64);
    constexpr int kAgain = 2048;
    const uintptr_t here = uintptr_t(block) + group * kGroupBytes;
    // A block's fields are not read in order, so nothing nearer than the next block is of use.
    if (tuning.near_bytes) prefetch_lines<kLines>(here + most(int(tuning.near_bytes), sizeof(Block) + 256));
    if (!tuning.far_bytes) return;
    prefetch_lines<kLines, CacheLevel::kSecond>(here + tuning.far_bytes);
    if (Tokens > 2 || tuning.far_attempts < 2) return;  // more tokens are too slow to fill the queue
    prefetch_lines<kLines, CacheLevel::kSecond>(here + tuning.far_bytes + kAgain);
    if (tuning.far_attempts > 2) prefetch_lines<kLines, CacheLevel::kSecond>(here + tuning.far_bytes - kAgain);
}

// One panel, straight from the packed weights.
template <int Tokens, class Block>
OUTLINE void multiply_packed(const Panel<Block> panel, int blocks, const Activations<typename Block::Coding>* x,
                             const TileOutput& out, const Tuning tuning) {
    Floats totals[Tokens];
    prefetch_outputs<Tokens>(panel, out);
    UNROLL
    for (int t = 0; t < Tokens; ++t) totals[t] = 0.0f;
    for (size_t block = 0; block < size_t(blocks); ++block) {
        for_groups<Block, Tokens <= (Block::kRare ? 1 : kUnrolledTokens)>([&](int group) INLINE_LAMBDA {
            prefetch_ahead<Tokens>(panel.blocks + block, group, tuning);
            add_group<1>(&totals, &panel, block, group, x);
            x += Tokens;
            UNROLL
            for (int t = 0; t < Tokens; ++t) settle(totals[t]);
        });
        if constexpr (Block::kMinimaApart) {
            add_minima<1>(&totals, &panel, block, x);
            x += Tokens;
        }
    }
    store_panel(totals, panel, out);
}

// One token through several panels in turn, a group of each, which keeps more reads in flight on some CPUs.
template <class Block>
OUTLINE void multiply_streams(const Panel<Block>* panels, int blocks, const Activations<typename Block::Coding>* x,
                              const TileOutput& out, const Tuning tuning) {
    Floats totals[kMostStreams][1];
    for (int p = 0; p < tuning.streams; ++p) totals[p][0] = 0.0f;
    for (size_t block = 0; block < size_t(blocks); ++block) {
        for_groups<Block, true>([&](int group) INLINE_LAMBDA {
            ROLLED
            for (int p = 0; p < tuning.streams; ++p) {
                prefetch_ahead<1>(panels[p].blocks + block, group, tuning);
                Floats held[] = {totals[p][0]};
                add_group<1>(&held, panels + p, block, group, x);
                totals[p][0] = held[0];
            }
            ++x;
        });
        if constexpr (Block::kMinimaApart) {
            for (int p = 0; p < tuning.streams; ++p) add_minima<1>(totals + p, panels + p, block, x);
            ++x;
        }
    }
    for (int p = 0; p < tuning.streams; ++p) store_panel(totals[p], panels[p], out);
}

}  // namespace

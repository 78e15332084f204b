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
    int first_row, rows;
};

// Weights that will be needed soon: `step` bytes of them are requested with each group.
struct Lookahead {
    uintptr_t address;
    int step;
};

template <int Panels, int Tokens, class Block>
INLINE void add_group(Floats (&totals)[Panels][Tokens], const Block* block, int blocks, int group,
                      const Activations<typename Block::Coding>* x) {
    if constexpr (Block::kFloat) {
        UNROLL
        for (int column = 0; column < Block::kColumns; ++column) {
            Floats weights[Panels];
            UNROLL
            for (int p = 0; p < Panels; ++p) weights[p] = block[p * blocks].column(column);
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
            for (int p = 0; p < Panels; ++p) codes[p] = block[p * blocks].codes(group, Line);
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
            const Floats scale = block[p * blocks].scale(group);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                totals[p][t] = fma(finish_products<Block::kSigned>(sums[p][t]), scale * x[t].scale, totals[p][t]);
                if constexpr (Block::kMinimum)
                    totals[p][t] = fma(block[p * blocks].minimum(group), x[t].sum, totals[p][t]);
            }
        }
    }
}

// Each panel is `blocks` blocks long. `x` holds, for each group, `Block::kTokens` tokens.
template <int Panels, int Tokens, int LinesAhead, class Block>
OUTLINE void multiply_tile(const Block* weights, int blocks, const Activations<typename Block::Coding>* x,
                           const TileOutput& out, Lookahead ahead) {
    Floats totals[Panels][Tokens];
    UNROLL
    for (int p = 0; p < Panels; ++p) {
        UNROLL
        for (int t = 0; t < Tokens; ++t) totals[p][t] = 0.0f;
    }
    for (const Block* block = weights; block < weights + blocks; ++block) {
        ROLLED
        for (int group = 0; group < Block::kGroups; ++group) {
            UNROLL
            for (int line = 0; line < LinesAhead; ++line) prefetch(ahead.address + 64 * line);
            ahead.address += ahead.step;
            add_group(totals, block, blocks, group, x);
            x += Block::kTokens;
        }
    }
    UNROLL
    for (int p = 0; p < Panels; ++p) {
        const int row = out.first_row + p * kWidth, available = out.rows - row;
        if (available <= 0) break;
        const Floats bias = out.bias ? load(out.bias + row, available) : 0.0f;
        UNROLL
        for (int t = 0; t < Tokens; ++t) store(out.slots[t].output + row, totals[p][t] + bias, available);
    }
}

}  // namespace

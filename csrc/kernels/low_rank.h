// Adds LoRA adapters' updates to a product: each row goes down to a few ranks, and from there up to the outputs.
// backends/cpu/adapters.py lays the weights out.
#pragma once

#include "common.h"

namespace {

constexpr int kAdapterSlots = 16;
// The way down is summed in stretches of this many columns, left to right, so that threads can share one row.
constexpr int kStretch = 256;
constexpr int kLowRankTokens = least(kFloatTokens, 8);

// The way up to one range of outputs, which starts at a multiple of 16.
struct UpPart {
    const Half* weights;  // [panel of 16 outputs][rank][16]
    int64_t first_output, panels, first_rank, ranks;
};

// What one adapter adds to one matrix. The ranks of all its parts go down together.
struct LowRankUpdate {
    const Half* down;     // [stretch][panel of 16 ranks][column][16]
    const float* scales;  // for each rank
    int64_t rank_panels;
    const UpPart* parts;
    int64_t part_count;
};

// Panels that lie end to end, times a few tokens' `count` inputs. Every tile size takes the same float steps.
template <int Tokens, bool AddsToOutputs>
OUTLINE void multiply_halves(const Half* weights, size_t panels, size_t count, const float* const* inputs,
                             float* const* outputs) {
    constexpr int kAheadBytes = 2048, kOutputsAhead = 4 * sizeof(Floats);
    // A thread's share is short, so it cannot afford to wait for its first lines one after another.
    for (int ahead = 0; ahead < kAheadBytes; ahead += 64) prefetch(uintptr_t(weights) + ahead);
    const float* from[Tokens];
    UNROLL
    for (int t = 0; t < Tokens; ++t) from[t] = inputs[t];
    for (size_t at = 0; at < panels * kWidth; at += kWidth, weights += count * kWidth) {
        Floats sums[Tokens];
        const auto add_column = [&](size_t column) INLINE_LAMBDA {
            const Floats operand = load_f16(weights + column * kWidth);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                sums[t] = fma(operand, from[t][column], sums[t]);
                settle(sums[t]);
            }
        };
        UNROLL
        for (int t = 0; t < Tokens; ++t) {
            sums[t] = AddsToOutputs ? load(outputs[t] + at) : 0.0f;
            if constexpr (AddsToOutputs) prefetch(uintptr_t(outputs[t] + at) + kOutputsAhead);
        }
        size_t column = 0;
        ROLLED
        for (; column + 2 <= count; column += 2) {  // a cache line
            prefetch(uintptr_t(weights + column * kWidth) + kAheadBytes);
            add_column(column);
            add_column(column + 1);
        }
        if (column < count) add_column(column);
        UNROLL
        for (int t = 0; t < Tokens; ++t) store(outputs[t] + at, sums[t]);
    }
}

template <bool AddsToOutputs>
void multiply_halves(int tokens, const Half* weights, int panels, int count, const float* const* inputs,
                     float* const* outputs) {
    with_constant<kLowRankTokens>(
        tokens, [&]<int Tokens>() { multiply_halves<Tokens, AddsToOutputs>(weights, panels, count, inputs, outputs); });
}

struct AddLowRank {
    Rows out, x;                          // the rows of `out` have room for whole panels
    Rows strengths;                       // a column for each slot; 0 where a row does not use its adapter
    const LowRankUpdate* const* updates;  // by slot, and read at each replay; null where there is none

    // Rows that use the same slots.
    struct Tile {
        int rows[kLowRankTokens], tokens;
        uint32_t slots;
        size_t first_sum;  // of its [slot][stretch][token][rank] in the scratch memory
    };

    void run(Pool& pool) const {
        const int rows = x.count();
        uint32_t filled = 0;
        int most_ranks = 0;
        for (int slot = 0; slot < kAdapterSlots; ++slot) {
            if (!updates[slot]) continue;
            filled |= 1u << slot;
            most_ranks = most(most_ranks, ranks(slot));
        }
        if (!filled || !rows) return;

        size_t sum_count = 0;
        for (int row = 0; row < rows; ++row)
            for_slots(slots_of(row, filled), [&](int slot) { sum_count += size_t(stretches()) * ranks(slot); });
        Carver carver;
        const size_t tiles_at = carver.add<Tile>(rows), sums_at = carver.add<float>(sum_count);
        char* const scratch = relume::shared_scratch(pool, carver.bytes);
        Tile* const tiles = reinterpret_cast<Tile*>(scratch + tiles_at);
        float* const sums = reinterpret_cast<float*>(scratch + sums_at);
        const int count = gather(tiles, filled);
        if (!count) return;

        parallel(pool, count * stretches(),
                 [&](int task, int) { go_down(tiles[task / stretches()], task % stretches(), sums); });
        char* const* totals = relume::thread_scratch(pool, sizeof(float) * kLowRankTokens * most_ranks);
        const int panels = divide_up(int(out.width), kWidth);
        const int share = most(8, divide_up(panels, divide_up(2 * relume::thread_count(pool), count)));
        const int shares = divide_up(panels, share);
        parallel(pool, count * shares, [&](int task, int thread) {
            const Range own{task % shares * share, (task % shares + 1) * share};
            go_up(tiles[task / shares], own, sums, reinterpret_cast<float*>(totals[thread]));
        });
    }

    int stretches() const { return divide_up(int(x.width), kStretch); }
    int ranks(int slot) const { return int(updates[slot]->rank_panels) * kWidth; }

    template <class Body>
    static INLINE void for_slots(uint32_t slots, Body body) {
        for (; slots; slots &= slots - 1) body(__builtin_ctz(slots));
    }

    uint32_t slots_of(int row, uint32_t filled) const {
        uint32_t used = 0;
        for_slots(filled, [&](int slot) { used |= uint32_t(strengths[row][slot] != 0) << slot; });
        return used;
    }

    // Returns the number of tiles. A row without adapters is in none, and so keeps its bits.
    int gather(Tile* tiles, uint32_t filled) const {
        int count = 0;
        for (int row = 0; row < x.count(); ++row) {
            const uint32_t slots = slots_of(row, filled);
            if (!slots) continue;
            int index = count - 1;
            while (index >= 0 && tiles[index].slots != slots) --index;
            if (index < 0 || tiles[index].tokens == kLowRankTokens) tiles[index = count++] = {{}, 0, slots, 0};
            tiles[index].rows[tiles[index].tokens++] = row;
        }
        size_t next = 0;
        for (Tile* tile = tiles; tile < tiles + count; ++tile) {
            tile->first_sum = next;
            for_slots(tile->slots, [&](int slot) { next += size_t(stretches()) * tile->tokens * ranks(slot); });
        }
        return count;
    }

    void go_down(const Tile& tile, int stretch, float* sums) const {
        const int first = stretch * kStretch, columns = least(kStretch, int(x.width) - first);
        sums += tile.first_sum;
        for_slots(tile.slots, [&](int slot) {
            const size_t width = ranks(slot);
            const float* inputs[kLowRankTokens];
            float* outputs[kLowRankTokens];
            for (int t = 0; t < tile.tokens; ++t) {
                inputs[t] = x[tile.rows[t]] + first;
                outputs[t] = sums + (stretch * tile.tokens + t) * width;
            }
            const Half* const weights = updates[slot]->down + first * width;
            multiply_halves<false>(tile.tokens, weights, int(width) / kWidth, columns, inputs, outputs);
            sums += stretches() * tile.tokens * width;
        });
    }

    // Slots are added in their order, which the engine makes that of their adapters' digests.
    void go_up(const Tile& tile, Range own, const float* sums, float* totals) const {
        sums += tile.first_sum;
        for_slots(tile.slots, [&](int slot) {
            const LowRankUpdate& update = *updates[slot];
            sums = join_stretches(tile, slot, sums, totals);
            for (const UpPart* part = update.parts; part < update.parts + update.part_count; ++part) {
                const int first = int(part->first_output) / kWidth, count = int(part->ranks);
                const Range panels = own.within({first, first + int(part->panels)});
                if (panels.empty()) continue;
                const float* inputs[kLowRankTokens];
                float* outputs[kLowRankTokens];
                for (int t = 0; t < tile.tokens; ++t) {
                    inputs[t] = totals + t * ranks(slot) + part->first_rank;
                    outputs[t] = out[tile.rows[t]] + panels.begin * kWidth;
                }
                const Half* const weights = part->weights + size_t(panels.begin - first) * count * kWidth;
                multiply_halves<true>(tile.tokens, weights, panels.end - panels.begin, count, inputs, outputs);
            }
        });
    }

    // Gives each token's ranks, times their scales and its strength. Returns where the next slot's sums start.
    const float* join_stretches(const Tile& tile, int slot, const float* sums, float* totals) const {
        const int width = ranks(slot);
        const size_t stride = size_t(tile.tokens) * width;
        for (int t = 0; t < tile.tokens; ++t) {
            for (int at = t * width; at < (t + 1) * width; at += kWidth) {
                Floats total = 0.0f;
                for (int stretch = 0; stretch < stretches(); ++stretch)
                    total = total + load(sums + stretch * stride + at);
                store(totals + at,
                      total * load(updates[slot]->scales + at - t * width) * strengths[tile.rows[t]][slot]);
            }
        }
        return sums + stretches() * stride;
    }
};

}  // namespace

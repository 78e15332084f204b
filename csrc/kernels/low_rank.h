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
    double scale;
};

// What one adapter adds to one matrix. The ranks of all its parts go down together.
struct LowRankUpdate {
    const Half* down;  // [stretch][panel of 16 ranks][column][16]
    int64_t rank_panels;
    const UpPart* parts;
    int64_t part_count;
};

// One panel times a few tokens' `count` inputs. Every tile size takes the same float steps.
template <int Tokens>
INLINE void multiply_halves(Floats (&sums)[Tokens], const Half* weights, int count, const float* const* inputs) {
    constexpr int kAheadBytes = 2048;
    const auto add_column = [&](int column) INLINE_LAMBDA {
        const Floats operand = load_f16(weights + column * kWidth);
        UNROLL
        for (int t = 0; t < Tokens; ++t) sums[t] = fma(operand, inputs[t][column], sums[t]);
    };
    UNROLL
    for (int t = 0; t < Tokens; ++t) sums[t] = 0.0f;
    int column = 0;
    ROLLED
    for (; column + 2 <= count; column += 2) {  // a cache line
        prefetch(uintptr_t(weights + column * kWidth) + kAheadBytes);
        add_column(column);
        add_column(column + 1);
    }
    if (column < count) add_column(column);
}

struct AddLowRank {
    Rows out, x;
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

        parallel(pool, count * stretches(), [&](int task, int) {
            const Tile& tile = tiles[task / stretches()];
            with_constant<kLowRankTokens>(tile.tokens,
                                          [&]<int Tokens>() { go_down<Tokens>(tile, task % stretches(), sums); });
        });
        char* const* totals = relume::thread_scratch(pool, sizeof(float) * kLowRankTokens * most_ranks);
        const int panels = divide_up(int(out.width), kWidth);
        const int share = most(8, divide_up(panels, divide_up(2 * relume::thread_count(pool), count)));
        const int shares = divide_up(panels, share);
        parallel(pool, count * shares, [&](int task, int thread) {
            const Tile& tile = tiles[task / shares];
            const Range own{task % shares * share, (task % shares + 1) * share};
            with_constant<kLowRankTokens>(tile.tokens, [&]<int Tokens>() {
                go_up<Tokens>(tile, own, sums, reinterpret_cast<float*>(totals[thread]));
            });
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

    template <int Tokens>
    OUTLINE void go_down(const Tile& tile, int stretch, float* sums) const {
        const int first = stretch * kStretch, columns = least(kStretch, int(x.width) - first);
        const float* inputs[Tokens];
        for (int t = 0; t < Tokens; ++t) inputs[t] = x[tile.rows[t]] + first;
        sums += tile.first_sum;
        for_slots(tile.slots, [&](int slot) INLINE_LAMBDA {
            const int width = ranks(slot);
            const Half* const weights = updates[slot]->down + size_t(first) * width;
            for (int rank = 0; rank < width; rank += kWidth) {
                Floats panel[Tokens];
                multiply_halves(panel, weights + size_t(rank) * columns, columns, inputs);
                UNROLL
                for (int t = 0; t < Tokens; ++t) store(sums + size_t(stretch * Tokens + t) * width + rank, panel[t]);
            }
            sums += size_t(stretches()) * Tokens * width;
        });
    }

    // Slots are added in their order, which the engine makes that of their adapters' digests.
    template <int Tokens>
    OUTLINE void go_up(const Tile& tile, Range own, const float* sums, float* totals) const {
        float* outputs[Tokens];
        for (int t = 0; t < Tokens; ++t) outputs[t] = out[tile.rows[t]];
        sums += tile.first_sum;
        for_slots(tile.slots, [&](int slot) INLINE_LAMBDA {
            const LowRankUpdate& update = *updates[slot];
            sums = join_stretches(tile, slot, sums, totals);
            for (const UpPart* part = update.parts; part < update.parts + update.part_count; ++part) {
                const int first = int(part->first_output) / kWidth, count = int(part->ranks);
                const Range panels = own.within({first, first + int(part->panels)});
                const Floats scale = float(part->scale);
                const float* inputs[Tokens];
                for (int t = 0; t < Tokens; ++t) inputs[t] = totals + t * ranks(slot) + part->first_rank;
                for (int index = panels.begin; index < panels.end; ++index) {
                    const int available = int(out.width) - index * kWidth;
                    Floats panel[Tokens];
                    multiply_halves(panel, part->weights + size_t(index - first) * count * kWidth, count, inputs);
                    UNROLL
                    for (int t = 0; t < Tokens; ++t) {
                        float* const place = outputs[t] + index * kWidth;
                        prefetch(uintptr_t(place) + 4 * sizeof(Floats));
                        store(place, fma(panel[t], scale, load(place, available)), available);
                    }
                }
            }
        });
    }

    // Gives each token's ranks, times its strength. Returns where the next slot's sums start.
    const float* join_stretches(const Tile& tile, int slot, const float* sums, float* totals) const {
        const int width = ranks(slot);
        const size_t stride = size_t(tile.tokens) * width;
        for (int t = 0; t < tile.tokens; ++t) {
            for (int at = t * width; at < (t + 1) * width; at += kWidth) {
                Floats total = 0.0f;
                for (int stretch = 0; stretch < stretches(); ++stretch)
                    total = total + load(sums + stretch * stride + at);
                store(totals + at, total * strengths[tile.rows[t]][slot]);
            }
        }
        return sums + stretches() * stride;
    }
};

}  // namespace

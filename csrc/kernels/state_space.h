// Mamba-2's recurrence, token by token.
//
// A head's state is a matrix with a column for each of its values. Columns are independent, so a task takes a strip of
// them through all of a sequence's tokens. A strip lies in one piece, row after row.
#pragma once

#include "math.h"
#include "states.h"

namespace {

struct StateSpace {
    States states;
    Rows out, x, b, c, dt;
    const float *rates, *dt_bias, *skip;
    int64_t state_size;
    double least_step;

    // A sweep over a strip serves several tokens if no state between them is kept. Each takes the same float steps as
    // it would alone, and holds its inputs and its sums in registers.
    static constexpr int kStripVectors = kFloatAccumulators >= 16 ? 2 : 1, kStrip = kStripVectors * kWidth;
    static constexpr int kSweepTokens = least(4, kFloatAccumulators / (2 * kStripVectors));

    // `count` columns from `done` on, of the strip of `width` that starts at column `first` of a head.
    struct Columns {
        int head, first, width, done, count;
    };

    int head_size() const { return int(x.width / dt.width); }

    void run(Pool& pool) const {
        const int heads = int(dt.width), strips = divide_up(head_size(), kStrip);
        Range* const chains = reinterpret_cast<Range*>(relume::shared_scratch(pool, x.count() * sizeof(Range)));
        parallel(pool, states.find_chains(chains) * heads * strips, [&](int task, int) {
            const Range chain = chains[task / (heads * strips)];
            const int head = task / strips % heads, first = task % strips * kStrip;
            const int width = least(kStrip, head_size() - first);
            if (width == kStrip) return through<kStripVectors>(chain, {head, first, kStrip, 0, kStrip});
            for (int done = 0; done < width; done += kWidth)
                through<1>(chain, {head, first, width, done, least(kWidth, width - done)});
        });
    }

    template <int Vectors>
    INLINE void through(Range chain, Columns columns) const {
        for (int row = chain.begin; row < chain.end;) {
            if (row + kSweepTokens <= chain.end && write_one_slot(row, kSweepTokens)) {
                sweep<Vectors, kSweepTokens>(row, columns);
                row += kSweepTokens;
            } else {
                sweep<Vectors, 1>(row++, columns);
            }
        }
    }

    bool write_one_slot(int row, int rows) const {
        for (int later = row + 1; later < row + rows; ++later)
            if (states.target(later) != states.target(row)) return false;
        return true;
    }

    // Rows lie too far apart for the processor to foresee the next. This one may be past the last.
    static INLINE void prefetch_row(const Rows& rows, int row, int64_t column) {
        prefetch(uintptr_t(rows.data + column) + row * rows.stride * sizeof(float));
    }

    template <int Vectors, int Tokens>
    INLINE void sweep(int row, Columns columns) const {
        const int head = columns.head, count = columns.count;
        float steps[kWidth] = {}, decays[kWidth];  // a lane for each token
        for (int t = 0; t < Tokens; ++t) steps[t] = dt[row + t][head] + dt_bias[head];
        store(steps, max(float(least_step), softplus(load(steps))));
        store(decays, exp(load(steps) * rates[head]));

        const int64_t size = state_size, strip = int64_t(head) * head_size() + columns.first;
        const int64_t column = strip + columns.done, offset = strip * size + columns.done;
        const int64_t group = head / (dt.width * size / b.width) * size;
        const float *writes[Tokens], *reads[Tokens];
        Floats inputs[Tokens][Vectors], sums[Tokens][Vectors];
        UNROLL
        for (int t = 0; t < Tokens; ++t) {
            writes[t] = b[row + t] + group;
            reads[t] = c[row + t] + group;
            UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const Floats values = load(x[row + t] + column + v * kWidth, count - v * kWidth);
                inputs[t][v] = values * steps[t];
                sums[t][v] = values * skip[head];
                prefetch_row(x, row + t + Tokens, column + v * kWidth);
                prefetch_row(out, row + t + Tokens, column + v * kWidth);
            }
        }

        const float* const source = states.source(row);
        float* const target = states.target(row);
        for (int64_t index = 0, at = offset; index < size; ++index, at += columns.width) {
            Floats state[Vectors];
            UNROLL
            for (int v = 0; v < Vectors; ++v)
                state[v] = source ? load(source + at + v * kWidth, count - v * kWidth) : Floats(0.0f);
            UNROLL
            for (int t = 0; t < Tokens; ++t) {
                UNROLL
                for (int v = 0; v < Vectors; ++v) {
                    state[v] = fma(inputs[t][v], writes[t][index], state[v] * decays[t]);
                    sums[t][v] = fma(state[v], reads[t][index], sums[t][v]);
                }
            }
            UNROLL
            for (int v = 0; v < Vectors; ++v) store(target + at + v * kWidth, state[v], count - v * kWidth);
        }

        UNROLL
        for (int t = 0; t < Tokens; ++t) {
            UNROLL
            for (int v = 0; v < Vectors; ++v) store(out[row + t] + column + v * kWidth, sums[t][v], count - v * kWidth);
        }
    }
};

}  // namespace

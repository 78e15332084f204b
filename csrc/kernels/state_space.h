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

    static constexpr int kStripVectors = least(4, kFloatAccumulators / 2), kStrip = kStripVectors * kWidth;

    int head_size() const { return int(x.width / dt.width); }

    void run(Pool& pool) const {
        const int heads = int(dt.width), strips = divide_up(head_size(), kStrip);
        Range* const chains = reinterpret_cast<Range*>(relume::shared_scratch(pool, x.count() * sizeof(Range)));
        parallel(pool, states.find_chains(chains) * heads * strips, [&](int task, int) {
            const Range chain = chains[task / (heads * strips)];
            const int head = task / strips % heads, first = task % strips * kStrip;
            const int columns = least(kStrip, head_size() - first);
            for (int row = chain.begin; row < chain.end; ++row) {
                if (columns == kStrip)
                    step<kStripVectors>(row, head, first, kStrip, kStrip);
                else
                    for (int done = 0; done < columns; done += kWidth)
                        step<1>(row, head, first, columns, least(kWidth, columns - done), done);
            }
        });
    }

    // One token, for `count` columns from `done` on, of the strip of `columns` that starts at column `first`.
    template <int Vectors>
    INLINE void step(int row, int head, int first, int columns, int count, int done = 0) const {
        const float size = max(float(least_step), softplus(Floats(dt[row][head] + dt_bias[head]))).part[0][0];
        const Floats decay = exp(Floats(size * rates[head]));
        const int64_t column = int64_t(head) * head_size() + first, offset = column * state_size + done;
        const int64_t group = head / (dt.width * state_size / b.width) * state_size;
        const float *const writes = b[row] + group, *const reads = c[row] + group;
        const float* const source = states.source(row);
        float* const target = states.target(row) + offset;

        Floats inputs[Vectors], sums[Vectors];
        UNROLL
        for (int v = 0; v < Vectors; ++v) {
            const Floats values = load(x[row] + column + done + v * kWidth, count - v * kWidth);
            inputs[v] = values * size;
            sums[v] = values * skip[head];
        }
        for (int64_t index = 0; index < state_size; ++index) {
            UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const int64_t at = index * columns + v * kWidth;
                const Floats before = source ? load(source + offset + at, count - v * kWidth) : Floats(0.0f);
                const Floats after = fma(inputs[v], writes[index], before * decay);
                store(target + at, after, count - v * kWidth);
                sums[v] = fma(after, reads[index], sums[v]);
            }
        }
        UNROLL
        for (int v = 0; v < Vectors; ++v) store(out[row] + column + done + v * kWidth, sums[v], count - v * kWidth);
    }
};

}  // namespace

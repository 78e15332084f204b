// A depthwise convolution over a sequence's latest tokens. The state is the inputs before these, oldest first.
#pragma once

#include "rowwise.h"
#include "states.h"

namespace {

constexpr int kMostTaps = 16;

template <Floats (*Function)(Floats)>
struct CausalConv {
    States states;
    Rows out, x;
    const float* taps;  // a row for each, the oldest token's first
    int64_t tap_count;

    // All outputs come first, because they read states that may then be updated in place.
    void run(Pool& pool) const {
        constexpr int kSlice = 2048;
        const int width = int(x.width), slices = divide_up(width, kSlice);
        const auto columns = [&](int task) {
            return Range{0, width}.within({task % slices * kSlice, (task % slices + 1) * kSlice});
        };
        for_each_row(pool, x.count() * slices, least(width, kSlice),
                     [&](int task) { convolve(task / slices, columns(task)); });

        Range* const chains = reinterpret_cast<Range*>(relume::shared_scratch(pool, x.count() * sizeof(Range)));
        parallel(pool, states.find_chains(chains) * slices, [&](int task, int) {
            const Range chain = chains[task / slices];
            // Of consecutive rows that write one slot, only the last needs to.
            for (int begin = chain.begin, end = begin + 1; begin < chain.end; ++end) {
                if (end < chain.end && states.target(end) == states.target(begin)) continue;
                remember({begin, end}, columns(task));
                begin = end;
            }
        });
    }

    // The input of `row`, which may lie before `rows`, in their state. Null stands for zeros.
    const float* input(Range rows, int row) const {
        if (row >= rows.begin) return x[row];
        const float* const state = states.source(rows.begin);
        return state ? state + (tap_count - 1 + row - rows.begin) * x.width : nullptr;
    }

    void convolve(int row, Range columns) const {
        const int count = int(tap_count), oldest = row - (count - 1);
        Range rows = {row, row + 1};
        while (rows.begin > oldest && states.continues(rows.begin)) --rows.begin;
        const float *inputs[kMostTaps], *weights[kMostTaps];
        int terms = 0;
        for (int tap = 0; tap < count; ++tap) {
            if (const float* from = input(rows, oldest + tap)) {
                inputs[terms] = from + columns.begin;
                weights[terms++] = taps + tap * x.width + columns.begin;
            }
        }
        map_row(out[row] + columns.begin, columns.end - columns.begin, [&](auto at) INLINE_LAMBDA {
            Floats sum = 0.0f;
            for (int term = 0; term < terms; ++term) sum = fma(at(inputs[term]), at(weights[term]), sum);
            return Function(sum);
        });
    }

    // Oldest first, so that a state that is updated in place is read before it is written.
    void remember(Range rows, Range columns) const {
        const size_t bytes = (columns.end - columns.begin) * sizeof(float);
        for (int kept = 0; kept < tap_count - 1; ++kept) {
            float* const to = states.target(rows.begin) + kept * x.width + columns.begin;
            if (const float* from = input(rows, rows.end + kept - int(tap_count - 1)))
                __builtin_memcpy(to, from + columns.begin, bytes);
            else
                __builtin_memset(to, 0, bytes);
        }
    }
};

}  // namespace

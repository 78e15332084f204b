// A depthwise convolution over a sequence's latest tokens. The state is the inputs before these, oldest first.
#pragma once

#include "rowwise.h"
#include "states.h"

namespace {

INLINE Floats identity(Floats x) { return x; }

template <Floats (*Function)(Floats)>
struct CausalConv {
    States states;
    Rows out, x;
    const float* taps;  // a row for each, the oldest token's first
    int64_t tap_count;

    void run(Pool& pool) const {
        Range* const chains = reinterpret_cast<Range*>(relume::shared_scratch(pool, x.count() * sizeof(Range)));
        const int chain_count = states.find_chains(chains), width = int(x.width);
        // Wide slices read memory best; long chains take narrow ones, so that all threads have work.
        const int slice = x.count() > 8 * chain_count ? 192 : 1024, slices = divide_up(width, slice);
        parallel(pool, chain_count * slices, [&](int task, int) {
            const Range chain = chains[task / slices];
            const int first = task % slices * slice;
            const Range columns = {first, least(first + slice, width)};
            // Of the rows that write one slot, only the last needs to.
            for (int begin = chain.begin, end = begin + 1; begin < chain.end; ++end) {
                if (end < chain.end && states.target(end) == states.target(begin)) continue;
                convolve({begin, end}, columns);
                remember({begin, end}, columns);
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

    void convolve(Range rows, Range columns) const {
        const int width = columns.end - columns.begin;
        for (int row = rows.begin; row < rows.end; ++row) {
            float* const sums = out[row] + columns.begin;
            __builtin_memset(sums, 0, width * sizeof(float));
            for (int tap = 0; tap < tap_count; ++tap) {
                const float* const from = input(rows, row + tap - int(tap_count - 1));
                const float* const weights = taps + tap * x.width + columns.begin;
                map_row(sums, width, [&](auto at) INLINE_LAMBDA {
                    return fma(from ? at(from + columns.begin) : 0.0f, at(weights), at(sums));
                });
            }
            map_row(sums, width, [&](auto at) INLINE_LAMBDA { return Function(at(sums)); });
        }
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

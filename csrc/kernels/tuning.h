// The settings of a matrix product that change its speed and none of its bits. backends/cpu/tuner.py chooses them.
#pragma once

#include <stdint.h>

namespace {

constexpr int kMostStreams = 4;

struct Tuning {
    int64_t streams;         // the places that a thread reads at once for one token
    int64_t near_bytes;      // how far ahead weights are asked into the first cache, or 0
    int64_t far_bytes;       // the same for the second cache
    int64_t far_attempts;    // a CPU drops prefetches while its queue is full, so it may be asked again
    int64_t streamed_tiles;  // more tiles than this repay unpacking a panel first
    int64_t tile_tokens;     // the most tokens in a tile over unpacked weights, if the registers hold as many
    int64_t span_tokens;     // the tokens that run over a panel once it is unpacked
    int64_t share_loads;     // with AVX-512 VNNI: 1 loads an activation once for a tile's panels, 0 in each product
};

}  // namespace

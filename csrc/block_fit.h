// Searches for the scales, minima and codes that come closest to blocks of weights. loading/k_quants.py packs them.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace relume::block_fit {

constexpr int kMostGroups = 16, kLargestGroup = 32;

// A weight is `unit * scale * code - minimum_unit * minimum`. A block has the units, and each of its groups the rest.
struct Format {
    int groups, group_size;
    int lowest_code, highest_code;  // codes that start at 0 come with minima
    int highest_scale;              // and minimum. Without minima, scales are signed

    bool has_minima() const { return lowest_code == 0; }
    int block_size() const { return groups * group_size; }
};

struct Blocks {
    float* units;    // two a block, which F16 holds exactly
    int8_t* scales;  // for each block, its groups' scales and then their minima
    uint8_t* codes;  // counted from the lowest
};

// Fills `count` blocks, with as little squared error as it can find. The values must be finite.
void fit(const Format& format, const float* values, size_t count, Blocks out);

}  // namespace relume::block_fit

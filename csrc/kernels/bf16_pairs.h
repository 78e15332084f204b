// BF16 weights times activations that are rounded to BF16, two columns in one instruction.
#pragma once

#include "activations.h"

namespace {

static_assert(kParts == 1);

struct Paired : Unquantised {
    using Coding = Paired;
    static constexpr int kSteps = kColumns / 2;
};

// The same bytes as `BF16`.
struct BF16Pairs : Paired {
    Words pairs[kSteps];
    INLINE Ints operand(int step) const { return load(pairs[step]); }
};

template <>
struct Unpacked<Paired> : BF16Pairs {
    INLINE void fill(const BF16Pairs& block, int) {
        UNROLL
        for (int step = 0; step < kSteps; ++step) store(pairs[step], block.operand(step));
    }
};

template <>
struct Activations<Paired> {
    uint16_t values[Paired::kColumns];

    INLINE void fill(const float* from, int available) { store_bf16(values, load(from, available).part[0]); }

    INLINE Floats add_product(Floats total, Ints weights, int step) const {
        total.part[0] = dot_bf16(total.part[0], weights.part[0], read<int32_t>(values + 2 * step));
        return total;
    }
};

}  // namespace

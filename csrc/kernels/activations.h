// Activations in the form that a weight type's groups are multiplied with.
#pragma once

#include "blocks.h"
#include "math.h"

namespace {

// One token's share of a group: int8 codes and their scale.
template <class Coding>
struct Activations {
    int8_t codes[Coding::kColumns];
    float scale;
    float sum;      // of the values that the codes stand for: it multiplies the weights' minimum
    int32_t start;  // takes the weights' zero out of the sum of products

    INLINE void fill(const float* from, int) {
        constexpr int kVectors = Coding::kColumns / kWidth;
        // As integers, sizes keep their order, and infinity and NaN are the largest.
        Ints sizes = bits_of(abs(load(from)));
        if constexpr (kVectors == 2) sizes = max(sizes, bits_of(abs(load(from + kWidth))));
        const float largest = __builtin_bit_cast(float, reduce(sizes, kLarger));
        const float factor = largest > 1e-30f ? 127 / largest : 0;
        Ints sums = 0;
        UNROLL
        for (int index = 0; index < kVectors; ++index) {
            const Floats values = load(from + index * kWidth);
            const Ints rounded = bits_of(fma(values, factor, kRounder)) << 24 >> 24;
            narrow(codes + index * kWidth, rounded);
            sums = sums + rounded;
        }
        const auto four = fold(sums, kAdd);
        const int low = four[0] + four[1], high = four[2] + four[3];
        scale = largest * (1.0f / 127) + (largest - largest);  // a NaN must reach the logits, not hide in a code
        sum = scale * float(low + high);
        start = dot_start<Coding::kSigned>(low, high, Coding::kZero);
    }
};

template <>
struct Activations<Unquantised> {
    float values[Unquantised::kColumns];

    INLINE void fill(const float* from, int available) { store(values, load(from, available)); }
};

}  // namespace

// Activations in the form that a weight type's groups are multiplied with.
#pragma once

#include "blocks.h"
#include "math.h"

namespace {

// One token's share of a group: int8 codes and their scale.
//
// With `kScaledSums` the scale is a power of two, and a sum of products starts from the bits of the float
// kRounder * scale, whose last bit is worth just that scale. Integer additions to those bits then give a float, and
// taking the first away leaves the scaled sum, exactly and with no conversion or product.
template <class Coding>
struct Activations {
    int8_t codes[Coding::kColumns];
    float scale;    // times kRounder, with kScaledSums
    float sum;      // of the values that the codes stand for: it multiplies the weights' minimum
    int32_t start;  // takes the weights' zero out of the sum of products

    INLINE void fill(const float* from, int) {
        constexpr int kVectors = Coding::kColumns / kWidth;
        const float largest = largest_size(from, kVectors);
        const auto [step, factor] = Coding::kScaledSums ? ByteScale::binary(largest) : ByteScale(largest);
        Ints sums = 0;
        UNROLL
        for (int index = 0; index < kVectors; ++index) {
            const Ints rounded = nearest_byte(load(from + index * kWidth), factor);
            narrow(codes + index * kWidth, rounded);
            sums = sums + rounded;
        }
        const auto four = fold(sums, kAdd);
        const int low = four[0] + four[1], high = four[2] + four[3];
        sum = step * float(low + high);
        scale = Coding::kScaledSums ? step * kRounder : step;
        const uint32_t bits = Coding::kScaledSums ? __builtin_bit_cast(uint32_t, scale) : 0;
        start = Coding::kWidenLines ? -Coding::kZero * (low + high)
                                    : int32_t(bits + dot_start<Coding::kSigned>(low, high, Coding::kZero));
    }

    // Takes the sums of a block's groups, which lie `stride` apart, as int16 in the order of `Q4_K::minima`.
    INLINE void fill_sums(const Activations* groups, int stride) {
        float largest = 0;
        UNROLL
        for (int group = 0; group < Coding::kBlockGroups; ++group)
            largest = kLarger(largest, __builtin_fabsf(groups[group * stride].sum));
        // Eight products with six-bit minima must stay below 2^22, to fit in kRounder's low bits.
        const float step = power_of_two_above(largest * (1.0f / 8000));
        UNROLL
        for (int group = 0; group < Coding::kBlockGroups; ++group) {
            const float rounded = groups[group * stride].sum * inverse_power(step) + kRounder;
            const int place = group / 4 * 4 + group % 2 * 2 + group / 2 % 2;
            write(codes + place * sizeof(int16_t), int16_t(__builtin_bit_cast(int32_t, rounded)));
        }
        scale = step * kRounder;
    }

    INLINE Ints first_sums() const { return Coding::kScaledSums || Coding::kZero || Coding::kSigned ? start : 0; }

    template <int Line, bool ShareLoads>
    INLINE Ints add_line(Ints sums, Ints weights) const {
        if constexpr (Coding::kWidenLines) return add_widened_products<Line>(sums, weights, codes);
        return add_products<Coding::kSigned, Line, ShareLoads>(sums, weights, codes);
    }

    INLINE Floats add_sums(Floats total, Ints sums, Floats weight_scale) const {
        if constexpr (Coding::kScaledSums) return fma(from_bits(sums) - scale, weight_scale, total);
        return fma(finish_products < Coding::kSigned || Coding::kWidenLines > (sums), weight_scale * scale, total);
    }
};

template <>
struct Activations<Unquantised> {
    float values[Unquantised::kColumns];

    INLINE void fill(const float* from, int available) { store(values, load(from, available)); }
    INLINE Floats add_product(Floats total, Floats weights, int step) const {
        return fma(weights, values[step], total);
    }
};

}  // namespace

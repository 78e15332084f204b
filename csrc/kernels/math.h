// Elementary functions. libm's differ between machines and between their scalar and vector forms.
#pragma once

#include "../simd/vectors.h"

namespace {

constexpr float kInfinity = __builtin_inff();

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

constexpr float kLog2E = 1.44269504f;

// The least power of two that is not below `size`, nor tiny. Infinity and NaN give NaN.
INLINE float power_of_two_above(float size) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, size > 0x1p-100f ? size : 0x1p-100f);
    return __builtin_bit_cast(float, (bits + 0x7FFFFF) & 0x7F800000) + (size - size);
}

// One over a power of two.
INLINE float inverse_power(float power) {
    return __builtin_bit_cast(float, 0x7F000000 - __builtin_bit_cast(uint32_t, power));
}

// The largest size among `count` vectors. As integers, sizes keep their order, and NaN is the largest.
INLINE float largest_size(const float* values, int count) {
    Ints sizes = bits_of(abs(load(values)));
    for (int index = 1; index < count; ++index) sizes = max(sizes, bits_of(abs(load(values + index * kWidth))));
    return __builtin_bit_cast(float, reduce(sizes, kLarger));
}

// Takes sizes up to `largest` to 127. A NaN must reach the logits, so it goes into `step` and cannot hide in a code.
struct ByteScale {
    float step, factor;

    INLINE explicit ByteScale(float largest)
        : step(largest * (1.0f / 127) + (largest - largest)), factor(largest > 1e-30f ? 127 / largest : 0) {}

    // The next coarser scale that is a power of two.
    static INLINE ByteScale binary(float largest) {
        const float step = power_of_two_above(largest * (1 / 127.4f));
        return {step, inverse_power(step)};
    }

  private:
    INLINE ByteScale(float step, float factor) : step(step), factor(factor) {}
};

// `x * factor` to the nearest int8, which it must fit.
INLINE Ints nearest_byte(Floats x, float factor) { return bits_of(fma(x, factor, kRounder)) << 24 >> 24; }

// 2 to the power of `x`, which is below 127. It is exactly 1 at 0, and exactly 0 from -127 down. The
// polynomial is a minimax fit, with a relative error below 1e-7.
INLINE Floats exp2(Floats x) {
    x = max(-127.0f, x);
    const Floats shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
    Floats series = 0.00132647273f;
    series = fma(series, rest, 0.00967151305f);
    series = fma(series, rest, 0.0555073375f);
    series = fma(series, rest, 0.240222421f);
    series = fma(series, rest, 0.693146978f);
    return fma(series, rest, 1.0f) * from_bits(bits_of(shifted) << 23);
}

INLINE float exp2_of(float x) { return exp2(Floats(x)).part[0][0]; }

INLINE Floats exp(Floats x) { return exp2(min(126.0f, x * kLog2E)); }

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (exp(0.0f - of) + 1.0f); }

// log(1 + exp(x)). With y = exp(-|x|), log(1 + y) is 2 atanh(z) for z = y / (2 + y), which is at most a third.
INLINE Floats softplus(Floats x) {
    const Floats y = exp(0.0f - abs(x)), z = y / (y + 2.0f);
    Floats series = 0.0f;
    UNROLL
    for (int n = 15; n > 0; n -= 2) series = fma(series, z * z, 2.0f / float(n));
    return fma(series, z, max(0.0f, x));
}

INLINE Floats soft_cap(Floats x, float cap) { return cap - (2 * cap) / (exp(x * (2 / cap)) + 1.0f); }

// x * Phi(x), with the normal tail by Abramowitz and Stegun's formula 26.2.17 (error below 7.5e-8).
INLINE Floats gelu(Floats x) {
    const Floats size = abs(x), t = 1.0f / fma(size, 0.2316419f, 1.0f);
    Floats series = 1.330274429f;
    series = fma(series, t, -1.821255978f);
    series = fma(series, t, 1.781477937f);
    series = fma(series, t, -0.356563782f);
    series = fma(series, t, 0.319381530f);
    return max(0.0f, x) - size * (series * t * 0.39894228f * exp(x * x * -0.5f));
}

// Of a number from 1 up. It is halved until below 2, where log(x) = 2 atanh((x - 1) / (x + 1)) converges quickly.
INLINE double logarithm(double x) {
    int halvings = 0;
    for (; x >= 2; x /= 2) ++halvings;
    const double z = (x - 1) / (x + 1);
    double series = 0;
    for (int n = 19; n > 0; n -= 2) series = series * z * z + 2.0 / n;
    return halvings * 0.6931471805599453 + series * z;
}

struct Turn {
    double cosine, sine;
};

// Taylor series on a quarter of the angle, reduced to one turn, and then two doublings.
INLINE Turn turn_by(double angle) {
    const double turns = angle * 0.15915494309189535;
    const double x = (turns - (turns + 0x1.8p52 - 0x1.8p52)) * 1.5707963267948966, xx = x * x;
    Turn turn = {1, 1};
    UNROLL
    for (int n = 10; n > 0; n -= 2) {
        turn.cosine = 1 - turn.cosine * xx * (1.0 / (n * (n - 1)));
        turn.sine = 1 - turn.sine * xx * (1.0 / (n * (n + 1)));
    }
    turn.sine *= x;
    UNROLL
    for (int n = 0; n < 2; ++n) turn = {1 - 2 * turn.sine * turn.sine, 2 * turn.sine * turn.cosine};
    return turn;
}

}  // namespace

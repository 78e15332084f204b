// Elementary functions. libm's differ between machines and between their scalar and vector forms.
#pragma once

#include "../simd/vectors.h"

namespace {

constexpr float kInfinity = __builtin_inff();

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

constexpr float kLog2E = 1.44269504f;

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

// Elementary functions. libm's differ between machines and between their scalar and vector forms.
#pragma once

#include "../simd/vectors.h"

namespace {

constexpr float kInfinity = __builtin_inff();

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

// Exactly 1 at 0, and exactly 0 from -88 down.
INLINE Floats exp(Floats x) {
    x = clamp(x, -88.0f, 88.0f);
    const Floats shifted = fma(x, 1.44269504f, kRounder + 127), power = shifted - (kRounder + 127);
    const Floats rest = fma(power, 2.12194440e-4f, fma(power, -0.693359375f, x));
    Floats series = 1.0f / 720;
    series = fma(series, rest, 1.0f / 120);
    series = fma(series, rest, 1.0f / 24);
    series = fma(series, rest, 1.0f / 6);
    series = fma(series, rest, 0.5f);
    series = fma(series, rest, 1.0f);
    return fma(series, rest, 1.0f) * from_bits(bits_of(shifted) << 23);
}

INLINE float exp_of(float x) { return exp(Floats(x)).part[0][0]; }

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (exp(0.0f - of) + 1.0f); }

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

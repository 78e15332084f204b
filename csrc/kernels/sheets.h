// The ways to store 16 tokens of one head. They have the keys transposed, so that a lane is a token, and then
// the values, as squares of 16 tokens by 16 columns. Sizes here are padded to whole vectors.
//
// Scores are sums of int16 products, which CPUs multiply twice as fast as floats. So `Keys::pair` gives two columns
// as integers, in steps of each token's `key_steps`.
#pragma once

#include "math.h"

namespace {

constexpr int kSquare = kWidth * kWidth;

// The step in which a vector's length is at most 32,000. No sum of products of two such vectors overflows.
// The squares stay finite for any key, which F16 bounds, and for a query below 10^18.
INLINE float step_for_int16(const float* values, int size) {
    Floats squares = 0.0f;
    for (int column = 0; column < size; column += kWidth)
        squares = fma(load(values + column), load(values + column), squares);
    return power_of_two_above(__builtin_sqrtf(reduce(squares, kAdd)) * (1.0f / 32000));
}

struct HalfSheet {
    using Code = Half;
    static constexpr bool kValueSteps = false, kOwnValues = true;

    float key_steps[kWidth];

    Code* codes() { return reinterpret_cast<Code*>(this + 1); }
    static INLINE Floats load_values(const Code* from) { return load_f16(from); }
    static void turn(float*, int) {}

    void store_key(int lane, float* key, int size) {
        for (int column = 0; column < size; column += kWidth) {
            Half halves[kWidth];
            store_f16(halves, load(key + column));
            store(key + column, load_f16(halves));
            UNROLL
            for (int i = 0; i < kWidth; ++i) codes()[(column + i) * kWidth + lane] = halves[i];
        }
        key_steps[lane] = step_for_int16(key, size);
    }

    void store_value(int lane, const float* value, int size) {
        for (int column = 0; column < size; column += kWidth)
            store_f16(codes() + (size + column + lane) * kWidth, load(value + column));
    }

    struct Keys {
        const Half* columns;
        Floats factors;

        INLINE Ints column(size_t index) const {
            return bits_of(fma(load_f16(columns + index * kWidth), factors, kRounder));
        }
        INLINE Ints pair(size_t four, int odd) const {
            return (column(4 * four + 2 * odd) & 0xFFFF) | column(4 * four + 2 * odd + 1) << 16;
        }
    };

    INLINE Keys keys() { return {codes(), 1.0f / load(key_steps)}; }
};

// Keys alone, whose first columns serve as the values too. They are transposed back when a segment is unpacked.
struct LatentSheet : HalfSheet {
    static constexpr bool kOwnValues = false;
};

// An orthogonal matrix whose entries all have one size.
struct Hadamard {
    float rows[kWidth][kWidth];

    constexpr Hadamard() : rows() {
        for (int i = 0; i < kSquare; ++i)
            rows[i / kWidth][i % kWidth] = __builtin_parity(i / kWidth & i) ? -0.25f : 0.25f;
    }
};

// Eight bits a value, in steps of 1/127 of a token's largest.
struct ByteSheet {
    using Code = int8_t;
    static constexpr bool kValueSteps = true, kOwnValues = true;

    float key_steps[kWidth], value_steps[kWidth];

    Code* codes() { return reinterpret_cast<Code*>(this + 1); }
    static INLINE Floats load_values(const Code* from) { return to_floats(widen(from)); }

    // A few columns of a key are often far larger than the rest, and would leave those no bits. Turning keys and
    // queries alike spreads them over the head, and changes no score.
    static void turn(float* values, int size) {
        static constexpr Hadamard kMatrix;
        for (float* part = values; part < values + size; part += kWidth) {
            Floats turned = 0.0f;
            UNROLL
            for (int i = 0; i < kWidth; ++i) turned = fma(load(kMatrix.rows[i]), part[i], turned);
            store(part, turned);
        }
        for (int gap = kWidth; size % (2 * gap) == 0; gap *= 2) {
            for (int column = 0; column < size; column += kWidth) {
                if (column & gap) continue;
                const Floats a = load(values + column), b = load(values + column + gap);
                store(values + column, (a + b) * 0.70710678f);
                store(values + column + gap, (a - b) * 0.70710678f);
            }
        }
    }

    // A lane's four bytes are the columns 0, 2, 1 and 3 of four, so that the even bytes are a pair, as are the odd.
    void store_key(int lane, float* key, int size) {
        turn(key, size);
        const ByteScale scale(largest_size(key, size / kWidth));
        key_steps[lane] = scale.step;
        for (int column = 0; column < size; column += kWidth) {
            int8_t bytes[kWidth];
            narrow(bytes, nearest_byte(load(key + column), scale.factor));
            UNROLL
            for (int i = 0; i < kWidth; ++i)
                codes()[(column + i / 4 * 4) * kWidth + 4 * lane + i % 2 * 2 + i / 2 % 2] = bytes[i];
        }
    }

    void store_value(int lane, const float* value, int size) {
        const ByteScale scale(largest_size(value, size / kWidth));
        value_steps[lane] = scale.step;
        for (int column = 0; column < size; column += kWidth)
            narrow(codes() + (size + column + lane) * kWidth, nearest_byte(load(value + column), scale.factor));
    }

    struct Keys {
        const int32_t* fours;

        INLINE Ints pair(size_t four, int odd) const { return byte_pairs(load(fours + four * kWidth), odd); }
    };

    INLINE Keys keys() { return {reinterpret_cast<const int32_t*>(codes())}; }
};

// A sheet's keys as pairs, for when many queries will run over them.
struct UnpackedKeys {
    int32_t* pairs;

    INLINE Ints pair(size_t four, int odd) const { return load(pairs + (2 * four + odd) * kWidth); }
};

}  // namespace

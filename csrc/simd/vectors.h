// Vectors of 16 lanes, made of as many registers as the instruction set needs. Kernels use only these.
#pragma once

#include RELUME_SIMD_HEADER

namespace {

constexpr int kWidth = 16;
constexpr int kParts = kWidth / kLanes;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }
constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return divide_up(a, b) * b; }

// Written out, because loops here would triple the time to compile.
#define PART(index, statement) \
    if constexpr (constexpr int i = index % kParts; index < kParts) statement;
#define FOR_PARTS(statement) PART(0, statement) PART(1, statement) PART(2, statement) PART(3, statement)
#define EACH_PART(Result, expression)       \
    Result result;                          \
    FOR_PARTS(result.part[i] = expression); \
    return result
#define LANEWISE(symbol) \
    friend INLINE Vector operator symbol(Vector a, Vector b) { EACH_PART(Vector, a.part[i] symbol b.part[i]); }

template <class Scalar>
struct Vector {
    using Native = Register<Scalar, kLanes>;
    Native part[kParts];

    Vector() = default;
    INLINE Vector(Scalar value) { FOR_PARTS(part[i] = value - Native{}); }

    LANEWISE(+) LANEWISE(-) LANEWISE(*) LANEWISE(/) LANEWISE(&) LANEWISE(|) LANEWISE(^);
    friend INLINE Vector operator<<(Vector a, int bits) { EACH_PART(Vector, a.part[i] << bits); }
    friend INLINE Vector operator>>(Vector a, int bits) { EACH_PART(Vector, a.part[i] >> bits); }
};

using Floats = Vector<float>;
using Ints = Vector<int32_t>;

INLINE Floats fma(Floats a, Floats b, Floats c) { EACH_PART(Floats, fused(a.part[i], b.part[i], c.part[i])); }
INLINE Floats max(Floats a, Floats b) { EACH_PART(Floats, larger(a.part[i], b.part[i])); }
INLINE Ints max(Ints a, Ints b) { EACH_PART(Ints, a.part[i] > b.part[i] ? a.part[i] : b.part[i]); }
INLINE Floats min(Floats a, Floats b) { EACH_PART(Floats, smaller(a.part[i], b.part[i])); }
INLINE Floats clamp(Floats x, float low, float high) { return min(high, max(low, x)); }

INLINE Floats to_floats(Ints x) { EACH_PART(Floats, __builtin_convertvector(x.part[i], NativeFloats)); }
INLINE Floats from_bits(Ints x) { EACH_PART(Floats, NativeFloats(x.part[i])); }
INLINE Ints bits_of(Floats x) { EACH_PART(Ints, NativeInts(x.part[i])); }
INLINE Floats abs(Floats x) { return from_bits(bits_of(x) & 0x7FFFFFFF); }

INLINE Floats load(const float* from) { EACH_PART(Floats, read<NativeFloats>(from + i * kLanes)); }
INLINE Ints load(const int32_t* from) { EACH_PART(Ints, read<NativeInts>(from + i * kLanes)); }
INLINE Floats load_f16(const Half* from) { EACH_PART(Floats, load_halves(from + i * kLanes)); }
INLINE Ints widen(const uint16_t* from) { EACH_PART(Ints, load_shorts(from + i * kLanes)); }
INLINE Ints widen(const uint8_t* from) { EACH_PART(Ints, load_bytes(from + i * kLanes)); }
INLINE Ints widen(const int8_t* from) { EACH_PART(Ints, load_bytes(from + i * kLanes)); }
INLINE Ints translate(const int8_t* table, Ints indices) { EACH_PART(Ints, look_up(table, indices.part[i])); }

template <class Scalar>
INLINE void store(Scalar* to, Vector<Scalar> x) {
    FOR_PARTS(write(to + i * kLanes, x.part[i]));
}

INLINE void store_f16(Half* to, Floats x) {
    x = clamp(x, -65504.0f, 65504.0f);
    FOR_PARTS(store_halves(to + i * kLanes, x.part[i]));
}

INLINE void narrow(int8_t* to, Ints x) { FOR_PARTS(store_bytes(to + i * kLanes, x.part[i])); }

// A row's last vector runs the same code as the others: it is padded with zeros, and stored in part.
__attribute__((noinline, cold)) void copy_lanes(float* to, const float* from, int count) {
    __builtin_memcpy(to, from, count * sizeof(float));
}

INLINE Floats load(const float* from, int available) {
    if (available >= kWidth) return load(from);
    float padded[kWidth] = {};
    copy_lanes(padded, from, available);
    return load(padded);
}

INLINE void store(float* to, Floats x, int available) {
    if (available >= kWidth) return store(to, x);
    float padded[kWidth];
    store(padded, x);
    copy_lanes(to, padded, available);
}

// Makes the compiler finish a value here. It may otherwise put that off, and keep all that goes into it.
template <class Scalar>
INLINE void settle(Vector<Scalar>& x) {
#if defined(RELUME_EMULATE)
    (void)x;  // it may not fit in registers
#elif defined(__aarch64__)
    FOR_PARTS(asm volatile("" : "+w"(x.part[i])));
#else
    FOR_PARTS(asm volatile("" : "+v"(x.part[i])));
#endif
}

template <bool Signed, int Line, bool ShareLoads>
INLINE Ints add_products(Ints sum, Ints codes, const int8_t* activations) {
#if defined(RELUME_DOT_FROM_MEMORY)
    if constexpr (!ShareLoads) {
        EACH_PART(Ints, dot_from_memory<Line>(sum.part[i], codes.part[i], activations));
    }
#endif
    EACH_PART(Ints, (dot<Signed, Line>(sum.part[i], codes.part[i], activations)));
}

// In all 32 bits of a lane, whatever `dot` adds up in. Codes may then be up to 127.
template <int Line>
INLINE Ints add_widened_products(Ints sum, Ints codes, const int8_t* activations) {
    FOR_PARTS(sum.part[i] += dot_finish<false>(dot<false, Line>(NativeInts{}, codes.part[i], activations)));
    settle(sum);
    return sum;
}

INLINE Ints add_pair_products(Ints sum, Ints pairs, int32_t pair) {
    EACH_PART(Ints, dot_shorts(sum.part[i], pairs.part[i], pair));
}

// Each lane's even or odd bytes, as two int16.
INLINE Ints byte_pairs(Ints x, bool odd) {
    using Shorts = Register<int16_t, 2 * kLanes>;
    EACH_PART(Ints, NativeInts((odd ? Shorts(x.part[i]) : Shorts(x.part[i]) << 8) >> 8));
}

template <bool Signed>
INLINE Floats finish_products(Ints sum) {
    EACH_PART(Floats, __builtin_convertvector(dot_finish<Signed>(sum.part[i]), NativeFloats));
}

#undef LANEWISE
#undef EACH_PART
#undef FOR_PARTS
#undef PART

// Combines the lanes that are equal modulo four.
template <class Scalar, class Combine>
INLINE Register<Scalar, 4> fold(Vector<Scalar> x, Combine combine) {
    Register<Scalar, 4> quarters[4];
    __builtin_memcpy(quarters, x.part, sizeof quarters);
    return combine(combine(quarters[0], quarters[2]), combine(quarters[1], quarters[3]));
}

constexpr auto kAdd = [](auto a, auto b) INLINE_LAMBDA { return a + b; };
constexpr auto kLarger = [](auto a, auto b) INLINE_LAMBDA { return a > b ? a : b; };

template <class Scalar, class Combine>
INLINE Scalar reduce(Vector<Scalar> x, Combine combine) {
    const auto four = fold(x, combine);
    return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

template <int... Indices>
struct Sequence {
    template <class Body>
    static INLINE void each(Body& body) {
        (body.template operator()<Indices>(), ...);
    }
};

template <int N, int... Later>
struct Below : Below<N - 1, N - 1, Later...> {};
template <int... Indices>
struct Below<0, Indices...> : Sequence<Indices...> {};

// Calls `body.operator()<I>()` for each I below N. A recursion would be inlined and optimised again at every level.
template <int N, class Body>
INLINE void unroll(Body body) {
    Below<N>::each(body);
}

// Calls `body.operator()<count>()`, for a count from 1 to Limit.
template <int Limit, class Body>
INLINE void with_constant(int count, Body body) {
    if constexpr (Limit > 1)
        if (count < Limit) return with_constant<Limit - 1>(count, body);
    body.template operator()<Limit>();
}

}  // namespace

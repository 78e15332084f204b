// The compiler's own vectors, for CPUs with none of the other instruction sets.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "base.h"

namespace {

constexpr int kLanes = 4;
constexpr int kQuantPanels = 1, kQuantTokens = 1, kFloatPanels = 1, kFloatTokens = 3, kFloatAccumulators = 3;
constexpr int kStreamedQuantTokens = 1, kUnrolledTokens = 1, kByteZero = 0;
constexpr bool kSpeedBeforeSize = false, kWideSums = false;

using NativeFloats = Register<float, kLanes>;
using NativeInts = Register<int32_t, kLanes>;

// Rounds twice: with no instruction for it, a true fused multiply-add is a slow library call.
INLINE NativeFloats fused(NativeFloats a, NativeFloats b, NativeFloats c) { return a * b + c; }
INLINE NativeFloats larger(NativeFloats a, NativeFloats b) { return a > b ? a : b; }
INLINE NativeFloats smaller(NativeFloats a, NativeFloats b) { return a < b ? a : b; }

INLINE NativeInts load_shorts(const uint16_t* from) {
    return __builtin_convertvector(read<Register<uint16_t, kLanes>>(from), NativeInts);
}

template <class Byte>
INLINE NativeInts load_bytes(const Byte* from) {
    return NativeInts{from[0], from[1], from[2], from[3]};
}

INLINE void store_bytes(int8_t* to, NativeInts x) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = int8_t(x[lane]);
}

constexpr int32_t kExponentGap = (127 - 15) << 23;

INLINE NativeFloats load_halves(const Half* from) {
    const NativeInts half = load_shorts(from), size = half & 0x7FFF;
    const NativeInts subnormal = NativeInts(__builtin_convertvector(size, NativeFloats) * 0x1p-24f);
    const NativeInts normal = (size << 13) + kExponentGap + ((size >= 0x7C00) & kExponentGap);
    return NativeFloats((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

// Rounds to nearest even. `x` is within F16's range, or NaN.
OUTLINE void store_halves(Half* to, NativeFloats x) {
    const NativeInts size = NativeInts(x) & 0x7FFFFFFF;
    const NativeInts subnormal = NativeInts(NativeFloats(size) + 0.5f) - 0x3F000000;
    const NativeInts normal = (size - kExponentGap + 0xFFF + (size >> 13 & 1)) >> 13;
    const NativeInts finite = NativeFloats(size) < 0x1p-14f ? subnormal : normal;
    const NativeInts half = finite | ((size > 0x7F800000) & 0x7E00) | (NativeInts(x) >> 16 & 0x8000);
    write(to, __builtin_convertvector(half, Register<uint16_t, kLanes>));
}

OUTLINE NativeInts look_up(const int8_t* table, NativeInts indices) {
    auto bytes = Register<int8_t, 4 * kLanes>(indices);
    for (int byte = 0; byte < 4 * kLanes; ++byte) bytes[byte] = table[bytes[byte]];
    return NativeInts(bytes);
}

INLINE NativeInts dot_shorts(NativeInts sum, NativeInts pairs, int32_t pair) {
    using Wrapping = Register<uint32_t, kLanes>;
#if defined(__SSE2__)  // every x86-64 CPU has this, but no quick product of whole lanes
    const auto products = Wrapping(_mm_madd_epi16(__m128i(pairs), _mm_set1_epi32(pair)));
#else
    const auto products = Wrapping((pairs << 16 >> 16) * int16_t(pair)) + Wrapping((pairs >> 16) * (pair >> 16));
#endif
    return NativeInts(Wrapping(sum) + products);
}

template <bool Signed>
INLINE int32_t dot_start(int low, int high, int zero) {
    return start_of_halves(low, high, zero);
}

INLINE NativeInts add_halves(NativeInts x) { return (x << 16 >> 16) + (x >> 16); }

template <bool Signed, int Line>
INLINE NativeInts dot(NativeInts sum, NativeInts codes, const int8_t* activations) {
    using Shorts = Register<int16_t, 2 * kLanes>;
    const Shorts four = Shorts(NativeInts{} + read<int32_t>(activations + 4 * Line)), weights = Shorts(codes);
    const Shorts pairs = (weights << 8 >> 8) * (four << 8 >> 8) + (weights >> 8) * (four >> 8);
    using Wrapping = Register<uint16_t, 2 * kLanes>;
    return Signed ? sum + add_halves(NativeInts(pairs)) : NativeInts(Wrapping(sum) + Wrapping(pairs));
}

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return Signed ? sum : add_halves(sum);
}

}  // namespace

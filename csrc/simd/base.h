// What an instruction set's header builds on. Such a header defines, for its own register width:
//
//   kLanes, and through `Register`, NativeFloats and NativeInts
//   the register tiles: kQuantPanels x kQuantTokens, kFloatPanels x kFloatTokens, kFloatAccumulators
//   kStreamedQuantTokens          a tile's size over packed weights
//   kUnrolledTokens               up to this many, a block's groups are unrolled, which takes long to compile
//   kSpeedBeforeSize              whether to unroll at all
//   fused, larger, smaller        a * b + c; the maximum and minimum, which pass on a NaN in b
//   load_halves, store_halves     F16 to and from floats
//   load_shorts, load_bytes       values, widened to a lane each
//   store_bytes                   lanes within +-127, narrowed
//   look_up                       each byte, below 16, through a table
//   dot_shorts                    in each lane, a running sum of two int16 times two others; it may wrap
//   dot_start, dot, dot_finish    in each lane, a running sum of four codes times four activations
//   kWideSums                     whether `dot` adds up in all 32 bits of a lane
//   kByteZero                     the code that stands for 0 in a type that needs all eight bits: 128, or 0 if signed
//
// Other codes are unsigned, below 64, and counted from `zero`. A sum starts from `dot_start(low, high, zero)`,
// given the totals of the first two and the last two of every four activations, and never takes in more than
// 512 / max|code - zero| of those codes.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__SANITIZE_ADDRESS__)  // instrumenting every inlined copy takes many minutes
#define INLINE_LAMBDA
#define UNROLL
#else
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define INLINE inline INLINE_LAMBDA
#define OUTLINE __attribute__((noinline))
#define ROLLED _Pragma("GCC unroll 1")

namespace {

using Half = uint16_t;

template <class Scalar, int Lanes>
struct RegisterOf {
    typedef Scalar Type __attribute__((vector_size(sizeof(Scalar) * Lanes)));
};
template <class Scalar, int Lanes>
using Register = typename RegisterOf<Scalar, Lanes>::Type;

template <class T>
INLINE T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void write(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

// The start of a sum that is kept as two 16-bit halves. They may wrap on the way, but not in the end.
INLINE int32_t start_of_halves(int low, int high, int zero) {
    return int32_t(uint32_t(uint16_t(-zero * high)) << 16 | uint16_t(-zero * low));
}

}  // namespace

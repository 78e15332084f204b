// What an instruction set's header builds on. Such a header defines, for its own register width:
//
//   kLanes, and through `Register`, NativeFloats and NativeInts
//   the register tiles: kQuantPanels x kQuantTokens, kFloatPanels x kFloatTokens, kFloatAccumulators
//   kStreaming                    see `Streaming`
//   kSpeedBeforeSize              whether to unroll where that takes long to compile
//   fused, larger, smaller        a * b + c; the maximum and minimum, which pass on a NaN in b
//   load_halves, store_halves     F16 to and from floats
//   load_shorts, load_bytes       unsigned values, widened to a lane each
//   store_bytes                   lanes within +-127, narrowed
//   look_up                       each byte, below 16, through a table
//   dot_start, dot, dot_finish    in each lane, a running sum of four codes times four activations
//
// The codes of `dot` are signed bytes, or else unsigned, below 64, and counted from `zero`. A sum starts
// from `dot_start(low, high, zero)`, given the totals of the first two and the last two of every four
// activations, and never takes in more than 512 / max|code - zero| unsigned codes.
#pragma once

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

// The values are those of __builtin_prefetch.
enum class CacheLevel { kFirst = 3, kSecond = 2 };

// How a few tokens are multiplied straight from the packed weights. None of this changes a result.
struct Streaming {
    int streams;          // the places that a thread reads at once
    int quant_tokens;     // a tile's size over quantised weights
    int tiles;            // more tiles than this repay unpacking a panel first
    int unrolled_tokens;  // up to this many, a block's groups are unrolled, which takes long to compile
    CacheLevel into;      // where prefetched weights go
    int bytes_ahead[3];   // when they are asked for; a CPU drops prefetches while its queue is full, so maybe again
};

// For the instruction sets with small tiles. Three streams were faster than one on the AVX2 CPUs that were timed.
constexpr Streaming three_streams(int tokens) {
    return {.streams = 3,
            .quant_tokens = tokens,
            .tiles = 1,
            .unrolled_tokens = 1,
            .into = CacheLevel::kFirst,
            .bytes_ahead = {800}};
}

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

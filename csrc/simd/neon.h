// NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "base.h"

namespace {

constexpr int kLanes = 4;
constexpr int kQuantPanels = 1, kQuantTokens = 4, kFloatPanels = 1, kFloatTokens = 5, kFloatAccumulators = 5;
constexpr int kStreamedQuantTokens = 4, kUnrolledTokens = 1, kByteZero = 0;
constexpr bool kSpeedBeforeSize = true, kWideSums = true;

using NativeFloats = Register<float, kLanes>;
using NativeInts = Register<int32_t, kLanes>;

INLINE NativeFloats fused(NativeFloats a, NativeFloats b, NativeFloats c) { return vfmaq_f32(c, a, b); }
INLINE NativeFloats larger(NativeFloats a, NativeFloats b) { return vmaxq_f32(a, b); }
INLINE NativeFloats smaller(NativeFloats a, NativeFloats b) { return vminq_f32(a, b); }

INLINE NativeFloats load_halves(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE void store_halves(Half* to, NativeFloats x) { write(to, vcvt_f16_f32(x)); }
INLINE NativeInts load_shorts(const uint16_t* from) { return NativeInts(vmovl_u16(read<uint16x4_t>(from))); }

INLINE NativeInts load_bytes(const uint8_t* from) {
    return NativeInts(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(from))))));
}

INLINE NativeInts load_bytes(const int8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
}

INLINE void store_bytes(int8_t* to, NativeInts x) {
    const int16x4_t shorts = vmovn_s32(x);
    write(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE NativeInts look_up(const int8_t* table, NativeInts indices) {
    return NativeInts(vqtbl1q_s8(read<int8x16_t>(table), uint8x16_t(indices)));
}

// The compiler takes the pairs apart once for all the sums that use them.
INLINE NativeInts dot_shorts(NativeInts sum, NativeInts pairs, int32_t pair) {
    const int16x4_t two = vreinterpret_s16_s32(vdup_n_s32(pair));
    return vmlal_lane_s16(vmlal_lane_s16(sum, vmovn_s32(pairs), two, 0), vshrn_n_s32(pairs, 16), two, 1);
}

template <bool Signed>
INLINE int32_t dot_start(int low, int high, int zero) {
    return -zero * (low + high);
}

template <bool Signed, int Line>
INLINE NativeInts dot(NativeInts sum, NativeInts codes, const int8_t* activations) {
    return vdotq_laneq_s32(sum, int8x16_t(codes), read<int8x16_t>(activations + Line / 4 * 16), Line % 4);
}

template <bool Signed>
INLINE NativeInts dot_finish(NativeInts sum) {
    return sum;
}

}  // namespace

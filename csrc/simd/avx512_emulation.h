// For tests only: AVX-512 intrinsics from SIMDe, so that any CPU can check the AVX-512 kernels.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// SIMDe 0.7 lacks these five, so each is its AVX2 form on both halves.
#define RELUME_BOTH_HALVES(Result, name, Argument, Part, expression)                         \
    static inline Result name(Argument whole, int = 0) {                                     \
        Part parts[2];                                                                       \
        __builtin_memcpy(parts, &whole, sizeof whole);                                       \
        const auto convert = [](Part part) { return expression; };                           \
        const decltype(convert(parts[0])) halves[] = {convert(parts[0]), convert(parts[1])}; \
        Result result;                                                                       \
        __builtin_memcpy(&result, halves, sizeof result);                                    \
        return result;                                                                       \
    }

RELUME_BOTH_HALVES(__m512, emulated_cvtph_ps, __m256i, __m128i, simde_mm256_cvtph_ps(part))
RELUME_BOTH_HALVES(__m256i, emulated_cvtps_ph, __m512, __m256, simde_mm256_cvtps_ph(part, 0))
RELUME_BOTH_HALVES(__m512i, emulated_cvtepu16_epi32, __m256i, __m128i, simde_mm256_cvtepu16_epi32(part))
RELUME_BOTH_HALVES(__m512i, emulated_cvtepu8_epi32, __m128i, int64_t,
                   simde_mm256_cvtepu8_epi32(simde_mm_set1_epi64x(part)))
RELUME_BOTH_HALVES(__m512i, emulated_cvtepi8_epi32, __m128i, int64_t,
                   simde_mm256_cvtepi8_epi32(simde_mm_set1_epi64x(part)))

#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph emulated_cvtps_ph
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32

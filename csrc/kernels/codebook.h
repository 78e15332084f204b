// Looks up the entries of a codebook, two for each lane.
#pragma once

#include "blocks.h"

#if defined(__AVX512BW__)
#include "../simd/avx512_tables.h"
#endif

namespace {

// backends/cpu/codebooks.py makes these.
struct Codebook {
    int8_t codes[4][16];  // by a weight's nibble, for each eight of 32 columns
    float unit;
    int32_t type, row_bytes;  // the id in GGUF, and the size of one row's block

    // The entries follow, twice: as the first of a pair, and as the second. OR-ed, a pair of four columns each has the
    // ranks of columns i and 4 + i in the nibbles of byte i. A pair of eight columns each shares all those nibbles.
    const uint32_t* entries() const { return reinterpret_cast<const uint32_t*>(this + 1); }
    // And once more, with each entry's upper half moved into the gaps of its lower.
    const uint16_t* folded(int count) const { return reinterpret_cast<const uint16_t*>(entries() + 2 * count); }
};

// Gathers are slow on most CPUs. The empty `asm` keeps the compiler from making them, or any other vectors.
OUTLINE void look_up_by_loads(Words* pairs, int count, const uint32_t* first, const uint32_t* second) {
    ROLLED
    for (const Words* end = pairs + count; pairs < end; ++pairs) {
#if defined(__aarch64__)  // which takes any field of a word in one instruction, and stores two words in one
        UNROLL
        for (int lane = 0; lane < kWidth; lane += 2) {
            const uint64_t four = read<uint64_t>(*pairs + lane);
            uint32_t left = first[four & 0xFFFF] | second[uint32_t(four) >> 16];
            uint32_t right = first[four >> 32 & 0xFFFF] | second[four >> 48];
            asm("" : "+r"(left), "+r"(right));
            (*pairs)[lane] = int32_t(left);
            (*pairs)[lane + 1] = int32_t(right);
        }
#else
        UNROLL
        for (int32_t& lane : *pairs) {
            size_t pair = uint32_t(lane), index = pair & 0xFFFF;
            asm("" : "+r"(index), "+r"(pair));
            lane = int32_t(first[index] | second[pair >> 16]);
        }
#endif
    }
}

// Replaces each pair of 16-bit indices by its entries. A block has 32 pairs if an entry has four columns, or else 16.
template <int Entries, int Count>
INLINE void look_up_pairs(Words (&pairs)[Count], const Codebook& codebook) {
#if defined(__AVX512BW__)
    if constexpr (Entries <= kMostPermutedEntries) {
        // The first's upper half and the second's lower change places.
        constexpr int kDistance = Count == 32 ? 12 : 14, kGaps = Count == 32 ? 0xF0F0 : 0xCCCC;
        ROLLED
        for (Words& pair : pairs) {
            const NativeInts both = look_up_shorts<Entries>(codebook.folded(Entries), read<NativeInts>(pair));
            const NativeInts difference = (both ^ both >> kDistance) & kGaps;
            write(pair, both ^ difference ^ difference << kDistance);
        }
        return;
    }
#endif
    look_up_by_loads(pairs, Count, codebook.entries(), codebook.entries() + Entries);
}

}  // namespace

// Kernels that compute nothing of use. They show the limits that decoding and prompts are measured against.
#pragma once

#include "activations.h"
#include "common.h"

namespace {

struct ReadMemory {
    const volatile char* data;
    int64_t bytes, streams;

    void run(Pool& pool) const {
        const int threads = relume::thread_count(pool);
        const int64_t length = bytes / threads / streams;
        parallel(pool, threads, [&](int task, int) {
            const volatile char* const start = data + task * streams * length;
            for (int64_t offset = 0; offset < length; offset += 64) {
                for (int64_t stream = 0; stream < streams; ++stream) {
                    prefetch(uintptr_t(start + stream * length + offset + 1024));
                    start[stream * length + offset];
                }
            }
        });
    }
};

// Every thread runs the bare instruction that multiplies this type, in registers.
template <class Block>
struct MultiplyOnly {
    const Activations<typename Block::Coding>* activations;
    int64_t multiply_adds;

    void run(Pool& pool) const {
        parallel(pool, relume::thread_count(pool), [&](int, int) {
            const Activations<typename Block::Coding> x = *activations;
            if constexpr (Block::kFloat) {
                const auto weights = Block{}.operand(0) + 1;
                repeat<Floats>(Block::kColumns / Block::kSteps,
                               [&](Floats sum) INLINE_LAMBDA { return x.add_product(sum, weights, 0); });
            } else {
                Ints codes = 1;
                repeat<Ints>(4, [&](Ints sum) INLINE_LAMBDA {
                    settle(codes);  // or the product would be taken only once
                    return add_products<false, 0, true>(sum, codes, x.codes);
                });
            }
        });
    }

    template <class Sum, class Step>
    INLINE void repeat(int columns, Step step) const {
        Sum sums[kFloatAccumulators];
        unroll<kFloatAccumulators>([&]<int Chain>() INLINE_LAMBDA { sums[Chain] = Chain; });
        for (int64_t left = multiply_adds; left > 0; left -= columns * kWidth * kFloatAccumulators)
            unroll<kFloatAccumulators>([&]<int Chain>() INLINE_LAMBDA { sums[Chain] = step(sums[Chain]); });
        unroll<kFloatAccumulators>([&]<int Chain>() INLINE_LAMBDA { settle(sums[Chain]); });
    }
};

}  // namespace

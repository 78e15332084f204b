// Reads memory and does nothing with it: the limit that decoding is measured against.
#pragma once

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

}  // namespace

// The border between the code built once and the kernels, which are built once an instruction set.
// Nothing here may be inline: the linker would keep one instruction set's copy for all.
#pragma once

#include <stddef.h>

namespace relume {

class Pool;

// What a kernel may ask of the thread pool.
using Task = void (*)(const void* closure, int task, int thread);
int thread_count(const Pool& pool);
void run_tasks(Pool& pool, int tasks, Task task, const void* closure);

// Memory that lasts until the next kernel, aligned to a cache line. Ask before running tasks.
char* shared_scratch(Pool& pool, size_t bytes);
char* const* thread_scratch(Pool& pool, size_t bytes_each);

struct Kernel {
    const char* name;
    void (*run)(const void* arguments, Pool& pool);
    size_t argument_bytes;
};

struct KernelTable {
    const Kernel* kernels;
    size_t count;
    const KernelTable* rest;  // has the kernels that this one leaves out
};

extern const KernelTable kernels_portable, kernels_neon, kernels_neon_i8mm;
extern const KernelTable kernels_avx2, kernels_avx_vnni, kernels_avx512_bw, kernels_avx512, kernels_avx512_bf16;
extern const KernelTable kernels_avx_vnni_emulated, kernels_avx512_emulated;

}  // namespace relume

#include "instruction_sets.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace relume {

std::vector<std::pair<std::string, const KernelTable*>> runnable_tables() {
    std::vector<std::pair<std::string, const KernelTable*>> tables;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
        tables.emplace_back("avx512", &kernels_avx512);
    if (avx2) tables.emplace_back("avx2", &kernels_avx2);
#elif defined(__APPLE__)
    tables.emplace_back("neon", &kernels_neon);
#else
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables.emplace_back("neon", &kernels_neon);
#endif
    tables.emplace_back("portable", &kernels_portable);
#if defined(RELUME_EMULATE_AVX512)
    tables.emplace_back("avx512-emulated", &kernels_avx512_emulated);
#endif
    return tables;
}

}  // namespace relume

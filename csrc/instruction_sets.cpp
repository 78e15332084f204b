#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>

#include <fstream>
#endif

namespace relume {
namespace {

#if defined(__x86_64__)

struct Cpuid {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

void add_vector_tables(NamedTables& tables) {
    // Every CPU with AVX2 and FMA has F16C.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    const unsigned newer = Cpuid(7, 0).eax >= 1 ? Cpuid(7, 1).eax : 0;
    [[maybe_unused]] const bool avx_vnni = newer & 1 << 4, bf16 = newer & 1 << 5;
    [[maybe_unused]] const bool avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#if !defined(RELUME_WITHOUT_AVX512)
    if (avx512 && __builtin_cpu_supports("avx512vnni")) {
        tables.emplace_back("avx512", &kernels_avx512);
        // Intel's cores multiply BF16 vectors no faster than floats, so the rounding would buy nothing there.
        if (bf16)
            tables.emplace(__builtin_cpu_is("amd") ? tables.begin() : tables.end(), "avx512-bf16",
                           &kernels_avx512_bf16);
    }
#endif
#if !defined(RELUME_WITHOUT_AVX_VNNI)
    if (avx_vnni) tables.emplace_back("avx-vnni", &kernels_avx_vnni);
#endif
#if !defined(RELUME_WITHOUT_AVX512_BW)
    if (avx512) tables.emplace_back("avx512-bw", &kernels_avx512_bw);
#endif
    tables.emplace_back("avx2", &kernels_avx2);
}

#elif defined(__APPLE__)

void add_vector_tables(NamedTables& tables) {
    int i8mm = 0;
    size_t size = sizeof i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
    tables.emplace_back("neon", &kernels_neon);
    // Others have measured it as no faster than the dot product on Apple's M3, so it is not the default.
    if (i8mm) tables.emplace_back("neon-i8mm", &kernels_neon_i8mm);
}

#else

void add_vector_tables(NamedTables& tables) {
    constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
    if (getauxval(AT_HWCAP2) & kI8mm) tables.emplace_back("neon-i8mm", &kernels_neon_i8mm);
    tables.emplace_back("neon", &kernels_neon);
}

#endif

NamedTables find_tables() {
    NamedTables tables;
    add_vector_tables(tables);
    tables.emplace_back("portable", &kernels_portable);
#if defined(RELUME_EMULATE) && !defined(RELUME_WITHOUT_AVX512_EMULATED)
    tables.emplace_back("avx512-emulated", &kernels_avx512_emulated);
#endif
#if defined(RELUME_EMULATE) && !defined(RELUME_WITHOUT_AVX_VNNI_EMULATED) && defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) tables.emplace_back("avx-vnni-emulated", &kernels_avx_vnni_emulated);
#endif
    return tables;
}

}  // namespace

const NamedTables& runnable_tables() {
    static const NamedTables tables = find_tables();
    return tables;
}

std::string cpu_model() {
#if defined(__x86_64__)
    const std::string maker = __builtin_cpu_is("amd") ? "amd" : __builtin_cpu_is("intel") ? "intel" : "x86";
    return maker + " " + std::to_string(Cpuid(1, 0).eax);
#elif defined(__APPLE__)
    char name[128] = {};
    size_t size = sizeof name - 1;
    sysctlbyname("machdep.cpu.brand_string", name, &size, nullptr, 0);
    return std::string("apple ") + name;
#else
    std::string identity;
    std::ifstream("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1") >> identity;
    return "arm " + identity;
#endif
}

}  // namespace relume

#include "kernels/cpu/isa.h"

#include "base/mem.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

extern const cpu_kernels cpu_kernels_portable, cpu_kernels_avx2, cpu_kernels_avx_vnni,
    cpu_kernels_avx512_vnni, cpu_kernels_avx512, cpu_kernels_neon;

enum { PORTABLE_C, NEON, AVX2, AVX_VNNI, AVX512_VNNI, AVX512, ISA_COUNT }; /* slowest first */

static void detect_supported_isas([[maybe_unused]] cpu_isa *isas) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    isas[AVX2].kernels = &cpu_kernels_avx2;
    if (__builtin_cpu_supports("avxvnni")) isas[AVX_VNNI].kernels = &cpu_kernels_avx_vnni;
    if (!__builtin_cpu_supports("avx512vnni") || !__builtin_cpu_supports("avx512bw")) return;
    isas[AVX512_VNNI].kernels = &cpu_kernels_avx512_vnni;
    if (__builtin_cpu_supports("avx512bf16")) isas[AVX512].kernels = &cpu_kernels_avx512;
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas[NEON].kernels = &cpu_kernels_neon;
#endif
}

bool cpu_isa_select(cpu_isa *out, error_msg *err) {
    cpu_isa isas[ISA_COUNT] = {[PORTABLE_C] = {"portable", &cpu_kernels_portable},
                               [NEON] = {"neon"},
                               [AVX2] = {"avx2"},
                               [AVX_VNNI] = {"avx-vnni"},
                               [AVX512_VNNI] = {"avx512-vnni"},
                               [AVX512] = {"avx512"}};
    detect_supported_isas(isas);
    const char *requested = getenv("GALLOP_CPU");
    for (int i = ISA_COUNT - 1; i >= 0; i--) {
        *out = isas[i];
        if (requested && *requested ? strcasecmp(requested, out->name) == 0
                                    : out->kernels != nullptr)
            return true;
    }
    return error_set(err,
                     "GALLOP_CPU is \"%s\"; expected portable, neon, avx2, avx-vnni, avx512-vnni "
                     "or avx512",
                     requested);
}

/* emulated.h: force-included before each file of kernels/cpu/simd to build its AVX-VNNI or AVX-512
 * code path for any AVX2 processor. SIMDe emulates the instructions. */
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "kernels/quantization/half.h"

#ifdef EMULATE_avx_vnni
#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#else
#define __AVX512F__ 1
#define __asm__(...) /* These are only register hints, and AVX2 has no 512-bit registers. */
#endif
#ifdef EMULATE_avx512
#define __AVX512BF16__ 1
#endif

/* Intrinsics missing from SIMDe 0.7, implemented per lane from Intel's Intrinsics Guide. */
typedef float lanes_f32 [[gnu::vector_size(64)]];
typedef int32_t lanes_i32 [[gnu::vector_size(64)]];
typedef uint16_t lanes_u16 [[gnu::vector_size(32)]];
typedef uint16_t lanes_u16_pairs [[gnu::vector_size(64)]];
typedef int8_t lanes_i8 [[gnu::vector_size(16)]];

#define EACH_LANE(type, value)                                                                     \
    ({                                                                                             \
        type lanes_;                                                                               \
        for (int i_ = 0; i_ < (int)(sizeof lanes_ / sizeof lanes_[0]); i_++) lanes_[i_] = (value); \
        lanes_;                                                                                    \
    })

#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtne2ps_pbh
#undef _mm512_permute_ps
#undef _mm512_shuffle_f32x4
#define _mm512_cvtepi32_epi8(v) ((__m128i) __builtin_convertvector((lanes_i32)(v), lanes_i8))
#define _mm512_cvtepi8_epi32(v) __builtin_convertvector((lanes_i8)(v), lanes_i32)
#define _mm512_cvtph_ps(v) EACH_LANE(lanes_f32, _cvtsh_ss(((lanes_u16)(v))[i_]))
#define _mm512_cvtps_epi32(v) EACH_LANE(lanes_i32, _mm_cvtss_si32(_mm_set_ss((v)[i_])))
#define _mm512_cvtne2ps_pbh(high, low)                                                             \
    EACH_LANE(lanes_u16_pairs, bf16_from_float((i_ < 16 ? (low) : (high))[i_ % 16]))
#define _mm512_permute_ps(v, order)                                                                \
    EACH_LANE(lanes_f32, (v)[i_ / 4 * 4 + ((order) >> i_ % 4 * 2 & 3)])
#define _mm512_shuffle_f32x4(a, b, order)                                                          \
    EACH_LANE(lanes_f32, (i_ < 8 ? (a) : (b))[((order) >> i_ / 4 * 2 & 3) * 4 + i_ % 4])

/* vector.h: vector types of the current ISA's width, and the operations for which C has no
 * operator. Intrinsics that only one kernel uses stay in that kernel's file. */
#pragma once
#include <math.h>

#include "base/mem.h"
#include "kernels/cpu/isa.h"
#include "kernels/quantization/half.h"

#if defined(__AVX512F__)
#define IS_AVX512 1
constexpr int LANES = 16;
#elif defined(__AVX2__)
#define IS_AVX2 1
constexpr int LANES = 8;
#elif defined(__ARM_FEATURE_DOTPROD)
#define IS_NEON 1
constexpr int LANES = 4;
#else
constexpr int LANES = 4;
#endif

#if IS_AVX512 || IS_AVX2
#include <immintrin.h>
#elif IS_NEON
#include <arm_neon.h>
#endif

#if IS_AVX512 || IS_NEON
constexpr int REGISTER_COUNT = 32;
#else
constexpr int REGISTER_COUNT = 16;
#endif
constexpr int FLOAT_TILE_ROWS = LANES == 16 ? 12 : 6;

#define PASTE(a, b) a##_##b
#define WITH_SUFFIX(a, b) PASTE(a, b)
#define KERNEL(name) WITH_SUFFIX(cpu_##name, CPU_ISA)
#define X(name) cpu_##name##_fn KERNEL(name);
CPU_KERNELS(X)
#undef X

/* INLINE functions act as templates: constant arguments specialize their loops and register use. */
#define INLINE [[gnu::always_inline]] static inline
#ifdef CPU_ROLLED /* With sanitizers or emulation, unrolled loops take minutes to compile. */
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 18")
#endif

typedef float floats [[gnu::vector_size(4 * LANES)]];
typedef int32_t ints [[gnu::vector_size(4 * LANES)]];
typedef uint32_t words [[gnu::vector_size(4 * LANES)]];
typedef int16_t int16_lanes [[gnu::vector_size(2 * LANES)]];

INLINE ints load_ints(const void *from) {
    ints v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE floats load(const void *from) {
    return (floats)load_ints(from);
}

INLINE void store(void *to, floats v) {
    memcpy(to, &v, sizeof v);
}

INLINE void store_int16(void *to, ints v) {
    int16_lanes narrowed = __builtin_convertvector(v, int16_lanes);
    memcpy(to, &narrowed, sizeof narrowed);
}

INLINE floats splat(float x) {
    return x - (floats){};
}

INLINE ints get_lane_indices(void) {
    static const int32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_ints(indices);
}

/* Broadcasts the 32-bit word at `from` to every lane. */
INLINE ints broadcast(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (ints){};
}

INLINE floats to_floats(ints v) {
    return __builtin_convertvector(v, floats);
}

INLINE floats select_floats(ints mask, floats if_true, floats if_false) {
    return (floats)((mask & (ints)if_true) | (~mask & (ints)if_false));
}

/* The bits of |v|. As integers they have the same order as the floats, with NaN greatest. */
INLINE ints get_abs_bits(floats v) {
    return (ints)v & 0x7fffffff;
}

/* Without this, GCC reloads the vector from memory for each use. */
INLINE ints pin_to_register(ints v) {
#if IS_AVX512 || IS_AVX2
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Without the asm, GCC keeps a shared zero vector in a register that the accumulators need. */
INLINE ints make_zero_vector(void) {
    ints v = {};
#if IS_AVX2
    __asm__ volatile("vpxor %0, %0, %0" : "=x"(v));
#endif
    return v;
}

/* Per weight stream. On Zen 3, 256 was equally fast, and 1,024 was 3% slower. */
constexpr int PREFETCH_DISTANCE_BYTES = 512;

INLINE void prefetch_l2(const void *address) {
    __builtin_prefetch(address, 0, 2);
}

INLINE void prefetch_l1(const void *address) {
    __builtin_prefetch(address, 0, 3);
}

/* Defined for each ISA:
 *   multiply_add(a, b, c)       a * b + c, fused or not, but consistently within an ISA
 *   max_floats, min_floats      return b if it is NaN
 *   round_to_ints               rounds to nearest
 *   convert_f16                 converts LANES float16 values to float32
 *   dot_int16(sum, a, b)        each lane adds the dot product of its int16 pairs, wrapping
 *   any_at_least(v, threshold)  whether any lane is >= threshold
 *   REDUCE(v, combine)          horizontal reduction over the lanes */
#if IS_AVX512

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}
INLINE floats max_floats(floats a, floats b) {
    return _mm512_max_ps(a, b);
}
INLINE floats min_floats(floats a, floats b) {
    return _mm512_min_ps(a, b);
}
INLINE ints max_ints(ints a, ints b) {
    return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}
INLINE ints round_to_ints(floats v) {
    return (ints)_mm512_cvtps_epi32(v);
}
INLINE floats convert_f16(int16_lanes h) {
    return _mm512_cvtph_ps((__m256i)h);
}
INLINE ints dot_int16(ints sum, ints a, ints b) {
    return (ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
INLINE bool any_at_least(floats v, floats threshold) {
    return _mm512_cmp_ps_mask(v, threshold, _CMP_GE_OQ);
}
#define REDUCE(v, combine)                                                                         \
    (v = combine(v, (typeof(v))_mm512_shuffle_f32x4((floats)v, (floats)v, 0x4e)),                  \
     v = combine(v, (typeof(v))_mm512_shuffle_f32x4((floats)v, (floats)v, 0xb1)),                  \
     v = combine(v, (typeof(v))_mm512_permute_ps((floats)v, 0x4e)),                                \
     combine(v, (typeof(v))_mm512_permute_ps((floats)v, 0xb1))[0])

#elif IS_AVX2

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}
INLINE floats max_floats(floats a, floats b) {
    return _mm256_max_ps(a, b);
}
INLINE floats min_floats(floats a, floats b) {
    return _mm256_min_ps(a, b);
}
INLINE ints max_ints(ints a, ints b) {
    return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}
INLINE ints round_to_ints(floats v) {
    return (ints)_mm256_cvtps_epi32(v);
}
INLINE floats convert_f16(int16_lanes h) {
    return _mm256_cvtph_ps((__m128i)h);
}
INLINE ints dot_int16(ints sum, ints a, ints b) {
#ifdef __AVXVNNI__
    return (ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
#endif
}
INLINE bool any_at_least(floats v, floats threshold) {
    return _mm256_movemask_ps(_mm256_cmp_ps(v, threshold, _CMP_GE_OQ));
}
#define REDUCE(v, combine)                                                                         \
    (v = combine(v, (typeof(v))_mm256_permute2f128_ps((floats)v, (floats)v, 1)),                   \
     v = combine(v, (typeof(v))_mm256_permute_ps((floats)v, 0x4e)),                                \
     combine(v, (typeof(v))_mm256_permute_ps((floats)v, 0xb1))[0])

#else

#if IS_NEON
INLINE floats multiply_add(floats a, floats b, floats c) {
    return vfmaq_f32(c, a, b);
}
INLINE floats max_floats(floats a, floats b) {
    return vmaxq_f32(a, b);
}
INLINE floats min_floats(floats a, floats b) {
    return vminq_f32(a, b);
}
INLINE ints round_to_ints(floats v) {
    return vcvtnq_s32_f32(v);
}
INLINE floats convert_f16(int16_lanes h) {
    return vcvt_f32_f16((float16x4_t)h);
}
INLINE ints dot_int16(ints sum, ints a, ints b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return vaddq_s32(sum,
                     vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}
#else
INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}
INLINE floats max_floats(floats a, floats b) {
    return select_floats(a > b, a, b);
}
INLINE floats min_floats(floats a, floats b) {
    return select_floats(a < b, a, b);
}
INLINE ints round_to_ints(floats v) {
    floats shift = (floats)(((ints)v & INT32_MIN) | (ints)splat(0x1p23f));
    return __builtin_convertvector(v + shift - shift, ints);
}
INLINE floats convert_f16(int16_lanes h) {
    return (floats){f16_to_float(h[0]), f16_to_float(h[1]), f16_to_float(h[2]), f16_to_float(h[3])};
}
INLINE ints dot_int16(ints sum, ints a, ints b) {
    ints low = ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16);
    return (ints)((words)sum + (words)low + (words)((a >> 16) * (b >> 16)));
}
#endif

INLINE ints max_ints(ints a, ints b) {
    return (ints)select_floats(a > b, (floats)a, (floats)b);
}
INLINE bool any_at_least(floats v, floats threshold) {
    ints mask = v >= threshold;
    return mask[0] | mask[1] | mask[2] | mask[3];
}
#define REDUCE(v, combine)                                                                         \
    (v = combine(v, ((typeof(v)){v[2], v[3], v[0], v[1]})),                                        \
     combine(v, ((typeof(v)){v[1], v[0], v[3], v[2]}))[0])

#endif

INLINE floats load_f16(const void *from) {
    int16_lanes halves;
    memcpy(&halves, from, sizeof halves);
    return convert_f16(halves);
}

#define ADD(a, b) ((a) + (b))

INLINE float reduce_sum(floats v) {
    return REDUCE(v, ADD);
}
INLINE int32_t reduce_sum_ints(ints v) {
    return REDUCE(v, ADD);
}
INLINE float reduce_max(floats v) {
    return REDUCE(v, max_floats);
}
INLINE float reduce_abs_max(ints v) {
    return float_from_bits((uint32_t)REDUCE(v, max_ints));
}

INLINE float find_abs_max(const float *x, int32_t n) {
    ints max_bits = {};
    for (int32_t i = 0; i < n; i += LANES) max_bits = max_ints(max_bits, get_abs_bits(load(x + i)));
    return reduce_abs_max(max_bits);
}

/* 2^x to within 2e-7, for x < 127. x is clamped to at least -80, to avoid slow subnormals. */
INLINE floats exp2_floats(floats x) {
    x = max_floats(splat(-80), x);
    floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f);
    floats y = multiply_add(splat(1.3264727e-3f), f, splat(9.6715126e-3f));
    y = multiply_add(y, f, splat(5.5507337e-2f));
    y = multiply_add(y, f, splat(2.4022242e-1f));
    y = multiply_add(y, f, splat(6.9314698e-1f));
    y = multiply_add(y, f, splat(1));
    return y * (floats)(((words)shifted + 127) << 23);
}

/* The factor that maps abs_max to `limit`; 0 if abs_max <= 1e-30, so the values quantize to
 * zero. */
INLINE float compute_inverse_scale(float limit, float abs_max) {
    return abs_max > 1e-30f ? limit / abs_max : 0;
}

/* Quantizes x so that abs_max maps to `limit`, and returns the dequantization scale. */
INLINE float quantize_to_int16(const float *x, int32_t n, float abs_max, float limit,
                               int16_t *out) {
    float inverse_scale = compute_inverse_scale(limit, abs_max);
    for (int32_t i = 0; i < n; i += LANES)
        store_int16(out + i, round_to_ints(load(x + i) * inverse_scale));
    return abs_max * (1 / limit);
}

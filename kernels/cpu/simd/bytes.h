/* bytes.h: the int8 vector operations that differ between ISAs.
 *
 *   load_int8_as_int32(from)    LANES int8 values, sign-extended to int32
 *   load_int8_as_int16(from)    LANES int8 values, sign-extended to int16
 *   load_int8_pairs(from)       2 * LANES int8 values, sign-extended to int16
 *   store_int8(to, v)           LANES values, each within the range of int8
 *   lookup_bytes(table, codes)  each code is below 16; the table repeats every 16 bytes
 *   accumulate_dot(dot, max_int16_steps, i, is_last, codes, x)
 *       Step i of a dot product: each lane accumulates its four codes times four int8 inputs,
 *       which are never -128. dot->sum is complete after the last step. Codes are unsigned,
 *       except that 8-bit codes are signed if INT8_CODES_ARE_SIGNED. */
#pragma once
#include "kernels/cpu/simd/vector.h"

#if IS_AVX512 || IS_AVX2
constexpr bool INT8_CODES_ARE_SIGNED = false;
#else
constexpr bool INT8_CODES_ARE_SIGNED = true;
#endif

/* Without VNNI, vpmaddubsw sums each pair of products in 16 bits. Up to max_int16_steps results
 * accumulate in `pending` before it is widened to 32 bits. With 8-bit codes even one step could
 * saturate, so they require INPUT_INT8_SPLIT. */
#if IS_AVX2 && !defined(__AVXVNNI__)
#define USES_INT16_DOTS 1
#else
#define USES_INT16_DOTS 0
#endif

/* cpu_int8_block.biases are -128 times the sums of the block's inputs, and initialize `sum`. With
 * USES_INT16_DOTS and codes below 8 bits they initialize `pending` instead: each holds one sum per
 * 16-bit lane, multiplied by the largest zero code that fits, -16 for a whole block and -32 for a
 * half. */
constexpr int INT32_BIAS_SHIFT = 7;

INLINE int get_int16_bias_shift(int group_count) {
    return 3 + group_count;
}

typedef int16_t shorts [[gnu::vector_size(4 * LANES)]];
typedef uint16_t wrapping_shorts [[gnu::vector_size(4 * LANES)]];
typedef struct {
    ints sum;
    wrapping_shorts pending;
} dot_accumulator;

#if IS_AVX512

INLINE ints load_int8_as_int32(const void *from) {
    return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}
INLINE int16_lanes load_int8_as_int16(const void *from) {
    return (int16_lanes)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}
INLINE ints load_int8_pairs(const void *from) {
    return (ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
}
INLINE void store_int8(void *to, ints v) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v));
}
INLINE ints lookup_bytes(ints table, ints codes) {
    return (ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}
INLINE ints dot_int8x4(ints sum, ints codes, ints x) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
}

#elif IS_AVX2

INLINE ints load_int8_as_int32(const void *from) {
    return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}
INLINE int16_lanes load_int8_as_int16(const void *from) {
    return (int16_lanes)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
}
INLINE ints load_int8_pairs(const void *from) {
    return (ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}
INLINE void store_int8(void *to, ints v) {
    __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                                     _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(narrow, narrow));
}
INLINE ints lookup_bytes(ints table, ints codes) {
    return (ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}
#ifdef __AVXVNNI__
INLINE ints dot_int8x4(ints sum, ints codes, ints x) {
    return (ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
}
#endif

#else

typedef int8_t signed_bytes [[gnu::vector_size(16)]];

INLINE ints load_int8_as_int32(const void *from) {
    const int8_t *b = from;
    return (ints){b[0], b[1], b[2], b[3]};
}
INLINE int16_lanes load_int8_as_int16(const void *from) {
    const int8_t *b = from;
    return (int16_lanes){b[0], b[1], b[2], b[3]};
}
INLINE ints load_int8_pairs(const void *from) {
    int8_t b [[gnu::vector_size(8)]];
    memcpy(&b, from, sizeof b);
    return (ints) __builtin_convertvector(b, shorts);
}
INLINE void store_int8(void *to, ints v) {
    for (int i = 0; i < LANES; i++) ((int8_t *)to)[i] = (int8_t)v[i];
}

#if IS_NEON
INLINE ints lookup_bytes(ints table, ints codes) {
    return (ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}
INLINE ints dot_int8x4(ints sum, ints codes, ints x) {
    return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)x);
}
#else
INLINE ints lookup_bytes(ints table, ints codes) {
    signed_bytes out = {};
    for (int i = 0; i < 16; i++) out[i] = ((signed_bytes)table)[((signed_bytes)codes)[i] & 15];
    return (ints)out;
}
INLINE shorts extend_low_bytes(ints v) {
    return (shorts)((words)v << 8) >> 8;
}
INLINE ints dot_int8x4(ints sum, ints codes, ints x) {
    ints pairs = (ints)(extend_low_bytes(codes) * extend_low_bytes(x) +
                        ((shorts)codes >> 8) * ((shorts)x >> 8));
    return sum + (pairs >> 16) + ((ints)((words)pairs << 16) >> 16);
}
#endif

#endif

#if USES_INT16_DOTS
INLINE void accumulate_dot(dot_accumulator *dot, int max_int16_steps, int i, bool is_last,
                           ints codes, ints x) {
    dot->pending += (wrapping_shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
    __asm__("" : "+x"(dot->pending)); /* Stops GCC from reordering the sums and spilling them. */
    if ((i + 1) % max_int16_steps && !is_last) return;
    dot->sum += (ints)_mm256_madd_epi16((__m256i)dot->pending, _mm256_set1_epi16(1));
    dot->pending = (wrapping_shorts){};
    __asm__("" : "+x"(dot->sum));
}
#else
INLINE void accumulate_dot(dot_accumulator *dot, int, int, bool, ints codes, ints x) {
    dot->sum = dot_int8x4(dot->sum, codes, x);
}
#endif

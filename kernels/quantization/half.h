/* half.h: scalar BF16, F16 and FP8 conversions that need no hardware support. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bf16_to_float(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

/* Rounds to nearest, ties to even. */
static inline uint16_t bf16_from_float(float value) {
    uint32_t bits = float_to_bits(value);
    if (value != value) return 0x7fc0;
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude_bits = (uint32_t)(half & 0x7fff)
                                                                      << 13;
    if ((half & 0x7c00) == 0x7c00) return float_from_bits(sign | 0x7f800000 | magnitude_bits);
    return float_from_bits(sign | magnitude_bits) * 0x1p112f; /* Rebiases subnormals too. */
}

/* Rounds to nearest, ties to even. */
static inline uint16_t f16_from_float(float value) {
    uint32_t bits = float_to_bits(value) & 0x7fffffff, sign = float_to_bits(value) >> 16 & 0x8000;
    float magnitude = fabsf(value);
    if (value != value) return 0x7e00;
    if (magnitude >= 65520.0f) return (uint16_t)(sign | 0x7c00);
    /* The float32 ULP at 0.5 is 2^-24, the F16 subnormal unit, so adding 0.5 does the rounding. */
    if (magnitude < 0x1p-14f) return (uint16_t)(sign | (float_to_bits(magnitude + 0.5f) & 0x7ff));
    return (uint16_t)(sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

/* FP8 is PyTorch's float8_e4m3fn: it has no infinities, and 0x7f and 0xff are NaN. */
constexpr float FP8_MAX = 448.0f;

static inline float fp8_to_float(uint8_t code) {
    if ((code & 0x7f) == 0x7f) return NAN;
    return f16_to_float((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7)) * 0x1p8f;
}

/* Rounds to nearest, ties to even. Magnitudes above FP8_MAX, and NaN, saturate to FP8_MAX. */
static inline uint8_t fp8_from_float(float value) {
    uint32_t bits = float_to_bits(value) & 0x7fffffff, sign = float_to_bits(value) >> 24 & 0x80;
    bits = bits < float_to_bits(FP8_MAX) ? bits : float_to_bits(FP8_MAX);
    uint32_t subnormal = float_to_bits(float_from_bits(bits) + 0x1p14f) & 15; /* in units of 2^-9 */
    uint32_t normal = (bits - (120U << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    /* Branchless, so that callers vectorize. */
    uint32_t subnormal_mask = -(uint32_t)(bits < float_to_bits(0x1p-6f));
    return (uint8_t)(sign | (subnormal & subnormal_mask) | (normal & ~subnormal_mask));
}

/* codecs.h: the per-type decoders and quantizers that weights.c uses. Each requires a
 * zero-initialized unpacked_block. */
#pragma once
#include "kernels/quantization/half.h"
#include "kernels/quantization/weight_types.h"

/* Float sub-scales are stored divided by this, and their super-block scale multiplied by it. */
constexpr float WEIGHT_SUB_SCALE_DIVISOR = 256;

static inline uint16_t load_half(const uint8_t *data) {
    uint16_t half;
    memcpy(&half, data, sizeof half);
    return half;
}

static inline uint32_t load_word(const uint8_t *words, size_t index) {
    uint32_t word;
    memcpy(&word, words + sizeof word * index, sizeof word);
    return word;
}

static inline float load_float(weight_type type, const uint8_t *data, size_t index) {
    if (type == WEIGHT_F32) return float_from_bits(load_word(data, index));
    uint16_t half = load_half(data + sizeof half * index);
    return type == WEIGHT_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

/* The FP4 value table holds twice the e2m1 values, so this returns half of the e8m0 scale. */
static inline float decode_mxfp4_scale(uint8_t exponent) {
    return float_from_bits(exponent < 2 ? 0x200000U << exponent : (exponent - 1U) << 23);
}

/* Encodes the magnitude of an e4m3 scale as a float sub-scale. */
static inline int8_t encode_e4m3_sub_scale(uint8_t e4m3) {
    return (int8_t)(e4m3 << 1);
}

/* Unpacks column_count <= 256 weights from GGUF blocks. */
void weight_unpack_blocks(weight_type type, const uint8_t *blocks, int32_t column_count,
                          unpacked_block *out);
/* Unpacks one 256-column block of an IQ1, IQ2 or IQ3 type. */
void weight_unpack_codebook_block(weight_type type, const uint8_t *block, unpacked_block *out);
/* Unpacks columns [first, first + column_count) of stored row `row` of a planar type. For AWQ,
 * weight_read_awq_codes must already have filled the codes. */
void weight_read_planar_block(const weight_view *w, int32_t row, int32_t first,
                              int32_t column_count, unpacked_block *out);
/* Unpacks the codes of columns [first, first + column_count) in row_count rows of an AWQ view. */
void weight_read_awq_codes(const weight_view *w, int32_t first_row, int32_t row_count,
                           int32_t first, int32_t column_count, unpacked_block *out);
/* Quantizes `values` to Q8_0, Q4_0 or FP8. column_count is a multiple of 32, at most 256. */
void weight_quantize_block(weight_type type, const float *values, int32_t column_count,
                           unpacked_block *out);

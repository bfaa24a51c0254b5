/* Unpacks GGUF block types. Offsets follow the structs of ggml-common.h. The loops have fixed trip
 * counts and no aliasing, so that compilers vectorize them. */
#include <string.h>

#include "kernels/quantization/codecs.h"

/* n bytes hold n codes in their low nibbles and the next n in their high nibbles. */
static inline void split_nibbles(const uint8_t *restrict in, int n, uint8_t *restrict codes) {
    for (int i = 0; i < n; i++) codes[i] = in[i] & 15;
    for (int i = 0; i < n; i++) codes[n + i] = in[i] >> 4;
}

/* Each of 32 bytes holds 8 / bits fields, lowest first. Field f of byte i is shifted left by
 * `shift` and ORed into code 32 * f + i. */
static inline void unpack_bit_fields(const uint8_t *restrict in, int bits, int shift,
                                     uint8_t *restrict codes) {
#pragma GCC unroll 8
    for (int field = 0; field < 8 / bits; field++)
        for (int i = 0; i < 32; i++)
            codes[32 * field + i] |=
                (uint8_t)((in[i] >> bits * field & ((1 << bits) - 1)) << shift);
}

/* Bit i of 4 bytes becomes bit 4 of code i. */
static void add_fifth_bits(const uint8_t *in, uint8_t *codes) {
    for (size_t i = 0; i < 4; i++) {
        uint64_t packed_codes,
            selected_bits = in[i] * 0x0101010101010101ULL & 0x8040201008040201ULL;
        memcpy(&packed_codes, codes + 8 * i, sizeof packed_codes);
        packed_codes |= ((selected_bits + 0x7f7f7f7f7f7f7f7fULL) & 0x8080808080808080ULL) >> 3;
        memcpy(codes + 8 * i, &packed_codes, sizeof packed_codes);
    }
}

static void unpack_q8_0(const uint8_t *restrict in, int32_t column_count,
                        unpacked_block *restrict out) {
    for (int32_t g = 0; g < column_count / 32; g++, in += 34) {
        out->scales[g] = load_half(in);
        for (int i = 0; i < 32; i++) out->codes[32 * g + i] = in[2 + i] ^ 0x80;
    }
}

static void unpack_nibble_blocks(const uint8_t *in, int32_t column_count, bool has_mins,
                                 bool has_fifth_bit, unpacked_block *out) {
    for (size_t g = 0; g < (size_t)column_count / 32; g++) {
        const uint8_t *fifth_bits = in + (has_mins ? 4 : 2),
                      *nibbles = fifth_bits + (has_fifth_bit ? 4 : 0);
        out->scales[g] = load_half(in);
        if (has_mins) out->mins[g] = load_half(in + 2) ^ 0x8000; /* Negated: GGUF adds the min. */
        split_nibbles(nibbles, 16, out->codes + 32 * g);
        if (has_fifth_bit) add_fifth_bits(fifth_bits, out->codes + 32 * g);
        in = nibbles + 16;
    }
}

static void unpack_q2_k(const uint8_t *restrict in, unpacked_block *restrict out) {
    for (int g = 0; g < 16; g++) {
        out->sub_scales[g] = (int8_t)(in[g] & 15);
        out->sub_mins[g] = in[g] >> 4;
    }
    unpack_bit_fields(in + 16, 2, 0, out->codes);
    unpack_bit_fields(in + 48, 2, 0, out->codes + 128);
    out->scales[0] = load_half(in + 80);
    out->mins[0] = load_half(in + 82);
}

static void unpack_q3_k(const uint8_t *restrict in, unpacked_block *restrict out) {
    unpack_bit_fields(in, 1, 2, out->codes);
    unpack_bit_fields(in + 32, 2, 0, out->codes);
    unpack_bit_fields(in + 64, 2, 0, out->codes + 128);
    for (int g = 0; g < 16; g++) {
        int low = in[96 + g % 8] >> 4 * (g / 8) & 15, high = in[104 + g % 4] >> 2 * (g / 4) & 3;
        out->sub_scales[g] = (int8_t)((low | high << 4) - 32);
    }
    out->scales[0] = load_half(in + 108);
}

static void unpack_q4_q5_k(const uint8_t *restrict in, bool has_fifth_bit,
                           unpacked_block *restrict out) {
    out->scales[0] = load_half(in);
    out->mins[0] = load_half(in + 2);
    for (int g = 0; g < 4; g++) {
        int scale_byte = in[4 + g], min_byte = in[8 + g], shared_byte = in[12 + g];
        out->sub_scales[g] = (int8_t)(scale_byte & 63);
        out->sub_mins[g] = min_byte & 63;
        out->sub_scales[4 + g] = (int8_t)((shared_byte & 15) | scale_byte >> 6 << 4);
        out->sub_mins[4 + g] = (uint8_t)(shared_byte >> 4 | min_byte >> 6 << 4);
    }
    const uint8_t *nibbles = in + (has_fifth_bit ? 48 : 16);
    for (size_t i = 0; i < 4; i++) split_nibbles(nibbles + 32 * i, 32, out->codes + 64 * i);
    if (has_fifth_bit) unpack_bit_fields(in + 16, 1, 4, out->codes);
}

static void unpack_q6_k(const uint8_t *restrict in, unpacked_block *restrict out) {
    for (size_t half = 0; half < 2; half++) {
        split_nibbles(in + 64 * half, 64, out->codes + 128 * half);
        unpack_bit_fields(in + 128 + 32 * half, 2, 4, out->codes + 128 * half);
    }
    memcpy(out->sub_scales, in + 192, 16);
    out->scales[0] = load_half(in + 208);
}

static void unpack_iq4_xs(const uint8_t *restrict in, unpacked_block *restrict out) {
    out->scales[0] = load_half(in);
    for (size_t g = 0; g < 8; g++) {
        int low = in[4 + g / 2] >> 4 * (g % 2) & 15, high = load_half(in + 2) >> 2 * g & 3;
        out->sub_scales[g] = (int8_t)((low | high << 4) - 32);
        split_nibbles(in + 8 + 16 * g, 16, out->codes + 32 * g);
    }
}

/* A ternary weight is d * (code - 1): the Q2_K layout with every sub-scale and sub-min 1. */
static void set_ternary_scale(const uint8_t *scale, unpacked_block *out) {
    out->scales[0] = out->mins[0] = load_half(scale);
    memset(out->sub_scales, 1, sizeof out->sub_scales);
    memset(out->sub_mins, 1, sizeof out->sub_mins);
}

/* Each of n bytes is a base-3 fraction, whose digit k is code k * n + i. */
static inline void split_trits(const uint8_t *restrict in, int n, int digit_count,
                               uint8_t *restrict codes) {
    for (int k = 0, power = 1; k < digit_count; k++, power *= 3)
        for (int i = 0; i < n; i++) codes[k * n + i] = (uint8_t)((in[i] * power & 255) * 3 >> 8);
}

static void unpack_tq1_0(const uint8_t *restrict in, unpacked_block *restrict out) {
    split_trits(in, 32, 5, out->codes);
    split_trits(in + 32, 16, 5, out->codes + 160);
    split_trits(in + 48, 4, 4, out->codes + 240);
    set_ternary_scale(in + 52, out);
}

static void unpack_tq2_0(const uint8_t *restrict in, unpacked_block *restrict out) {
    unpack_bit_fields(in, 2, 0, out->codes);
    unpack_bit_fields(in + 32, 2, 0, out->codes + 128);
    set_ternary_scale(in + 64, out);
}

static void unpack_mxfp4(const uint8_t *restrict in, int32_t column_count,
                         unpacked_block *restrict out) {
    for (size_t g = 0; g < (size_t)column_count / 32; g++, in += 17) {
        out->float_scales[g] = decode_mxfp4_scale(in[0]);
        split_nibbles(in + 1, 16, out->codes + 32 * g);
    }
}

/* ggml reads the scales as unsigned, and e4m3's NaN as 0. */
static void unpack_nvfp4(const uint8_t *restrict in, int32_t column_count,
                         unpacked_block *restrict out) {
    for (size_t g = 0; g < (size_t)column_count / 16; g++) {
        const uint8_t *block = in + g / 4 * 36;
        out->sub_scales[g] = encode_e4m3_sub_scale(block[g % 4] == 0x7f ? 0 : block[g % 4]);
        split_nibbles(block + 4 + g % 4 * 8, 8, out->codes + 16 * g);
    }
}

void weight_unpack_blocks(weight_type type, const uint8_t *blocks, int32_t column_count,
                          unpacked_block *out) {
    switch (type) {
    case WEIGHT_Q8_0: unpack_q8_0(blocks, column_count, out); break;
    case WEIGHT_Q4_0:
    case WEIGHT_IQ4_NL: unpack_nibble_blocks(blocks, column_count, false, false, out); break;
    case WEIGHT_Q4_1: unpack_nibble_blocks(blocks, column_count, true, false, out); break;
    case WEIGHT_Q5_0: unpack_nibble_blocks(blocks, column_count, false, true, out); break;
    case WEIGHT_Q5_1: unpack_nibble_blocks(blocks, column_count, true, true, out); break;
    case WEIGHT_Q2_K: unpack_q2_k(blocks, out); break;
    case WEIGHT_Q3_K: unpack_q3_k(blocks, out); break;
    case WEIGHT_Q4_K: unpack_q4_q5_k(blocks, false, out); break;
    case WEIGHT_Q5_K: unpack_q4_q5_k(blocks, true, out); break;
    case WEIGHT_Q6_K: unpack_q6_k(blocks, out); break;
    case WEIGHT_IQ4_XS: unpack_iq4_xs(blocks, out); break;
    case WEIGHT_TQ2_0: unpack_tq2_0(blocks, out); break;
    case WEIGHT_TQ1_0: unpack_tq1_0(blocks, out); break;
    case WEIGHT_MXFP4: unpack_mxfp4(blocks, column_count, out); break;
    case WEIGHT_NVFP4: unpack_nvfp4(blocks, column_count, out); break;
    default: weight_unpack_codebook_block(type, blocks, out);
    }
}

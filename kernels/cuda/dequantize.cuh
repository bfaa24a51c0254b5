/* dequantize.cuh: converts stored weights to BF16 MMA fragments, in registers and without rounding.
 * A quantized value is a small integer or an E4M3 number, which BF16 represents exactly; the scale
 * is applied afterwards to its group's FP32 dot product. */
#pragma once
#include "kernels/cuda/common.cuh"

constexpr uint32_t BF16_ONES = 0x3f803f80;
constexpr uint32_t BF16_128S = 0x43004300; /* Its ULP is 1, so ORing in a code adds it. */
constexpr uint32_t BF16_SIGNS = 0x80008000;

/* Splits FP16 (11 significant bits) exactly into two BF16 terms: the top 8 bits and the
 * remainder. */
DEVICE void split_f16(uint32_t pair, uint32_t &high, uint32_t &low) {
    float2 values = unpack_f16(pair);
    high = __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
    float2 truncated = unpack_bf16(high);
    low = pack_bf16(values.x - truncated.x, values.y - truncated.y);
}

template <int BITS> DEVICE void load_bit_plane(uint32_t *words, const uint8_t *plane, int lane) {
    if constexpr (BITS == 1) {
        words[0] = *(const uint32_t *)(plane + cuda_get_word_offset(BITS, lane, 0));
    } else if constexpr (BITS == 2) {
        uint2 loaded = *(const uint2 *)(plane + cuda_get_word_offset(BITS, lane, 0));
        words[0] = loaded.x, words[1] = loaded.y;
    } else {
#pragma unroll
        for (int i = 0; i < BITS; i += 4) {
            uint4 loaded = *(const uint4 *)(plane + cuda_get_word_offset(BITS, lane, i));
            words[i] = loaded.x, words[i + 1] = loaded.y, words[i + 2] = loaded.z,
            words[i + 3] = loaded.w;
        }
    }
}

/* Loads one lane's words of a K slice: the low bit plane, then the high bit plane. */
template <int FORMAT>
DEVICE void load_quantized_fragment(uint32_t (&words)[8], const uint8_t *quant_tile, int k_slice,
                                    int lane) {
    constexpr cuda_quant_format p = cuda_get_quant_format(FORMAT);
    const uint8_t *low = quant_tile + k_slice * p.k_slice_bytes;
    load_bit_plane<p.low_bits>(words, low, lane);
    load_bit_plane<p.bits - p.low_bits>(words + p.low_bits, low + 128 * p.low_bits, lane);
}

/* Shifts pairs 8 to 15 into positions 0 to 7. */
template <int FORMAT> DEVICE void advance_quantized_fragment(uint32_t (&words)[8]) {
    constexpr cuda_quant_format p = cuda_get_quant_format(FORMAT);
#pragma unroll
    for (int i = 0; i < p.low_bits / 2; i++) words[i] = words[i + p.low_bits / 2];
    if constexpr (p.bits - p.low_bits == 2) words[p.low_bits] = words[p.low_bits + 1];
    if constexpr (p.bits - p.low_bits == 1) words[p.low_bits] >>= 8;
}

/* Converts bytes 0 and 2 to a BF16 pair. They are signed if sign_flip is 0, and biased by 128 if it
 * is 0x00800080. Each result is 128 + the low 7 bits, minus 128 or 256. */
DEVICE uint32_t bytes_to_bf16(uint32_t bytes, uint32_t sign_flip) {
    uint32_t offset = (bytes & 0x00800080) ^ (BF16_128S | BF16_SIGNS | sign_flip);
    return fma_bf16x2(lop3_and_or(bytes, 0x007f007f, BF16_128S), BF16_ONES, offset);
}

/* The codebook entries for the low four nibbles. One PRMT selects among 8 bytes, so 16 entries need
 * three. */
DEVICE uint32_t lookup_codebook(const uint32_t (&codebook)[4], uint32_t nibbles) {
    uint32_t low = __byte_perm(codebook[0], codebook[1], nibbles & 0x7777);
    uint32_t high = __byte_perm(codebook[2], codebook[3], nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

/* The quantized values, as BF16, of one of a lane's 16 pairs. */
template <int FORMAT>
DEVICE uint32_t decode_pair(const uint32_t (&words)[8], int pair, const uint32_t (&codebook)[4]) {
    constexpr cuda_quant_format p = cuda_get_quant_format(FORMAT);
    constexpr int HIGH_BITS = p.bits - p.low_bits;
    uint32_t word = words[cuda_get_pair_word(p.low_bits, pair)];
    uint32_t codes = word >> cuda_get_pair_shift(p.low_bits, pair);
    if constexpr ((p.flags & QUANT_FP8) != 0) {
        /* E4M3 bits placed in BF16's fields are too small by 2^120, subnormals included. */
        uint32_t unscaled = lop3_and_or(codes << 4, 0x07f007f0, codes << 8 & BF16_SIGNS);
        return fma_bf16x2(unscaled, 0x7b807b80, BF16_SIGNS);
    } else if constexpr ((p.flags & QUANT_CODEBOOK) != 0) {
        uint32_t first_values = lookup_codebook(codebook, word),
                 second_values = lookup_codebook(codebook, word >> 16);
        return bytes_to_bf16(__byte_perm(first_values, second_values, 0x0400 + pair % 4 * 0x0101),
                             0);
    } else if constexpr (p.bits == 8) {
        return bytes_to_bf16(codes, 0x00800080);
    } else {
        uint32_t biased = lop3_and_or(codes, ((1 << p.low_bits) - 1) * 0x10001, BF16_128S);
        if constexpr (HIGH_BITS > 0) {
            uint32_t high = words[p.low_bits + cuda_get_pair_word(HIGH_BITS, pair)];
            int shift = p.low_bits - cuda_get_pair_shift(HIGH_BITS, pair);
            biased = lop3_and_or(shift >= 0 ? high << shift : high >> -shift,
                                 (((1 << HIGH_BITS) - 1) << p.low_bits) * 0x10001, biased);
        }
        return fma_bf16x2(biased, BF16_ONES, BF16_128S | BF16_SIGNS | p.zero_code * 0x10001);
    }
}

/* weight = scale * quantized_value - min. x is for row r < 8 of an N fragment, y for row r + 8. */
struct group_scales {
    float2 scale, min;
};

template <class Byte> DEVICE float2 multiply_by_bytes(float2 values, const uint8_t *from) {
    uint32_t byte_pair = *(const uint16_t *)from;
    return {values.x * (float)(Byte)byte_pair, values.y * (float)(Byte)(byte_pair >> 8)};
}

template <int FORMAT>
DEVICE group_scales load_scales(const uint8_t *quant_tile, int row, int column) {
    constexpr cuda_quant_format p = cuda_get_quant_format(FORMAT);
    int scale_index = (int)((unsigned)column / p.scale_cols) * N_FRAG_ROWS + 2 * row;
    int sub_scale_index = (int)((unsigned)column / p.group_cols) * N_FRAG_ROWS + 2 * row;
    group_scales s = {};
    if constexpr ((p.flags & QUANT_F32_SCALES) != 0) {
        s.scale = *(const float2 *)(quant_tile + p.scales_offset + 4 * scale_index);
    } else if constexpr ((p.flags & QUANT_BF16_SCALES) != 0) {
        s.scale = unpack_bf16(*(const uint32_t *)(quant_tile + p.scales_offset + 2 * scale_index));
    } else {
        s.scale = unpack_f16(*(const uint32_t *)(quant_tile + p.scales_offset + 2 * scale_index));
    }
    if constexpr ((p.flags & QUANT_ZEROS) != 0) {
        s.min = multiply_by_bytes<int8_t>(s.scale, quant_tile + p.zeros_offset + scale_index);
    }
    if constexpr ((p.flags & QUANT_FLOAT_SUB_SCALES) != 0) {
        uint32_t bytes = *(const uint16_t *)(quant_tile + p.sub_scales_offset + sub_scale_index);
        float2 sub_scales = unpack_f16(__byte_perm(bytes, 0, 0x4140) << WEIGHT_SUB_SCALE_SHIFT);
        s.scale = {s.scale.x * sub_scales.x, s.scale.y * sub_scales.y};
    } else if constexpr ((p.flags & QUANT_SUB_SCALES) != 0) {
        s.scale =
            multiply_by_bytes<int8_t>(s.scale, quant_tile + p.sub_scales_offset + sub_scale_index);
    }
    if constexpr ((p.flags & QUANT_MINS) != 0) {
        s.min = unpack_f16(*(const uint32_t *)(quant_tile + p.mins_offset + 2 * scale_index));
        if constexpr ((p.flags & QUANT_SUB_SCALES) != 0) {
            s.min =
                multiply_by_bytes<uint8_t>(s.min, quant_tile + p.sub_mins_offset + sub_scale_index);
        }
    }
    return s;
}

DEVICE float2 apply_scales(uint32_t quantized_pair, const group_scales &s, bool is_second_row) {
    float scale = is_second_row ? s.scale.y : s.scale.x, offset = is_second_row ? s.min.y : s.min.x;
    float2 quantized = unpack_bf16(quantized_pair);
    return {scale * quantized.x - offset, scale * quantized.y - offset};
}

template <int FORMAT>
DEVICE float2 dequantize_packed_pair(const cuda_matrix &m, int row, int column) {
    constexpr cuda_quant_format p = cuda_get_quant_format(FORMAT);
    size_t index = (size_t)(row / N_FRAG_ROWS) * ceil_div(m.column_count, QUANT_TILE_COLS) +
                   column / QUANT_TILE_COLS;
    const uint8_t *quant_tile = m.data + index * m.quant_tile_bytes;
    int tile_column = column % QUANT_TILE_COLS, is_second_row = row / 8 % 2;
    int lane = row % 8 * 4 + tile_column % 8 / 2,
        pair = tile_column % K_SLICE_COLS / 8 * 2 + is_second_row;
    auto load_shifted_word = [&](int plane_offset, int bits) {
        const uint8_t *plane =
            quant_tile + tile_column / K_SLICE_COLS * p.k_slice_bytes + plane_offset;
        uint32_t word =
            *(const uint32_t *)(plane +
                                cuda_get_word_offset(bits, lane, cuda_get_pair_word(bits, pair)));
        return word >> cuda_get_pair_shift(bits, pair);
    };
    uint32_t words[8] = {load_shifted_word(0, p.low_bits)};
    if constexpr (p.bits > p.low_bits) {
        words[p.low_bits] = load_shifted_word(128 * p.low_bits, p.bits - p.low_bits);
    }
    return apply_scales(decode_pair<FORMAT>(words, 0, m.codebook),
                        load_scales<FORMAT>(quant_tile, row % 8, tile_column), is_second_row);
}

/* Dequantizes the weights at `column` (even) and column + 1, for embedding lookups. */
DEVICE float2 dequantize_matrix_pair(const cuda_matrix &m, int row, int column) {
    switch (m.format) {
#define CASE_OF(name, ...)                                                                         \
    case name: return dequantize_packed_pair<name>(m, row, column);
        CUDA_QUANT_FORMATS(CASE_OF)
#undef CASE_OF
    default:
        uint32_t pair = *(const uint32_t *)(m.data + ((size_t)row * m.column_count + column) * 2);
        return m.format == CUDA_F16 ? unpack_f16(pair) : unpack_bf16(pair);
    }
}

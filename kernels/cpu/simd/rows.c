/* rows.c: row-wise microkernels around a GEMM: input packing, RMSNorm, activations and output
 * stores. */
#include "kernels/cpu/simd/bytes.h"

/* `negated` holds the negated sum of the values for each 16-bit lane; without USES_INT16_DOTS, only
 * negated[0] is used. */
INLINE void store_sums(int sum_index, const int32_t negated[2], cpu_int8_block *to) {
    int bits = USES_INT16_DOTS ? get_int16_bias_shift(sum_index ? 2 : 1) : INT32_BIAS_SHIFT;
    uint32_t bias = (uint32_t)negated[0] << bits;
    if (USES_INT16_DOTS) bias = (bias & 0xffff) | (uint32_t)negated[1] << (16 + bits);
    to->biases[sum_index] = (int32_t)bias;
    to->negated_sums[sum_index] = to->scale * (float)(negated[0] + negated[1]);
}

INLINE void quantize_int8(const float *x, cpu_int8_block *to) {
    float abs_max = find_abs_max(x, BLOCK_COLS), factor = compute_inverse_scale(INT8_MAX, abs_max);
    ints sums[2] = {};
    UNROLLED for (int i = 0; i < BLOCK_COLS; i += LANES) {
        ints quantized = round_to_ints(load(x + i) * factor);
        store_int8(to->values + i, quantized);
        sums[2 * i / BLOCK_COLS] += (ints)((words)quantized & 0xff) ^ 0x80;
    }
    to->scale = abs_max * (1.0f / INT8_MAX);
    /* Each value was summed with an offset of 128. The sums of both halves are reduced together,
     * packed into one word. */
    int32_t negated[3][2] = {}, offset = 128 * BLOCK_COLS / 2 >> USES_INT16_DOTS;
    UNROLLED for (int lane = 0; lane <= USES_INT16_DOTS; lane++) {
        ints lane_mask = (get_lane_indices() >> 1 & USES_INT16_DOTS) == lane;
        int32_t packed_sums = reduce_sum_ints((sums[0] + (sums[1] << 16)) & lane_mask);
        negated[1][lane] = offset - (packed_sums & 0xffff);
        negated[2][lane] = offset - (packed_sums >> 16);
        negated[0][lane] = negated[1][lane] + negated[2][lane];
    }
    UNROLLED for (int sum_index = 0; sum_index < 3; sum_index++)
        store_sums(sum_index, negated[sum_index], to);
}

#if USES_INT16_DOTS
/* For each word of four values: the float bits of the largest magnitude among its values and pair
 * sums, with the word's index in the low 3 bits. */
INLINE ints compute_word_magnitudes(const float *x) {
    ints magnitudes = {};
    UNROLLED for (int i = 0; i < BLOCK_COLS / LANES; i++) {
        floats v = load(x + i * LANES);
        ints abs_max = max_ints(get_abs_bits(v), get_abs_bits(v + _mm256_permute_ps(v, 0xb1)));
        abs_max = max_ints(abs_max, (ints)_mm256_shuffle_epi32((__m256i)abs_max, 0x4e));
        abs_max = max_ints(abs_max, (ints)_mm256_shuffle_epi32((__m256i)abs_max, 0xb1));
        magnitudes |= abs_max & (get_lane_indices() % 4 == i);
    }
    return (magnitudes & ~7) | (get_lane_indices() % 4 * 2 + get_lane_indices() / 4);
}

/* The largest pair sum is scaled to 127, so it stays within 128 if both values round away from
 * zero. */
INLINE void quantize_int8_split(const float *x, cpu_int8_block *to) {
    ints magnitudes = compute_word_magnitudes(x), reduced = magnitudes;
    int32_t max_word = REDUCE(reduced, max_ints);
    ints halved = (ints)((floats)magnitudes * 0.5f);
    float abs_max = reduce_abs_max(
        (ints)select_floats(magnitudes == max_word, (floats)halved, (floats)magnitudes));
    float factor = compute_inverse_scale(INT8_MAX, abs_max);
    int32_t quantized[BLOCK_COLS], first = 4 * (max_word & 7);
    words sums[2] = {};
    UNROLLED for (int i = 0; i < BLOCK_COLS; i += LANES) {
        ints v = round_to_ints(load(x + i) * factor);
        store(quantized + i, (floats)v);
        store_int8(to->values + i, v);
        sums[2 * i / BLOCK_COLS] -= (words)v << INT32_BIAS_SHIFT;
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        to->remainders[i] = (int8_t)(quantized[first + i] >> 1);
        to->values[first + i] = (int8_t)(quantized[first + i] - (quantized[first + i] >> 1));
    }
    to->split_word = (uint32_t)first / 4;
    to->scale = abs_max * (1.0f / INT8_MAX);
    to->biases[1] = reduce_sum_ints((ints)sums[0]);
    to->biases[2] = reduce_sum_ints((ints)sums[1]);
    to->biases[0] = to->biases[1] + to->biases[2];
}
#endif

INLINE void pack_block(cpu_input_format format, const float *x, uint8_t *to) {
    if (format == INPUT_INT8) {
        quantize_int8(x, (cpu_int8_block *)to);
        return;
    }
#if USES_INT16_DOTS
    if (format == INPUT_INT8_SPLIT) {
        quantize_int8_split(x, (cpu_int8_block *)to);
        return;
    }
#endif
#ifdef __AVX512BF16__
    if (format == INPUT_BF16) {
        store(to, (floats)_mm512_cvtne2ps_pbh(load(x + LANES), load(x)));
        return;
    }
#endif
    UNROLLED for (int i = 0; i < BLOCK_COLS; i += LANES) store(to + 4 * i, load(x + i));
}

void KERNEL(pack_input)(cpu_input_format format, const float *x, int32_t block_count, uint8_t *to,
                        size_t stride) {
    for (int32_t i = 0; i < block_count; i++, x += BLOCK_COLS, to += stride)
        pack_block(format, x, to);
}

void KERNEL(apply_rmsnorm)(const float *x, int32_t n, const float *weight, float epsilon,
                           float *out) {
    floats even = {}, odd = {};
    for (int32_t i = 0; i < n; i += 2 * LANES) {
        even = multiply_add(load(x + i), load(x + i), even);
        odd = multiply_add(load(x + i + LANES), load(x + i + LANES), odd);
    }
    float factor = 1 / sqrtf(reduce_sum(even + odd) / (float)n + epsilon);
    for (int32_t i = 0; i < n; i += LANES) store(out + i, load(x + i) * factor * load(weight + i));
}

void KERNEL(apply_swiglu)(float *gate, const float *up, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES) {
        floats x = load(gate + i),
               exp_negative = exp2_floats(min_floats(splat(80), x * (float)-M_LOG2E));
        store(gate + i, x / (1 + exp_negative) * load(up + i));
    }
}

void KERNEL(scale_row)(const float *x, int32_t n, float factor, float *out) {
    for (int32_t i = 0; i < n; i += LANES) store(out + i, load(x + i) * factor);
}

void KERNEL(apply_soft_cap)(float *x, int32_t n, float cap) {
    for (int32_t i = 0; i < n; i += LANES) {
        floats exp_2x =
            exp2_floats(min_floats(splat(80), load(x + i) * (2 * (float)M_LOG2E / cap)));
        store(x + i, cap * (exp_2x - 1) / (exp_2x + 1));
    }
}

void KERNEL(store_output)(const float *from, int32_t row_count, float *to, size_t stride,
                          bool overwrites) {
    for (int32_t row = 0; row < row_count; row++, from += PANEL_ROWS, to += stride) {
        UNROLLED for (int i = 0; i < PANEL_ROWS; i += LANES) {
            store(to + i, overwrites ? load(from + i) : load(to + i) + load(from + i));
        }
    }
}

#include "kernels/check/random.h"

#include "base/mem.h"
#include "kernels/batch/sampling.h"
#include "kernels/quantization/half.h"

int32_t check_random_below(uint64_t *state, int32_t n) {
    return (int32_t)(sampling_splitmix64((*state)++) % (uint64_t)n);
}

float check_random_unit(uint64_t *state) {
    uint64_t bits = sampling_splitmix64((*state)++), mask = 0x1fffff;
    return (float)((bits & mask) + (bits >> 21 & mask) + (bits >> 42 & mask)) * 0x1p-20f - 3;
}

static void store_float(uint8_t *to, weight_type type, float value) {
    uint16_t half = type == WEIGHT_F16 ? f16_from_float(value) : bf16_from_float(value);
    memcpy(to, type == WEIGHT_F32 ? (void *)&value : &half, weight_get_bytes(type, 1));
}

static check_weights allocate(weight_type type, int32_t row_count, int32_t column_count,
                              size_t gap) {
    size_t row_bytes = weight_get_bytes(type, column_count) + gap;
    uint8_t *memory = mem_alloc((size_t)row_count, row_bytes);
    return (check_weights){{type, row_count, column_count, row_bytes, memory + 1}, memory};
}

static void fill_bytes(uint64_t *state, check_weights w) {
    size_t n = (size_t)w.view.row_count * w.view.row_bytes;
    for (size_t i = 0; i < n; i++) w.memory[i] = (uint8_t)sampling_splitmix64((*state)++);
}

check_weights check_float_weights(uint64_t *state, weight_type type, int32_t row_count,
                                  int32_t column_count, check_weight_fn *weight) {
    check_weights w = allocate(type, row_count, column_count, 6);
    size_t size = weight_get_bytes(type, 1);
    for (size_t row = 0; row < (size_t)row_count; row++) {
        uint8_t *to = w.memory + 1 + row * w.view.row_bytes;
        for (int32_t i = 0; i < column_count; i++, to += size)
            store_float(to, type, weight(state, i, column_count));
    }
    return w;
}

static float generate_unit_gain_weight(uint64_t *state, int32_t, int32_t column_count) {
    return check_random_unit(state) / sqrtf((float)column_count);
}

static float generate_scale(uint64_t *state, float stddev, int32_t column_count) {
    return (1 + 0.2f * check_random_unit(state)) / stddev / sqrtf((float)column_count);
}

constexpr float FP4_STDDEV = 2.9f;  /* of e2m1 values */
constexpr float NVFP4_STDDEV = 180; /* of the scales that generate_fp4_scale gives */

/* An e4m3 scale from 64 to 352 for NVFP4, else an e8m0 scale. */
static uint8_t generate_fp4_scale(uint64_t *state, bool is_nvfp4, int32_t column_count) {
    if (is_nvfp4) return (uint8_t)(0x68 + check_random_below(state, 20));
    return (uint8_t)(127 + lrintf(log2f(generate_scale(state, FP4_STDDEV, column_count))));
}

static void store_block_scale(uint64_t *state, weight_type type, int32_t column_count, float scale,
                              uint8_t *to) {
    if (type == WEIGHT_MXFP4 || type == WEIGHT_NVFP4) {
        for (int i = 0; i < (type == WEIGHT_NVFP4 ? 4 : 1); i++)
            to[i] = generate_fp4_scale(state, type == WEIGHT_NVFP4, column_count);
    } else if (type == WEIGHT_IQ1_M) {
        for (int i = 0; i < 4; i++)
            to[2 * i + 1] = (uint8_t)((to[2 * i + 1] & 15) | f16_from_float(scale) >> 4 * i << 4);
    } else {
        store_float(to, WEIGHT_F16, scale);
    }
}

/* Any bytes are a valid GGUF block once its float16 scale and minimum are sensible. */
static check_weights generate_blocks(uint64_t *state, weight_type type, int32_t row_count,
                                     int32_t column_count) {
    static const struct {
        size_t scale_offset;
        float stddev; /* of the values at scale 1 */
        float min;    /* that centres them, stored after the scale; or 0 if there is none */
    } blocks[WEIGHT_TYPE_COUNT] = {
        [WEIGHT_Q8_0] = {0, 74},           [WEIGHT_Q4_0] = {0, 4.6f},
        [WEIGHT_Q4_1] = {0, 4.6f, -7.5f},  [WEIGHT_Q5_0] = {0, 9.2f},
        [WEIGHT_Q5_1] = {0, 9.2f, -15.5f}, [WEIGHT_IQ4_NL] = {0, 67},
        [WEIGHT_Q2_K] = {80, 14, 1.5f},    [WEIGHT_Q3_K] = {108, 43},
        [WEIGHT_Q4_K] = {0, 258, 7.5f},    [WEIGHT_Q5_K] = {0, 527, 15.5f},
        [WEIGHT_Q6_K] = {208, 1367},       [WEIGHT_IQ4_XS] = {0, 1240},
        [WEIGHT_IQ3_S] = {0, 140},         [WEIGHT_IQ3_XXS] = {0, 140},
        [WEIGHT_IQ2_S] = {0, 53},          [WEIGHT_IQ2_XS] = {0, 53},
        [WEIGHT_IQ2_XXS] = {0, 53},        [WEIGHT_IQ1_M] = {48, 7.4f},
        [WEIGHT_IQ1_S] = {0, 7.4f},        [WEIGHT_TQ2_0] = {64, 0.8f},
        [WEIGHT_TQ1_0] = {52, 0.8f},       [WEIGHT_MXFP4] = {0, FP4_STDDEV},
        [WEIGHT_NVFP4] = {0, FP4_STDDEV},
    };
    check_weights w = allocate(type, row_count, column_count, 6);
    fill_bytes(state, w);
    for (size_t row = 0; row < (size_t)row_count; row++) {
        for (int32_t col = 0; col < column_count; col += weight_get_block_cols(type)) {
            uint8_t *block = w.memory + 1 + row * w.view.row_bytes + weight_get_bytes(type, col);
            uint8_t *to = block + blocks[type].scale_offset;
            float scale = generate_scale(state, blocks[type].stddev, column_count);
            for (size_t i = 0; type == WEIGHT_TQ2_0 && i < blocks[type].scale_offset; i++)
                block[i] ^= block[i] & block[i] << 1 & 0xaa; /* Code 3 would shift the mean. */
            store_block_scale(state, type, column_count, scale, to);
            if (blocks[type].min != 0) store_float(to + 2, WEIGHT_F16, scale * blocks[type].min);
        }
    }
    if (type == WEIGHT_NVFP4)
        w.view.scales.global_scale = generate_scale(state, FP4_STDDEV * NVFP4_STDDEV, column_count);
    return w;
}

/* The codes, then the scales, then the zero points. The group size depends on column_count, so that
 * a model of several widths has each of a type's layouts. */
static check_weights generate_integer_weights(uint64_t *state, weight_type type, int32_t row_count,
                                              int32_t column_count) {
    bool is_wide = type == WEIGHT_AWQ ? column_count % 128 == 0
                                      : type != WEIGHT_GPTQ && column_count % 512 == 256;
    int32_t group_cols = is_wide ? 128 : 32;
    weight_type scale_type = type == WEIGHT_INT8   ? WEIGHT_F32
                             : type == WEIGHT_INT4 ? WEIGHT_BF16
                                                   : WEIGHT_F16;
    size_t group_count = (size_t)(column_count / group_cols),
           scale_count = (size_t)row_count * group_count;
    size_t scale_bytes = weight_get_bytes(scale_type, 1);
    check_weights w = allocate(type, row_count, column_count,
                               (scale_bytes + (type == WEIGHT_INT8 ? 2 : 1)) * group_count);
    fill_bytes(state, w);
    w.view.row_bytes = weight_get_bytes(type, column_count);
    uint8_t *scales = w.memory + 1 + (size_t)row_count * w.view.row_bytes;
    for (size_t i = 0; i < scale_count; i++) {
        store_float(scales + scale_bytes * i, scale_type,
                    generate_scale(state, type == WEIGHT_INT8 ? 104 : 6.5f, column_count));
    }
    w.view.scales = (weight_scales){scale_type,
                                    scales,
                                    1,
                                    group_cols,
                                    (int32_t)group_count,
                                    scales + scale_bytes * scale_count};
    return w;
}

static check_weights generate_planar_fp4(uint64_t *state, weight_type type, int32_t row_count,
                                         int32_t column_count) {
    bool is_nvfp4 = type == WEIGHT_NVFP4_PLANAR;
    int32_t group_cols = is_nvfp4 ? 16 : 32, group_count = column_count / group_cols;
    check_weights w = allocate(type, row_count, column_count, (size_t)group_count + 1);
    fill_bytes(state, w);
    w.view.row_bytes = weight_get_bytes(type, column_count);
    uint8_t *scales = w.memory + 1 + (size_t)row_count * w.view.row_bytes;
    for (size_t i = 0; i < (size_t)row_count * (size_t)group_count; i++)
        scales[i] = generate_fp4_scale(state, is_nvfp4, column_count);
    w.view.scales = (weight_scales){
        .data = scales,
        .group_rows = 1,
        .group_cols = group_cols,
        .column_count = group_count,
        .global_scale = generate_scale(state, FP4_STDDEV * NVFP4_STDDEV, column_count)};
    return w;
}

check_weights check_unit_weights(uint64_t *state, weight_type type, int32_t row_count,
                                 int32_t column_count) {
    bool has_zeros =
        type == WEIGHT_AWQ || type == WEIGHT_GPTQ || type == WEIGHT_INT4 || type == WEIGHT_INT8;
    if (column_count % weight_get_block_cols(type) || (has_zeros && row_count % 8)) {
        return generate_blocks(state, WEIGHT_Q5_0, row_count, column_count);
    }
    if (has_zeros) return generate_integer_weights(state, type, row_count, column_count);
    if (type == WEIGHT_MXFP4_PLANAR || type == WEIGHT_NVFP4_PLANAR)
        return generate_planar_fp4(state, type, row_count, column_count);
    if (type == WEIGHT_FP8) {
        check_weights w = check_float_weights(state, WEIGHT_BF16, row_count, column_count,
                                              generate_unit_gain_weight);
        w.view = weight_make_quantized_view(&w.view, type);
        return w;
    }
    if (weight_get_block_cols(type) > 1)
        return generate_blocks(state, type, row_count, column_count);
    return check_float_weights(state, type, row_count, column_count, generate_unit_gain_weight);
}

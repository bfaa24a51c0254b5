#include "checkpoint/random_weights.h"

#include <math.h>

#include "kernels/batch/sampling.h"
#include "kernels/quantization/half.h"

/* Rows are overlapping windows of one random sequence, ROW_STRIDE elements apart. Shifted windows
 * are uncorrelated, and only about a thousandth of the matrix has to be generated. */
constexpr int ROW_STRIDE = 5;

static void append_float(bytes *storage, weight_type type, float value) {
    uint16_t half = type == WEIGHT_F16 ? f16_from_float(value) : bf16_from_float(value);
    bytes_append(storage, type == WEIGHT_F32 ? (void *)&value : &half, weight_get_bytes(type, 1));
}

/* A byte of codes whose values are finite and have a mean near 0. */
static uint8_t sample_codes(weight_type type, uint64_t *state) {
    uint64_t bits = sampling_splitmix64((*state)++);
    if (type == WEIGHT_FP8) return fp8_from_float((float)(bits % 257) - 128);
    if (type == WEIGHT_INT4) return (uint8_t)((1 + bits % 15) | (1 + bits / 15 % 15) << 4);
    return (uint8_t)bits;
}

/* All rows share one row of equal scales, which follows the codes. */
static void fill_quantized(uint64_t state, weight_view *w, bytes *storage) {
    if (w->type == WEIGHT_AWQ || w->type == WEIGHT_GPTQ) w->type = WEIGHT_INT4;
    size_t code_bytes =
        (size_t)w->row_count * ROW_STRIDE + weight_get_bytes(w->type, w->column_count);
    for (size_t i = 0; i < code_bytes; i++)
        bytes_append(storage, &(uint8_t){sample_codes(w->type, &state)}, 1);
    bool is_fp4 = w->type == WEIGHT_NVFP4_PLANAR || w->type == WEIGHT_MXFP4_PLANAR;
    float code_rms = is_fp4 ? 2.9f : w->type == WEIGHT_INT4 ? 4.3f : 74;
    float scale = 1 / (code_rms * sqrtf((float)w->column_count));
    uint8_t fp4_scale =
        w->type == WEIGHT_NVFP4_PLANAR ? fp8_from_float(1) : (uint8_t)(127 + lrintf(log2f(scale)));
    for (int32_t i = 0; i < w->scales.column_count; i++) {
        if (is_fp4)
            bytes_append(storage, &fp4_scale, 1);
        else
            append_float(storage, w->scales.type, scale);
    }
    w->data = (const uint8_t *)storage->data;
    w->row_bytes = ROW_STRIDE;
    w->scales.data = w->data + code_bytes;
    w->scales.group_rows = w->row_count;
    w->scales.global_scale = scale;
}

void random_weights_fill(const char *name, weight_view *w, bytes *storage) {
    uint64_t state = 0;
    for (const char *c = name; *c; c++) state = sampling_splitmix64(state + (uint8_t)*c);
    bool is_norm = strstr(name, "norm") != nullptr;
    float mean = is_norm ? 1 : 0, half_range = is_norm ? 0.1f : sqrtf(3 / (float)w->column_count);

    bytes_truncate(storage, 0);
    if (weight_get_block_cols(w->type) > 1) {
        fill_quantized(state, w, storage);
        return;
    }
    size_t n = (size_t)w->row_count * ROW_STRIDE + (size_t)w->column_count;
    for (size_t i = 0; i < n; i++) {
        float value =
            mean + half_range * ((float)(sampling_splitmix64(state++) >> 40) * 0x1p-23f - 1);
        append_float(storage, w->type, value);
    }
    w->data = (const uint8_t *)storage->data;
    w->row_bytes = weight_get_bytes(w->type, ROW_STRIDE);
}

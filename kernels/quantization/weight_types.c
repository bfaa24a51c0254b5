#include "kernels/quantization/weight_types.h"

#include "base/mem.h"

static const int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

/* In the tables below, bit 3 of a code is the sign; for IQ1, it is the sign of the 1/8 offset. */
static const int8_t fp4_values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const int8_t iq3_s_values[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                        -1, -3, -5, -7, -9, -11, -13, -15};
static const int8_t iq3_xxs_values[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                          -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t iq2_values[16] = {8, 25, 43, [8] = -8, -25, -43};
static const int8_t iq1_values[16] = {-7, 1, 9, [8] = -9, -1, 7};

#define FLOAT_LAYOUT(bits) {WEIGHT_LAYOUT_FLOAT, bits, 0, 1}
#define BLOCK_LAYOUT(bits, zero_code, ...) {WEIGHT_LAYOUT_BLOCK, bits, zero_code, 32, __VA_ARGS__}
#define SUPER_BLOCK_LAYOUT(...) {WEIGHT_LAYOUT_SUPER_BLOCK, __VA_ARGS__}
#define FLOAT_SUB_SCALE_LAYOUT(table)                                                              \
    SUPER_BLOCK_LAYOUT(4, 0, 16, .value_table = (table), .scale_type = WEIGHT_SCALE_F32,           \
                       .has_float_sub_scales = true)
#define MXFP4_LAYOUT BLOCK_LAYOUT(4, 0, .value_table = fp4_values, .scale_type = WEIGHT_SCALE_BF16)

static const struct {
    const char *name;
    int32_t block_cols, block_bytes;
    weight_layout layout;
} types[WEIGHT_TYPE_COUNT] = {
    [WEIGHT_BF16] = {"BF16", 1, 2, FLOAT_LAYOUT(16)},
    [WEIGHT_F16] = {"F16", 1, 2, FLOAT_LAYOUT(16)},
    [WEIGHT_F32] = {"F32", 1, 4, FLOAT_LAYOUT(32)},
    [WEIGHT_Q8_0] = {"Q8_0", 32, 34, BLOCK_LAYOUT(8, 128, .has_mins = false)},
    [WEIGHT_Q4_0] = {"Q4_0", 32, 18, BLOCK_LAYOUT(4, 8, .has_mins = false)},
    [WEIGHT_Q4_1] = {"Q4_1", 32, 20, BLOCK_LAYOUT(4, 0, .has_mins = true)},
    [WEIGHT_Q5_0] = {"Q5_0", 32, 22, BLOCK_LAYOUT(5, 16, .has_mins = false)},
    [WEIGHT_Q5_1] = {"Q5_1", 32, 24, BLOCK_LAYOUT(5, 0, .has_mins = true)},
    [WEIGHT_IQ4_NL] = {"IQ4_NL", 32, 18, BLOCK_LAYOUT(4, 0, .value_table = iq4_values)},
    [WEIGHT_Q2_K] = {"Q2_K", 256, 84, SUPER_BLOCK_LAYOUT(2, 0, 16, .has_mins = true)},
    [WEIGHT_Q3_K] = {"Q3_K", 256, 110, SUPER_BLOCK_LAYOUT(3, 4, 16)},
    [WEIGHT_Q4_K] = {"Q4_K", 256, 144, SUPER_BLOCK_LAYOUT(4, 0, 32, .has_mins = true)},
    [WEIGHT_Q5_K] = {"Q5_K", 256, 176, SUPER_BLOCK_LAYOUT(5, 0, 32, .has_mins = true)},
    [WEIGHT_Q6_K] = {"Q6_K", 256, 210, SUPER_BLOCK_LAYOUT(6, 32, 16)},
    [WEIGHT_IQ4_XS] = {"IQ4_XS", 256, 136, SUPER_BLOCK_LAYOUT(4, 0, 32, .value_table = iq4_values)},
    [WEIGHT_IQ3_S] = {"IQ3_S", 256, 110, SUPER_BLOCK_LAYOUT(4, 0, 32, .value_table = iq3_s_values)},
    [WEIGHT_IQ3_XXS] = {"IQ3_XXS", 256, 98, FLOAT_SUB_SCALE_LAYOUT(iq3_xxs_values)},
    [WEIGHT_IQ2_S] = {"IQ2_S", 256, 82, FLOAT_SUB_SCALE_LAYOUT(iq2_values)},
    [WEIGHT_IQ2_XS] = {"IQ2_XS", 256, 74, FLOAT_SUB_SCALE_LAYOUT(iq2_values)},
    [WEIGHT_IQ2_XXS] = {"IQ2_XXS", 256, 66, FLOAT_SUB_SCALE_LAYOUT(iq2_values)},
    [WEIGHT_IQ1_M] = {"IQ1_M", 256, 56, FLOAT_SUB_SCALE_LAYOUT(iq1_values)},
    [WEIGHT_IQ1_S] = {"IQ1_S", 256, 50, FLOAT_SUB_SCALE_LAYOUT(iq1_values)},
    [WEIGHT_TQ2_0] = {"TQ2_0", 256, 66, SUPER_BLOCK_LAYOUT(2, 0, 16, .has_mins = true)},
    [WEIGHT_TQ1_0] = {"TQ1_0", 256, 54, SUPER_BLOCK_LAYOUT(2, 0, 16, .has_mins = true)},
    [WEIGHT_MXFP4] = {"MXFP4", 32, 17, MXFP4_LAYOUT},
    [WEIGHT_NVFP4] = {"NVFP4", 64, 36, FLOAT_SUB_SCALE_LAYOUT(fp4_values)},
    [WEIGHT_AWQ] = {"AWQ", 32, 16, BLOCK_LAYOUT(4, 0, .has_zeros = true)},
    [WEIGHT_GPTQ] = {"GPTQ", 32, 16, BLOCK_LAYOUT(4, 0, .has_zeros = true)},
    [WEIGHT_FP8] = {"FP8", 32, 32, {WEIGHT_LAYOUT_FP8, 8, 0, 128, .scale_type = WEIGHT_SCALE_F32}},
    [WEIGHT_INT4] = {"INT4", 32, 16, BLOCK_LAYOUT(4, 0, .has_zeros = true)},
    [WEIGHT_INT8] = {"INT8", 32, 32,
                     BLOCK_LAYOUT(8, 128, .has_zeros = true, .scale_type = WEIGHT_SCALE_F32)},
    [WEIGHT_MXFP4_PLANAR] = {"MXFP4_PLANAR", 32, 16, MXFP4_LAYOUT},
    [WEIGHT_NVFP4_PLANAR] = {"NVFP4_PLANAR", 32, 16, FLOAT_SUB_SCALE_LAYOUT(fp4_values)},
};

const char *weight_get_type_name(weight_type type) {
    return types[type].name;
}

int32_t weight_get_block_cols(weight_type type) {
    return types[type].block_cols;
}

size_t weight_get_bytes(weight_type type, int32_t n) {
    return (size_t)(n / types[type].block_cols) * (size_t)types[type].block_bytes;
}

const weight_layout *weight_type_get_layout(weight_type type) {
    return &types[type].layout;
}

bool weight_type_is_float(weight_type type) {
    return types[type].layout.kind == WEIGHT_LAYOUT_FLOAT;
}

bool weight_type_is_planar(weight_type type) {
    return type >= WEIGHT_AWQ;
}

size_t weight_get_stored_bytes(const weight_view *w) {
    weight_type type = w->is_converted ? w->stored_type : w->type;
    size_t byte_count = (size_t)w->row_count * weight_get_bytes(type, w->column_count);
    if (!weight_type_is_planar(type)) return byte_count;
    size_t scale_bytes = types[type].layout.value_table ? 1 : weight_get_bytes(w->scales.type, 1);
    return byte_count + scale_bytes * (size_t)CEIL_DIV(w->row_count, MAX(w->scales.group_rows, 1)) *
                            (size_t)CEIL_DIV(w->column_count, w->scales.group_cols);
}

weight_layout weight_get_layout(const weight_view *w) {
    weight_layout layout = types[w->type].layout;
    if (!layout.has_zeros) return layout;
    int32_t divisor_bits = w->scales.group_cols | w->first_col | w->column_count | 128;
    int32_t group_cols =
        divisor_bits & -divisor_bits; /* the largest power of two that divides each */
    /* Select the smallest layout that represents the stored scales exactly. */
    if (layout.bits == 4 && w->scales.type != WEIGHT_F16) {
        if (group_cols == 128)
            layout.scale_type = WEIGHT_SCALE_F32;
        else if (w->scales.type == WEIGHT_BF16)
            layout.scale_type = WEIGHT_SCALE_BF16;
        else
            layout = types[WEIGHT_INT8].layout;
    }
    layout.group_cols = group_cols;
    return layout;
}

int32_t weight_get_stored_row(const weight_view *w, int32_t row) {
    if (w->row_indices) row = w->row_indices[row];
    if (!w->interleaved_rows) return row;
    int32_t i = row % w->interleaved_rows, half = w->interleaved_rows / 2;
    return row - i + 2 * (i % half) + i / half;
}

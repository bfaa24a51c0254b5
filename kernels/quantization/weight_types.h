/* weight_types.h: the weight types, the view of a stored matrix, and the layouts it is read in. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "kernels/portable.h"

C_LINKAGE_BEGIN

typedef enum {
    WEIGHT_BF16,
    WEIGHT_F16,
    WEIGHT_F32,
    /* GGUF block types */
    WEIGHT_Q8_0,
    WEIGHT_Q4_0,
    WEIGHT_Q4_1,
    WEIGHT_Q5_0,
    WEIGHT_Q5_1,
    WEIGHT_IQ4_NL,
    WEIGHT_Q2_K,
    WEIGHT_Q3_K,
    WEIGHT_Q4_K,
    WEIGHT_Q5_K,
    WEIGHT_Q6_K,
    WEIGHT_IQ4_XS,
    WEIGHT_IQ3_S,
    WEIGHT_IQ3_XXS,
    WEIGHT_IQ2_S,
    WEIGHT_IQ2_XS,
    WEIGHT_IQ2_XXS,
    WEIGHT_IQ1_M,
    WEIGHT_IQ1_S,
    WEIGHT_TQ2_0,
    WEIGHT_TQ1_0,
    WEIGHT_MXFP4,
    WEIGHT_NVFP4,
    /* Planar types, whose scales are in separate tensors */
    WEIGHT_AWQ,
    WEIGHT_GPTQ,
    /* Planar types with row-major codes; the first of two 4-bit codes is in the low nibble */
    WEIGHT_FP8,
    WEIGHT_INT4,
    WEIGHT_INT8,
    WEIGHT_MXFP4_PLANAR,
    WEIGHT_NVFP4_PLANAR,
    WEIGHT_TYPE_COUNT,
} weight_type;

typedef enum {
    WEIGHT_ZEROS_PACKED, /* unsigned, of the codes' width; consecutive rows share a word */
    WEIGHT_ZEROS_PACKED_MINUS_ONE, /* as in GPTQ's first format */
    WEIGHT_ZEROS_INT8,             /* signed, relative to the middle code; shaped as the scales */
} weight_zeros_format;

/* Scales are [column groups, row_count] for AWQ and GPTQ, else [row groups, column groups]. */
typedef struct {
    weight_type type; /* a float type; unused for MXFP4's e8m0 and NVFP4's e4m3 bytes */
    const uint8_t *data;
    int32_t group_rows, group_cols; /* weights per scale; AWQ and GPTQ ignore group_rows */
    int32_t column_count;           /* column groups */
    const uint8_t *zeros;           /* zero points; nullptr for symmetric INT4 and INT8 */
    weight_zeros_format zeros_format;
    bool has_signed_codes; /* INT8: two's complement instead of quantized value + 128 */
    float global_scale;    /* NVFP4 (GGUF or planar): multiplies every weight */
} weight_scales;

/* [row_count outputs, column_count inputs]. The pointers are borrowed and may be unaligned. */
typedef struct {
    weight_type type;
    int32_t row_count, column_count;

    /* Storage details, which readers access only through the functions below. For a plain matrix,
     * the view's creator sets only row_bytes and data. */
    size_t row_bytes; /* row stride; rows may overlap */
    const uint8_t *data;
    int32_t first_col;
    /* [row_count] indices into the stored_row_count rows; nullptr selects all */
    const int32_t *row_indices;
    int32_t stored_row_count;
    /* If not 0: in each group of this many rows, row h * interleaved_rows / 2 + i is stored at
     * index 2i + h. */
    int32_t interleaved_rows;
    bool is_converted; /* from stored_type, as it is read */
    weight_type stored_type;
    weight_scales scales;
} weight_view;

/* The dequantization formula, in float32, for column c of an unpacked_block. q is the result of
 * weight_get_quantized_value. */
typedef enum {
    WEIGHT_LAYOUT_FLOAT, /* not quantized: use weight_get_row */
    /* scales[c / 32] * (q - zeros[c / 32]) - mins[c / 32]; column_count is a multiple of 32 */
    WEIGHT_LAYOUT_BLOCK,
    /* With g = c / group_cols: scales[0] * sub_scales[g] * q - mins[0] * sub_mins[g]; column_count
     * is a multiple of 32 */
    WEIGHT_LAYOUT_SUPER_BLOCK,
    /* fp8_to_float(code) * scales[c / 128 * 4]; column_count is a multiple of 32 */
    WEIGHT_LAYOUT_FP8,
} weight_layout_kind;

typedef enum { WEIGHT_SCALE_F16, WEIGHT_SCALE_BF16, WEIGHT_SCALE_F32 } weight_scale_type;

/* kind         types             bits  zero_code group_cols  scales    other properties
 * BLOCK        Q8_0 Q5_0 Q4_0    8 5 4 128 16 8  32          F16
 *              Q5_1 Q4_1         5 4   0         32          F16       has_mins
 *              IQ4_NL MXFP4      4     0         32          F16 BF16  value_table
 *              AWQ GPTQ INT4     4     0         32, 64, 128 F16       has_zeros
 *                                4     0         32, 64      BF16      has_zeros
 *                                4     0         128         F32       has_zeros
 *              INT8, other INT4  8     128       32, 64, 128 F32       has_zeros
 * SUPER_BLOCK  Q5_K Q4_K         5 4   0         32          F16       has_mins; sub_scales 0..63
 *              Q2_K TQ*          2     0         16          F16       has_mins; sub_scales 0..15
 *              Q6_K Q3_K         6 3   32 4      16          F16       signed sub_scales
 *              IQ4_XS IQ3_S      4     0         32          F16       value_table;
 *                                                                      signed sub_scales
 *              NVFP4, other IQ*  4     0         16          F32       value_table;
 *                                                                      has_float_sub_scales
 * FP8          FP8               8     0         128         F32 */
typedef struct {
    weight_layout_kind kind;
    int32_t bits;      /* per code */
    int32_t zero_code; /* the code whose quantized value is 0 */
    /* BLOCK: if above 32, unpacked_block repeats each scale and zero point */
    int32_t group_cols;
    bool has_mins, has_zeros;  /* if false, those fields of unpacked_block are 0 */
    const int8_t *value_table; /* [16] quantized value of each code, or nullptr */
    weight_scale_type scale_type;
    /* Each sub-scale is the float16 whose bits are byte << WEIGHT_SUB_SCALE_SHIFT. */
    bool has_float_sub_scales;
} weight_layout;

/* A float sub-scale has 4 exponent and 4 mantissa bits, which represent x / 256 exactly for any
 * e4m3 magnitude x and any integer x up to 31. */
constexpr int WEIGHT_SUB_SCALE_SHIFT = 6;
constexpr int WEIGHT_SUPER_BLOCK_COLS = 256;

/* One super-block (256 columns) of one row, with one byte per code. Scales and mins beyond the
 * row's end are 0. */
typedef struct {
    uint8_t codes[WEIGHT_SUPER_BLOCK_COLS]; /* each below 1 << bits */
    uint16_t scales[8], mins[8];            /* float16 */
    float float_scales[8]; /* replace `scales` unless scale_type is WEIGHT_SCALE_F16 */
    int8_t sub_scales[16];
    uint8_t sub_mins[16];
    int8_t zeros[8];
} unpacked_block;

HOST_DEVICE int32_t weight_get_quantized_value(const weight_layout *layout, uint8_t code) {
    return layout->value_table ? layout->value_table[code] : code - layout->zero_code;
}

const char *weight_get_type_name(weight_type type);
/* Columns per stored block; a row is a whole number of blocks. */
int32_t weight_get_block_cols(weight_type type);
/* Checkpoint bytes of n consecutive weights of a row, excluding separately stored scales. */
size_t weight_get_bytes(weight_type type, int32_t n);
/* Checkpoint bytes of the whole matrix, including scales and excluding zero points. */
size_t weight_get_stored_bytes(const weight_view *w);
weight_layout weight_get_layout(const weight_view *w); /* Does not read w->data. */
/* The index in w->data of the view's row `row`. */
int32_t weight_get_stored_row(const weight_view *w, int32_t row);
/* The layout of `type`, before weight_get_layout adapts it to the scales of a view. */
const weight_layout *weight_type_get_layout(weight_type type);
bool weight_type_is_float(weight_type type);
bool weight_type_is_planar(weight_type type);

C_LINKAGE_END

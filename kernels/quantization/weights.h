/* weights.h: a view of a weight matrix in its checkpoint format, which backends repack into their
 * own layout.
 *
 * A backend never decodes the file's blocks. It reads 16- and 32-bit floats with weight_get_row,
 * and every other type with weight_read_blocks, in one of three lossless layouts. A code is the
 * unsigned bit field stored for a weight; its quantized value is the signed integer that the scales
 * multiply. All functions are thread-safe. */
#pragma once
#include "kernels/quantization/weight_types.h"

C_LINKAGE_BEGIN

/* For WEIGHT_LAYOUT_FLOAT: the row's column_count values. Rows may be in any order in memory. */
const uint8_t *weight_get_row(const weight_view *w, int32_t row);
/* For quantized layouts: out[i] = super-block `index` of row first_row + i. AWQ and GPTQ are
 * column-major, so use a row_count of at least 16 for speed. */
void weight_read_blocks(const weight_view *w, int32_t first_row, int32_t row_count, int32_t index,
                        unpacked_block *out);
/* Dequantizes the first n columns of `block` exactly. */
void weight_dequantize_block(const weight_layout *layout, const unpacked_block *block, int32_t n,
                             float *out);
/* Converts one row of any type to float32 exactly. */
void weight_read_row(const weight_view *w, int32_t row, float *out);

/* A view of columns [first, first + n). For quantized types, `first` and n are multiples of 32. A
 * slice that splits a scale group is requantized to Q8_0; this happens to a draft's `fc` matrix in
 * a K-quant type if 256 does not divide the slice width. */
weight_view weight_slice_columns(const weight_view *w, int32_t first, int32_t n);
/* A view whose row i is row rows[i] of w. It borrows `rows`. w must not itself be a row
 * selection. */
weight_view weight_select_rows(const weight_view *w, const int32_t *rows, int32_t n);
/* A view that quantizes w to `type` (Q8_0, Q4_0 or FP8) on read. Returns w unchanged if
 * column_count is not a multiple of 32, or if w has no more bits per weight than `type`. */
weight_view weight_make_quantized_view(const weight_view *w, weight_type type);

C_LINKAGE_END

/* matrix.h: the CPU backend's packed weight layout, which is the same for every ISA.
 *
 * A matrix is divided into panels of 32 rows. A panel's rows are interleaved, so each vector lane
 * is one output: inputs are broadcast, there is no horizontal reduction, and an output accumulates
 * its columns in the same order for any number of input rows (batch invariance).
 *
 * A panel is a series of blocks of 32 columns; blocks_per_header consecutive blocks share a header
 * of scales. A block consists of lines, each holding one 32-bit word per row.
 *
 * A core reads several sequential streams faster than one, by up to a third on Zen 3. So a block is
 * divided into one slice per stream: a line of codes, or a quarter of the floats. The layout is
 * [stream][panel][block], followed by the headers as [panel][header]. */
#pragma once
#include "kernels/quantization/weights.h"

constexpr int PANEL_ROWS = 32;
constexpr int BLOCK_COLS = 32; /* columns per weight block and per packed input block */
constexpr int LINE_BYTES = 4 * PANEL_ROWS;
constexpr int FP8_BLOCKS_PER_HEADER = 4;
constexpr int FLOAT_STREAM_COUNT = 4;
constexpr int FLOAT_SLICE_COLS = BLOCK_COLS / FLOAT_STREAM_COUNT;

/* Floats have no header, except FP8's float32 scale[row]. BF16 is [column pair][row][2]; F16, F32
 * and FP8 are [column][row].
 *
 * Integer codes are in groups of 4 columns, a byte each, so 8 words make a row of a block. Codes of
 * fewer than 8 bits are split into a low and a high plane, and a line of a plane that is w bits
 * wide packs 8 / w consecutive words. Their header is
 *   scale[row], of the layout's scale_type
 *   float16 min[row]                                   if has_mins
 *   int8 zero[row]                                     if has_zeros
 *   int8 sub_scale[group][row]                         for super-block layouts
 *   uint8 sub_min[group][row]                          for those with mins; with 2-bit codes it is
 *                                                      the high nibble of sub_scale instead */
typedef struct {
    weight_type type;
    weight_layout layout;
    int32_t row_count, column_count;
    int32_t panel_count, block_count; /* The last of each is padded with zeros. */
    int32_t blocks_per_header, header_count;
    int32_t stream_count;
    size_t header_bytes, slice_bytes, stream_bytes, byte_count;
    uint8_t *data;
} cpu_matrix;

/* Sets every field except `data`, which must point to byte_count zeroed bytes, 64-byte aligned. */
cpu_matrix cpu_matrix_compute_layout(const weight_view *w);
void cpu_matrix_pack(const cpu_matrix *m, const weight_view *w, int32_t panel);
/* Dequantizes one row exactly. */
void cpu_matrix_read_row(const cpu_matrix *m, int32_t row, float *out);

/* The block's slice in stream 0; its other slices follow at intervals of stream_bytes. */
static inline uint8_t *cpu_matrix_get_block(const cpu_matrix *m, int32_t panel, int32_t block) {
    return m->data + ((size_t)panel * m->block_count + block) * m->slice_bytes;
}

static inline uint8_t *cpu_matrix_get_headers(const cpu_matrix *m, int32_t panel) {
    return m->data + m->stream_count * m->stream_bytes +
           (size_t)panel * m->header_count * m->header_bytes;
}

static inline bool cpu_matrix_has_codes(const cpu_matrix *m) {
    return m->layout.kind == WEIGHT_LAYOUT_BLOCK || m->layout.kind == WEIGHT_LAYOUT_SUPER_BLOCK;
}

static inline int cpu_get_low_plane_bits(int bits) {
    return bits == 8 ? 8 : bits >= 4 ? 4 : 2;
}

static inline int cpu_get_scale_bytes(weight_scale_type scale_type) {
    return scale_type == WEIGHT_SCALE_F32 ? 4 : 2;
}

/* Byte offsets in the header of integer codes. Mins occur only with float16 scales. */
constexpr int HEADER_MINS_OFFSET = 2 * PANEL_ROWS;

/* Also the offset of the zero points, which no super-block layout has. */
static inline int cpu_get_sub_scales_offset(weight_scale_type scale_type, bool has_mins) {
    return (cpu_get_scale_bytes(scale_type) + 2 * has_mins) * PANEL_ROWS;
}

static inline int cpu_get_sub_mins_offset(int group_cols) {
    return cpu_get_sub_scales_offset(WEIGHT_SCALE_F16, true) +
           WEIGHT_SUPER_BLOCK_COLS / group_cols * PANEL_ROWS;
}

#include "kernels/cpu/matrix.h"

#include "base/mem.h"
#include "kernels/quantization/half.h"

constexpr int BLOCKS_PER_SUPER_BLOCK = WEIGHT_SUPER_BLOCK_COLS / BLOCK_COLS;
/* Padding between streams. Codes and headers form up to nine, which must not all map to one set of
 * an 8-way cache. */
constexpr int STREAM_GAP_BYTES = 192;
#define TEMPLATE [[gnu::always_inline]] static inline

static bool packs_sub_min_with_scale(const weight_layout *layout) {
    return layout->bits == 2;
}

static size_t get_header_bytes(const weight_layout *layout) {
    if (layout->kind == WEIGHT_LAYOUT_FP8) return PANEL_ROWS * sizeof(float);
    size_t byte_count = (size_t)cpu_get_sub_scales_offset(layout->scale_type, layout->has_mins);
    if (layout->kind == WEIGHT_LAYOUT_BLOCK)
        return byte_count + (layout->has_zeros ? PANEL_ROWS : 0);
    size_t array_count = 1 + (layout->has_mins && !packs_sub_min_with_scale(layout));
    return byte_count +
           array_count * PANEL_ROWS * WEIGHT_SUPER_BLOCK_COLS / (size_t)layout->group_cols;
}

cpu_matrix cpu_matrix_compute_layout(const weight_view *w) {
    cpu_matrix m = {w->type,
                    weight_get_layout(w),
                    w->row_count,
                    w->column_count,
                    CEIL_DIV(w->row_count, PANEL_ROWS),
                    CEIL_DIV(w->column_count, BLOCK_COLS)};
    if (m.layout.kind == WEIGHT_LAYOUT_FLOAT) {
        m.blocks_per_header = m.block_count;
    } else {
        bool is_super_block = m.layout.kind == WEIGHT_LAYOUT_SUPER_BLOCK;
        m.blocks_per_header =
            is_super_block ? BLOCKS_PER_SUPER_BLOCK : m.layout.group_cols / BLOCK_COLS;
        m.header_bytes = get_header_bytes(&m.layout);
    }
    size_t block_bytes = m.header_bytes ? (size_t)m.layout.bits * LINE_BYTES
                                        : PANEL_ROWS * weight_get_bytes(w->type, BLOCK_COLS);
    m.header_count = CEIL_DIV(m.block_count, m.blocks_per_header);
    m.stream_count = cpu_matrix_has_codes(&m) ? m.layout.bits : FLOAT_STREAM_COUNT;
    m.slice_bytes = block_bytes / (size_t)m.stream_count;
    m.stream_bytes = (size_t)m.panel_count * m.block_count * m.slice_bytes;
    if (cpu_matrix_has_codes(&m)) m.stream_bytes += STREAM_GAP_BYTES;
    m.byte_count =
        m.stream_count * m.stream_bytes + (size_t)m.panel_count * m.header_count * m.header_bytes;
    m.byte_count = ROUND_UP(m.byte_count, 64);
    return m;
}

/* Packing and unpacking share one traversal of the layout; copy_mode selects the direction. */
typedef enum { PACK, UNPACK } copy_mode;

TEMPLATE void copy_bytes(copy_mode mode, uint8_t *packed, void *plain, size_t byte_count) {
    memcpy(mode == PACK ? packed : plain, mode == PACK ? plain : packed, byte_count);
}

/* Copies bits [shift, shift + width) of a row's 32 codes. UNPACK ORs them into `words`. */
TEMPLATE void copy_plane(copy_mode mode, int width, int shift, uint8_t *lines, size_t stream_stride,
                         uint32_t *words) {
    uint32_t mask = 0x01010101U * ((1U << width) - 1);
#pragma GCC unroll 8
    for (int line = 0; line < width; line++) {
        uint32_t word = 0, *codes = words + line * (8 / width);
        if (mode == UNPACK) memcpy(&word, lines + line * stream_stride, sizeof word);
#pragma GCC unroll 8
        for (int i = 0; i < 8 / width; i++) {
            if (mode == PACK) word |= (codes[i] >> shift & mask) << i * width;
            if (mode == UNPACK) codes[i] |= (word >> i * width & mask) << shift;
        }
        if (mode == PACK) memcpy(lines + line * stream_stride, &word, sizeof word);
    }
}

TEMPLATE void copy_codes(copy_mode mode, int bits, uint8_t *lines, size_t stream_stride,
                         uint8_t *codes) {
    uint32_t words[BLOCK_COLS / 4] = {};
    int low = cpu_get_low_plane_bits(bits);
    if (mode == PACK) memcpy(words, codes, sizeof words);
    copy_plane(mode, low, 0, lines, stream_stride, words);
    if (bits > low)
        copy_plane(mode, bits - low, low, lines + low * stream_stride, stream_stride, words);
    if (mode == UNPACK) memcpy(codes, words, sizeof words);
}

TEMPLATE void copy_block(copy_mode mode, const weight_layout *layout, uint8_t *block,
                         size_t stream_stride, int32_t lane, uint8_t *codes) {
    if (layout->kind == WEIGHT_LAYOUT_FP8) {
        for (size_t i = 0; i < BLOCK_COLS; i++) {
            uint8_t *slice = block + i / FLOAT_SLICE_COLS * stream_stride;
            copy_bytes(mode, slice + i % FLOAT_SLICE_COLS * PANEL_ROWS + lane, codes + i, 1);
        }
        return;
    }
    switch (layout->bits) {
    case 2: copy_codes(mode, 2, block + 4 * lane, stream_stride, codes); break;
    case 3: copy_codes(mode, 3, block + 4 * lane, stream_stride, codes); break;
    case 4: copy_codes(mode, 4, block + 4 * lane, stream_stride, codes); break;
    case 5: copy_codes(mode, 5, block + 4 * lane, stream_stride, codes); break;
    case 6: copy_codes(mode, 6, block + 4 * lane, stream_stride, codes); break;
    default: copy_codes(mode, 8, block + 4 * lane, stream_stride, codes); break;
    }
}

TEMPLATE void copy_sub_scales(copy_mode mode, const weight_layout *layout, uint8_t *header,
                              int32_t lane, unpacked_block *unpacked) {
    uint8_t *sub_scales =
        header + cpu_get_sub_scales_offset(layout->scale_type, layout->has_mins) + lane;
    uint8_t *sub_mins = header + cpu_get_sub_mins_offset(layout->group_cols) + lane;
    for (int g = 0, n = WEIGHT_SUPER_BLOCK_COLS / layout->group_cols; g < n; g++) {
        uint8_t *sub_scale = sub_scales + g * PANEL_ROWS;
        if (!packs_sub_min_with_scale(layout)) {
            copy_bytes(mode, sub_scale, &unpacked->sub_scales[g], 1);
            if (layout->has_mins)
                copy_bytes(mode, sub_mins + g * PANEL_ROWS, &unpacked->sub_mins[g], 1);
        } else if (mode == PACK) {
            *sub_scale = (uint8_t)(unpacked->sub_scales[g] | unpacked->sub_mins[g] << 4);
        } else {
            unpacked->sub_scales[g] = (int8_t)(*sub_scale & 15);
            unpacked->sub_mins[g] = *sub_scale >> 4;
        }
    }
}

/* Copies the scales of block i of a super-block. */
TEMPLATE void copy_header(copy_mode mode, const weight_layout *layout, uint8_t *header,
                          int32_t lane, unpacked_block *unpacked, int i) {
    if (layout->scale_type == WEIGHT_SCALE_F32) {
        copy_bytes(mode, header + 4 * lane, &unpacked->float_scales[i], 4);
    } else if (layout->scale_type == WEIGHT_SCALE_BF16) {
        uint16_t scale = bf16_from_float(unpacked->float_scales[i]);
        copy_bytes(mode, header + 2 * lane, &scale, 2);
        unpacked->float_scales[i] = bf16_to_float(scale);
    } else {
        copy_bytes(mode, header + 2 * lane, &unpacked->scales[i], 2);
    }
    if (layout->has_mins)
        copy_bytes(mode, header + HEADER_MINS_OFFSET + 2 * lane, &unpacked->mins[i], 2);
    if (layout->has_zeros)
        copy_bytes(mode, header + cpu_get_sub_scales_offset(layout->scale_type, false) + lane,
                   &unpacked->zeros[i], 1);
    if (layout->kind == WEIGHT_LAYOUT_SUPER_BLOCK)
        copy_sub_scales(mode, layout, header, lane, unpacked);
}

/* Copies super-block `index` for each of n consecutive rows of a panel. */
TEMPLATE void copy_super_blocks(copy_mode mode, const cpu_matrix *m, int32_t first_row, int32_t n,
                                int32_t index, unpacked_block *unpacked_rows) {
    weight_layout layout = m->layout;
    int32_t panel = first_row / PANEL_ROWS;
    size_t stream_bytes = m->stream_bytes;
    for (int32_t i = 0;
         i < MIN(BLOCKS_PER_SUPER_BLOCK, m->block_count - index * BLOCKS_PER_SUPER_BLOCK); i++) {
        int32_t block_index = index * BLOCKS_PER_SUPER_BLOCK + i,
                block_in_header = i % m->blocks_per_header;
        uint8_t *header =
            cpu_matrix_get_headers(m, panel) + block_index / m->blocks_per_header * m->header_bytes;
        uint8_t *block = cpu_matrix_get_block(m, panel, block_index);
        /* With WEIGHT_LAYOUT_BLOCK, unpacked_block repeats a scale for each block that shares
         * it. */
        bool has_header =
            !block_in_header || (mode == UNPACK && layout.kind == WEIGHT_LAYOUT_BLOCK);
        for (int32_t row = 0, lane = first_row % PANEL_ROWS; row < n; row++, lane++) {
            if (has_header) copy_header(mode, &layout, header, lane, &unpacked_rows[row], i);
            copy_block(mode, &layout, block, stream_bytes, lane,
                       unpacked_rows[row].codes + i * BLOCK_COLS);
        }
    }
}

static uint8_t *get_float_slice(const cpu_matrix *m, int32_t panel, size_t index) {
    uint8_t *block = cpu_matrix_get_block(m, panel, (int32_t)(index / FLOAT_STREAM_COUNT));
    return block + index % FLOAT_STREAM_COUNT * m->stream_bytes;
}

/* slice[unit][row] = from[row][unit] */
TEMPLATE void interleave_rows(const cpu_matrix *m, int32_t panel, const uint8_t *const *from,
                              size_t row_count, size_t element_bytes, size_t unit_bytes) {
    size_t byte_count = FLOAT_SLICE_COLS * element_bytes;
    for (size_t slice = 0; slice < (size_t)m->column_count / FLOAT_SLICE_COLS; slice++) {
        uint8_t *to = get_float_slice(m, panel, slice);
        for (size_t row = 0; row < row_count; row++) {
            uint8_t units[FLOAT_SLICE_COLS * sizeof(float)];
            memcpy(units, from[row] + slice * byte_count, byte_count);
#pragma GCC unroll 8
            for (size_t i = 0; i < byte_count; i += unit_bytes) {
                memcpy(to + i * PANEL_ROWS + row * unit_bytes, units + i, unit_bytes);
            }
        }
    }
}

void cpu_matrix_pack(const cpu_matrix *m, const weight_view *w, int32_t panel) {
    int32_t first = panel * PANEL_ROWS, row_count = MIN(PANEL_ROWS, w->row_count - first);
    if (m->layout.kind != WEIGHT_LAYOUT_FLOAT) {
        unpacked_block unpacked_rows[PANEL_ROWS];
        for (int32_t index = 0; index * BLOCKS_PER_SUPER_BLOCK < m->block_count; index++) {
            weight_read_blocks(w, first, row_count, index, unpacked_rows);
            copy_super_blocks(PACK, m, first, row_count, index, unpacked_rows);
        }
        return;
    }
    const uint8_t *rows[PANEL_ROWS];
    for (int32_t row = 0; row < row_count; row++) rows[row] = weight_get_row(w, first + row);
    switch (w->type) {
    case WEIGHT_BF16: interleave_rows(m, panel, rows, (size_t)row_count, 2, 4); break;
    case WEIGHT_F16: interleave_rows(m, panel, rows, (size_t)row_count, 2, 2); break;
    default: interleave_rows(m, panel, rows, (size_t)row_count, 4, 4); break;
    }
}

void cpu_matrix_read_row(const cpu_matrix *m, int32_t row, float *out) {
    if (m->layout.kind != WEIGHT_LAYOUT_FLOAT) {
        for (int32_t first = 0; first < m->column_count; first += WEIGHT_SUPER_BLOCK_COLS) {
            unpacked_block unpacked = {};
            copy_super_blocks(UNPACK, m, row, 1, first / WEIGHT_SUPER_BLOCK_COLS, &unpacked);
            weight_dequantize_block(&m->layout, &unpacked,
                                    MIN(WEIGHT_SUPER_BLOCK_COLS, m->column_count - first),
                                    out + first);
        }
        return;
    }
    size_t lane = (size_t)row % PANEL_ROWS;
    for (size_t col = 0; col < (size_t)m->column_count; col++) {
        const void *slice = get_float_slice(m, row / PANEL_ROWS, col / FLOAT_SLICE_COLS);
        const uint16_t *halves = slice;
        size_t i = col % FLOAT_SLICE_COLS;
        switch (m->type) {
        case WEIGHT_BF16:
            out[col] = bf16_to_float(halves[(i / 2 * PANEL_ROWS + lane) * 2 + i % 2]);
            break;
        case WEIGHT_F16: out[col] = f16_to_float(halves[i * PANEL_ROWS + lane]); break;
        default: out[col] = ((const float *)slice)[i * PANEL_ROWS + lane]; break;
        }
    }
}

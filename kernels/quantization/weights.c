#include "kernels/quantization/weights.h"

#include <assert.h>

#include "base/mem.h"
#include "kernels/quantization/codecs.h"
#include "kernels/quantization/half.h"

const uint8_t *weight_get_row(const weight_view *w, int32_t row) {
    return w->data + (size_t)weight_get_stored_row(w, row) * w->row_bytes +
           weight_get_bytes(w->type, w->first_col);
}

static void load_floats(weight_type type, const uint8_t *restrict data, size_t n,
                        float *restrict out) {
    size_t i = 0;
    /* The common case; a fixed count vectorizes. */
    for (; type == WEIGHT_BF16 && i + 32 <= n; i += 32)
        for (size_t j = 0; j < 32; j++) out[i + j] = load_float(WEIGHT_BF16, data, i + j);
    for (; i < n; i++) out[i] = load_float(type, data, i);
}

/* Unpacks columns [first, first + n) of row_count rows. w must be quantized and not converted. */
static void read_stored_blocks(const weight_view *w, int32_t first_row, int32_t row_count,
                               int32_t first, int32_t n, unpacked_block *out) {
    if (w->type == WEIGHT_AWQ) weight_read_awq_codes(w, first_row, row_count, first, n, out);
    size_t offset = weight_get_bytes(w->type, first);
    for (int32_t row = first_row; row < first_row + row_count; row++, out++) {
        if (w->type == WEIGHT_NVFP4 || w->type == WEIGHT_NVFP4_PLANAR)
            out->float_scales[0] = w->scales.global_scale * (WEIGHT_SUB_SCALE_DIVISOR / 2);
        if (weight_type_is_planar(w->type))
            weight_read_planar_block(w, weight_get_stored_row(w, row), w->first_col + first, n,
                                     out);
        else
            weight_unpack_blocks(w->type, weight_get_row(w, row) + offset, n, out);
    }
}

/* An unpacked_block of this type must start at a column that is a multiple of the result. */
static int32_t get_column_alignment(weight_type type) {
    return type == WEIGHT_FP8 ? 128 : weight_get_block_cols(type);
}

/* Converts columns [first, first + n) of one row to float32. The range need not be
 * block-aligned. */
static void read_stored_values(const weight_view *w, int32_t row, int32_t first, int32_t n,
                               float *out) {
    if (weight_type_is_float(w->type)) {
        load_floats(w->type, weight_get_row(w, row) + weight_get_bytes(w->type, first), (size_t)n,
                    out);
        return;
    }
    weight_view unsliced = *w;
    unsliced.first_col = 0;
    weight_layout layout = weight_get_layout(&unsliced);
    for (int32_t col = w->first_col + first, end = col + n; col < end;) {
        int32_t skipped_count = col % get_column_alignment(w->type),
                count = MIN(end - col, WEIGHT_SUPER_BLOCK_COLS - skipped_count);
        unpacked_block block = {};
        float values[WEIGHT_SUPER_BLOCK_COLS];
        read_stored_blocks(&unsliced, row, 1, col - skipped_count, skipped_count + count, &block);
        weight_dequantize_block(&layout, &block, skipped_count + count, values);
        memcpy(out, values + skipped_count, (size_t)count * sizeof *out);
        out += count;
        col += count;
    }
}

static weight_view make_stored_view(const weight_view *w) {
    weight_view stored = *w;
    if (w->is_converted) stored.type = w->stored_type;
    stored.is_converted = false;
    return stored;
}

static weight_view make_converted_view(weight_view stored, weight_type type) {
    stored.is_converted = true;
    stored.stored_type = stored.type;
    stored.type = type;
    return stored;
}

void weight_read_blocks(const weight_view *w, int32_t first_row, int32_t row_count, int32_t index,
                        unpacked_block *out) {
    assert(!weight_type_is_float(w->type));
    int32_t first = index * WEIGHT_SUPER_BLOCK_COLS,
            n = MIN(WEIGHT_SUPER_BLOCK_COLS, w->column_count - first);
    memset(out, 0, (size_t)row_count * sizeof *out);
    if (!w->is_converted) {
        read_stored_blocks(w, first_row, row_count, first, n, out);
        return;
    }
    weight_view stored = make_stored_view(w);
    for (int32_t i = 0; i < row_count; i++) {
        float values[WEIGHT_SUPER_BLOCK_COLS];
        read_stored_values(&stored, first_row + i, first, n, values);
        weight_quantize_block(w->type, values, n, &out[i]);
    }
}

void weight_dequantize_block(const weight_layout *layout, const unpacked_block *block, int32_t n,
                             float *out) {
    if (layout->kind == WEIGHT_LAYOUT_FP8) {
        for (int32_t c = 0; c < n; c++)
            out[c] = fp8_to_float(block->codes[c]) * block->float_scales[c / 128 * 4];
        return;
    }
    bool is_super_block = layout->kind == WEIGHT_LAYOUT_SUPER_BLOCK;
    int32_t group_cols = is_super_block ? layout->group_cols : 32;
    for (int32_t g = 0, c = 0; c < n; g++) {
        int32_t index = is_super_block ? 0 : g;
        float scale = layout->scale_type == WEIGHT_SCALE_F16 ? f16_to_float(block->scales[index])
                                                             : block->float_scales[index];
        float min = f16_to_float(block->mins[index]);
        int8_t zero = block->zeros[index];
        if (layout->has_float_sub_scales) {
            scale *=
                f16_to_float((uint16_t)((uint8_t)block->sub_scales[g] << WEIGHT_SUB_SCALE_SHIFT));
        } else if (is_super_block) {
            scale *= (float)block->sub_scales[g];
            min *= (float)block->sub_mins[g];
        }
        for (int32_t end = MIN(n, c + group_cols); c < end; c++)
            out[c] =
                scale * (float)(weight_get_quantized_value(layout, block->codes[c]) - zero) - min;
    }
}

void weight_read_row(const weight_view *w, int32_t row, float *out) {
    if (!w->is_converted) {
        read_stored_values(w, row, 0, w->column_count, out);
        return;
    }
    for (int32_t first = 0; first < w->column_count; first += WEIGHT_SUPER_BLOCK_COLS) {
        unpacked_block block;
        weight_read_blocks(w, row, 1, first / WEIGHT_SUPER_BLOCK_COLS, &block);
        weight_dequantize_block(weight_type_get_layout(w->type), &block,
                                MIN(WEIGHT_SUPER_BLOCK_COLS, w->column_count - first), out + first);
    }
}

weight_view weight_slice_columns(const weight_view *w, int32_t first, int32_t n) {
    assert(weight_type_is_float(w->type) || (first % 32 == 0 && n % 32 == 0));
    weight_view view = make_stored_view(w);
    if (weight_type_is_float(view.type))
        view.data += weight_get_bytes(view.type, first);
    else
        view.first_col += first;
    view.column_count = n;
    if (w->is_converted) return make_converted_view(view, w->type);
    bool is_aligned = view.first_col % get_column_alignment(w->type) == 0 &&
                      n % weight_get_block_cols(w->type) == 0;
    return is_aligned ? view : make_converted_view(view, WEIGHT_Q8_0);
}

weight_view weight_select_rows(const weight_view *w, const int32_t *rows, int32_t n) {
    assert(!w->row_indices);
    weight_view view = *w;
    view.row_indices = rows;
    view.stored_row_count = w->row_count;
    view.row_count = n;
    return view;
}

weight_view weight_make_quantized_view(const weight_view *w, weight_type type) {
    assert(type == WEIGHT_Q8_0 || type == WEIGHT_Q4_0 || type == WEIGHT_FP8);
    if (w->column_count % 32 ||
        weight_type_get_layout(w->type)->bits <= weight_type_get_layout(type)->bits)
        return *w;
    return make_converted_view(make_stored_view(w), type);
}

/* Unpacks the types whose codes, scales and zero points are separate tensors. */
#include "base/mem.h"
#include "kernels/quantization/codecs.h"

static size_t count_stored_rows(const weight_view *w) {
    return (size_t)(w->row_indices ? w->stored_row_count : w->row_count);
}

static bool is_column_major(weight_type type) {
    return type == WEIGHT_AWQ || type == WEIGHT_GPTQ;
}

/* A word holds the 4-bit values of eight rows, for AWQ with the even rows first. */
static uint32_t get_row_shift(weight_type type, uint32_t row) {
    return 4 * (type == WEIGHT_AWQ ? row % 8 / 2 + row % 2 * 4 : row % 8);
}

static size_t get_scale_index(const weight_view *w, int32_t row, int32_t col) {
    const weight_scales *s = &w->scales;
    size_t group = (size_t)(col / s->group_cols);
    if (is_column_major(w->type)) return group * count_stored_rows(w) + (size_t)row;
    return (size_t)(row / s->group_rows) * (size_t)s->column_count + group;
}

/* The code whose value is 0, for codes of `bits` bits. */
static int read_zero_point(const weight_view *w, int bits, int32_t row, int32_t col) {
    const weight_scales *s = &w->scales;
    int middle_code = 1 << (bits - 1), rows_per_word = 32 / bits;
    if (!s->zeros) return middle_code;
    size_t index = get_scale_index(w, row, col);
    if (s->zeros_format == WEIGHT_ZEROS_INT8) return middle_code + (int8_t)s->zeros[index];
    if (is_column_major(w->type)) {
        uint32_t word = load_word(s->zeros, index / 8);
        if (s->zeros_format == WEIGHT_ZEROS_PACKED_MINUS_ONE) word += 0x11111111;
        return (int)(word >> get_row_shift(w->type, (uint32_t)row) & 15);
    }
    /* [row_count / rows_per_word, column groups] */
    uint32_t word = load_word(s->zeros, get_scale_index(w, row / rows_per_word, col));
    return (int)(word >> row % rows_per_word * bits & ((1U << bits) - 1));
}

static void split_nibble_pairs(const uint8_t *restrict pairs, uint8_t *restrict codes) {
    for (size_t i = 0; i < WEIGHT_SUPER_BLOCK_COLS / 2; i++) {
        codes[2 * i] = pairs[i] & 15;
        codes[2 * i + 1] = pairs[i] >> 4;
    }
}

static void read_codes(const weight_view *w, int32_t row, int32_t first, int32_t column_count,
                       uint8_t *codes) {
    uint8_t pairs[WEIGHT_SUPER_BLOCK_COLS / 2] = {};
    if (w->type == WEIGHT_GPTQ) { /* [column_count / 8, row_count] words, each of eight columns */
        for (size_t i = 0; i < (size_t)column_count / 8; i++) {
            size_t word = ((size_t)first / 8 + i) * count_stored_rows(w) + (size_t)row;
            memcpy(pairs + 4 * i, w->data + 4 * word, 4);
        }
        split_nibble_pairs(pairs, codes);
        return;
    }
    const uint8_t *stored = w->data + (size_t)row * w->row_bytes + weight_get_bytes(w->type, first);
    bool has_byte_codes = w->type == WEIGHT_FP8 || w->type == WEIGHT_INT8;
    memcpy(has_byte_codes ? codes : pairs, stored, weight_get_bytes(w->type, column_count));
    if (!has_byte_codes) split_nibble_pairs(pairs, codes);
}

/* [column_count, row_count / 8] words */
void weight_read_awq_codes(const weight_view *w, int32_t first_row, int32_t row_count,
                           int32_t first, int32_t column_count, unpacked_block *out) {
    size_t col = (size_t)w->first_col + (size_t)first, stride = count_stored_rows(w) / 8;
    uint32_t words[WEIGHT_SUPER_BLOCK_COLS] = {}, last_row = UINT32_MAX;
    for (int32_t i = 0; i < row_count; i++) {
        uint32_t row = (uint32_t)weight_get_stored_row(w, first_row + i);
        uint32_t shift = get_row_shift(WEIGHT_AWQ, row);
        if (row / 8 != last_row / 8)
            for (size_t c = 0; c < (size_t)column_count; c++)
                words[c] = load_word(w->data, (col + c) * stride + row / 8);
        last_row = row;
        for (size_t c = 0; c < WEIGHT_SUPER_BLOCK_COLS; c++)
            out[i].codes[c] = words[c] >> shift & 15;
    }
}

static void read_integer_scales(const weight_view *w, int32_t row, int32_t first,
                                int32_t column_count, unpacked_block *out) {
    const weight_scales *s = &w->scales;
    weight_layout layout = weight_get_layout(w);
    int bits = w->type == WEIGHT_INT8 ? 8 : 4;
    /* In the 8-bit layout, 4-bit codes and their zero points are both offset by
     * layout.zero_code. */
    bool is_widened = bits < layout.bits;
    for (size_t c = 0; (is_widened || s->has_signed_codes) && c < WEIGHT_SUPER_BLOCK_COLS; c++)
        out->codes[c] ^= 0x80;
    for (int32_t c = 0; c < column_count; c += 32) {
        float scale = load_float(s->type, s->data, get_scale_index(w, row, first + c));
        if (layout.scale_type == WEIGHT_SCALE_F16)
            out->scales[c / 32] = f16_from_float(scale);
        else
            out->float_scales[c / 32] = scale;
        int zero = read_zero_point(w, bits, row, first + c);
        out->zeros[c / 32] = (int8_t)(is_widened ? zero : zero - layout.zero_code);
    }
}

/* Float sub-scales are unsigned, so a negative scale flips the sign bit of its group's codes. */
static void read_nvfp4_scales(const uint8_t *scales, int32_t column_count, unpacked_block *out) {
    for (int32_t g = 0; g < column_count / 16; g++) {
        out->sub_scales[g] = encode_e4m3_sub_scale(scales[g]);
        if ((scales[g] & 0x7f) == 0x7f) out->float_scales[0] = NAN;
        for (int i = 0; scales[g] & 0x80 && i < 16; i++) out->codes[16 * g + i] ^= 8;
    }
}

void weight_read_planar_block(const weight_view *w, int32_t row, int32_t first,
                              int32_t column_count, unpacked_block *out) {
    const weight_scales *s = &w->scales;
    if (w->type != WEIGHT_AWQ) read_codes(w, row, first, column_count, out->codes);
    switch (w->type) {
    case WEIGHT_FP8:
        for (int32_t c = 0; c < column_count; c += 128)
            out->float_scales[c / 32] =
                load_float(s->type, s->data, get_scale_index(w, row, first + c));
        break;
    case WEIGHT_MXFP4_PLANAR:
        for (int32_t c = 0; c < column_count; c += 32)
            out->float_scales[c / 32] =
                decode_mxfp4_scale(s->data[get_scale_index(w, row, first + c)]);
        break;
    case WEIGHT_NVFP4_PLANAR:
        read_nvfp4_scales(s->data + get_scale_index(w, row, first), column_count, out);
        break;
    default: read_integer_scales(w, row, first, column_count, out);
    }
}

/* multiply_codes.c: the GEMM microkernel for integer weights and int8 activations.
 *
 * It unpacks one block of the panel at a time, into registers if it fits, and multiplies every row
 * by it. The weights therefore stream from memory at a constant rate, and one loop handles any row
 * count. The accumulators stay in L1. */
#include <assert.h>

#include "kernels/cpu/simd/bytes.h"

constexpr int BLOCK_WORDS = BLOCK_COLS / 4;
/* The register tile: VECTORS output vectors by TILE_ROWS rows. The codes occupy half of the
 * registers. USES_INT16_DOTS is bound by instruction count instead, so there each input broadcast
 * is reused across the whole panel. */
constexpr int VECTORS = USES_INT16_DOTS ? PANEL_ROWS / LANES : REGISTER_COUNT / 16;
constexpr int TILE_ROWS = USES_INT16_DOTS ? 2 : 4;

/* The fields of weight_layout on which the loops are specialized. */
typedef struct {
    int bits, group_count; /* scale groups per block */
    bool is_super_block, has_mins, has_zeros, has_value_table, has_float_sub_scales;
    weight_scale_type scale_type;
} code_format;

typedef struct {
    const uint8_t *lines; /* offset to the fragment's first output */
    size_t stream_stride;
    ints value_table, codes[BLOCK_WORDS][VECTORS];
    floats scales[2][VECTORS], mins[2][VECTORS];
} weight_fragment;

typedef struct {
    const uint8_t *header, *lines;
    size_t stream_stride; /* bytes between consecutive lines of the block */
    int32_t block_in_header;
} block_cursor;

INLINE bool has_offset(code_format format) {
    return format.has_mins || format.has_zeros;
}

INLINE int get_unpacked_bits(code_format format) {
    return format.has_value_table ? 8 : format.bits;
}

INLINE bool is_split(code_format format) {
    return USES_INT16_DOTS && get_unpacked_bits(format) == 8;
}

/* Word i of a bit plane, with each field shifted to bit `shift` of its byte. */
INLINE words load_plane_word(const uint8_t *lines, size_t stream_stride, int width, int i,
                             int shift) {
    words line = (words)load_ints(lines + i / (8 / width) * stream_stride);
    int right_shift = i % (8 / width) * width - shift;
    if (width == 8) return line;
    return (right_shift > 0 ? line >> right_shift : line << -right_shift) &
           0x01010101U * ((1U << width) - 1) << shift;
}

INLINE ints unpack_word(code_format format, const weight_fragment *w, int i, int v) {
    const uint8_t *lines = w->lines + 4 * v * LANES;
    int low = cpu_get_low_plane_bits(format.bits);
    words codes = load_plane_word(lines, w->stream_stride, low, i, 0);
    if (format.bits > low)
        codes |= load_plane_word(lines + low * w->stream_stride, w->stream_stride,
                                 format.bits - low, i, low);
    if (format.has_value_table) codes = (words)lookup_bytes(w->value_table, (ints)codes);
    if (format.bits == 8 && INT8_CODES_ARE_SIGNED) codes ^= 0x80808080;
    return (ints)codes;
}

INLINE floats load_scales(weight_scale_type scale_type, const uint8_t *from) {
    if (scale_type == WEIGHT_SCALE_F32) return load(from);
    if (scale_type == WEIGHT_SCALE_F16) return load_f16(from);
    int16_lanes halves;
    memcpy(&halves, from, sizeof halves);
    return (floats)((words) __builtin_convertvector(halves, ints) << 16);
}

INLINE void unpack_scales(code_format format, const uint8_t *header, int32_t block, int lane, int v,
                          weight_fragment *out) {
    int sub_scales_offset = cpu_get_sub_scales_offset(format.scale_type, format.has_mins);
    floats scale =
        load_scales(format.scale_type, header + cpu_get_scale_bytes(format.scale_type) * lane);
    floats min = {};
    if (format.has_mins) min = load_f16(header + HEADER_MINS_OFFSET + 2 * lane);
    if (format.has_zeros)
        min = scale * to_floats(load_int8_as_int32(header + sub_scales_offset + lane));
    UNROLLED for (int g = 0; g < format.group_count; g++) {
        out->scales[g][v] = scale;
        out->mins[g][v] = min;
        if (!format.is_super_block) continue;
        const uint8_t *group = header + (block * format.group_count + g) * PANEL_ROWS + lane;
        if (format.has_float_sub_scales) {
            int16_lanes bytes = load_int8_as_int16(group + sub_scales_offset) & 0xff;
            out->scales[g][v] *= convert_f16(bytes << WEIGHT_SUB_SCALE_SHIFT);
            continue;
        }
        ints sub_scale = load_int8_as_int32(group + sub_scales_offset);
        out->scales[g][v] *= to_floats(format.bits == 2 ? sub_scale & 15 : sub_scale);
        if (!format.has_mins) continue;
        out->mins[g][v] *=
            to_floats(format.bits == 2
                          ? sub_scale >> 4 & 15
                          : load_int8_as_int32(
                                group + cpu_get_sub_mins_offset(BLOCK_COLS / format.group_count)));
    }
}

INLINE int get_sum_index(code_format format, int group) {
    return format.group_count == 1 ? 0 : 1 + group;
}

/* Initializes a group's accumulator with the zero-point correction. The zero code is the midpoint
 * of the code range. */
INLINE dot_accumulator init_accumulator(code_format format, const cpu_int8_block *x, int group) {
    int zero_bits = get_unpacked_bits(format) - 1;
    if (get_unpacked_bits(format) == 8 ? INT8_CODES_ARE_SIGNED : has_offset(format))
        return (dot_accumulator){};
    ints bias = broadcast(&x->biases[get_sum_index(format, group)]);
    if (!USES_INT16_DOTS || is_split(format))
        return (dot_accumulator){bias >> (INT32_BIAS_SHIFT - zero_bits)};
    shorts int16_bias = (shorts)bias >> (get_int16_bias_shift(format.group_count) - zero_bits);
    return (dot_accumulator){.pending = (wrapping_shorts)int16_bias};
}

/* The number of steps whose sum fits in 16 bits. With the zero-point correction, a whole group's
 * sum fits, although it may wrap at intermediate steps. */
INLINE int get_max_int16_steps(code_format format) {
    return is_split(format) ? 1 : has_offset(format) ? 128 >> format.bits : BLOCK_WORDS;
}

/* INPUT_INT8_SPLIT stores no negated_sums, so they are derived from its biases. */
INLINE float get_negated_sum(code_format format, const cpu_int8_block *x, int group) {
    int sum_index = get_sum_index(format, group);
    return is_split(format) ? x->scale * (float)(x->biases[sum_index] >> INT32_BIAS_SHIFT)
                            : x->negated_sums[sum_index];
}

/* The dot product has the longest latency, so it is added to `sum` last. */
INLINE floats add_scaled_dots(code_format format, const weight_fragment *w, int v,
                              const cpu_int8_block *x, dot_accumulator (*dots)[VECTORS],
                              floats sum) {
    UNROLLED for (int g = 0; g < (has_offset(format) ? format.group_count : 0); g++) {
        sum = multiply_add(splat(get_negated_sum(format, x, g)), w->mins[g][v], sum);
    }
    floats first = to_floats(dots[0][v].sum);
    if (format.group_count == 1) return multiply_add(first, w->scales[0][v] * x->scale, sum);
    floats combined =
        multiply_add(to_floats(dots[1][v].sum), w->scales[1][v], first * w->scales[0][v]);
    return multiply_add(combined, splat(x->scale), sum);
}

INLINE void accumulate_rows(code_format format, int row_count, const weight_fragment *w,
                            const cpu_int8_block *x, float *out) {
    assert(format.group_count <= 2);
    int group_words = BLOCK_WORDS / format.group_count;
    /* An unpacked copy would only add stores. */
    bool reads_packed_codes = is_split(format) && !format.has_value_table;
    dot_accumulator dots[TILE_ROWS][2][VECTORS];
    UNROLLED for (int i = 0; i < group_words; i++) {
        UNROLLED for (int g = 0; g < format.group_count; g++) {
            UNROLLED for (int row = 0; row < row_count; row++) {
                int word = g * group_words + i;
                ints input = broadcast(x[row].values + 4 * word);
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    if (!i) dots[row][g][v] = init_accumulator(format, x + row, g);
                    accumulate_dot(
                        &dots[row][g][v], get_max_int16_steps(format), i, i == group_words - 1,
                        reads_packed_codes ? unpack_word(format, w, word, v) : w->codes[word][v],
                        input);
                }
            }
        }
    }
    UNROLLED for (int row = 0; row < (is_split(format) ? row_count : 0); row++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            ints codes = unpack_word(format, w, (int)(x[row].split_word % BLOCK_WORDS), v);
            UNROLLED for (int g = 0; g < format.group_count; g++) {
                /* The remainders belong to the group that contains split_word. */
                int32_t mask = -((int)(x[row].split_word % BLOCK_WORDS) / group_words == g);
                accumulate_dot(&dots[row][g][v], 1, 0, true, codes,
                               broadcast(x[row].remainders) & mask);
            }
        }
    }
    UNROLLED for (int row = 0; row < row_count; row++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            float *to = out + row * PANEL_ROWS + v * LANES;
            store(to, add_scaled_dots(format, w, v, x + row, dots[row], load(to)));
        }
    }
}

INLINE ints load_value_table(const weight_layout *layout) {
    assert(layout->value_table);
    uint8_t table[sizeof(ints) < 16 ? 16 : sizeof(ints)];
    for (size_t i = 0; i < sizeof table; i++) {
        table[i] = (uint8_t)(layout->value_table[i % 16] + (INT8_CODES_ARE_SIGNED ? 0 : 128));
    }
    return load_ints(table);
}

/* Accumulates one block into VECTORS output vectors of each row. */
INLINE void accumulate_block(code_format format, const block_cursor *cursor, ints value_table,
                             int lane, const cpu_int8_block *x, int32_t row_count, float *out) {
    weight_fragment w = {cursor->lines + 4 * lane, cursor->stream_stride, value_table};
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        UNROLLED for (int i = 0; i < BLOCK_WORDS; i++) w.codes[i][v] =
            unpack_word(format, &w, i, v);
        unpack_scales(format, cursor->header, cursor->block_in_header, lane + v * LANES, v, &w);
    }
    int32_t row = 0, tile_rows = TILE_ROWS / format.group_count;
    for (; row + tile_rows <= row_count; row += tile_rows) {
        accumulate_rows(format, tile_rows, &w, x + row, out + row * PANEL_ROWS + lane);
    }
    for (; row < row_count; row++)
        accumulate_rows(format, 1, &w, x + row, out + row * PANEL_ROWS + lane);
}

INLINE void multiply_panel(code_format format, bool is_one_row, const cpu_matrix *m, int32_t panel,
                           cpu_tiles tiles, float *out) {
    const cpu_int8_block *x = (const cpu_int8_block *)tiles.data;
    ints value_table = format.has_value_table ? load_value_table(&m->layout) : (ints){};
    int32_t row_count = is_one_row ? 1 : tiles.row_count, blocks_per_header = m->blocks_per_header;
    block_cursor cursor = {cpu_matrix_get_headers(m, panel), cpu_matrix_get_block(m, panel, 0),
                           m->stream_bytes};
    const uint8_t *next_headers = cursor.header + PREFETCH_DISTANCE_BYTES;
    size_t header_bytes = m->header_bytes,
           header_bytes_per_block = header_bytes / (size_t)blocks_per_header;
    for (int32_t i = 0; i < row_count * PANEL_ROWS; i += LANES) store(out + i, splat(0));
    for (int32_t remaining_blocks = m->block_count; remaining_blocks > 0;
         remaining_blocks -= blocks_per_header) {
        for (cursor.block_in_header = 0;
             cursor.block_in_header < MIN(blocks_per_header, remaining_blocks);
             cursor.block_in_header++) {
            UNROLLED for (int i = 0; i < 2 * format.bits; i++) prefetch_l1(
                cursor.lines + i / 2 * cursor.stream_stride + PREFETCH_DISTANCE_BYTES + i % 2 * 64);
            prefetch_l1(next_headers);
            if (has_offset(format) || format.group_count == 2) prefetch_l1(next_headers + 64);
            next_headers += header_bytes_per_block;
            if (is_one_row) {
                UNROLLED for (int lane = 0; lane < PANEL_ROWS; lane += VECTORS * LANES)
                    accumulate_block(format, &cursor, value_table, lane, x, 1, out);
            } else {
                for (int lane = 0; lane < PANEL_ROWS; lane += VECTORS * LANES)
                    accumulate_block(format, &cursor, value_table, lane, x, row_count, out);
            }
            cursor.lines += LINE_BYTES;
            x += row_count;
        }
        cursor.header += header_bytes;
    }
}

/* With one row, loop overhead would be a third of the time, so that case has an unrolled
 * specialization. It accumulates in a local array, because a store to `out` could alias the inputs
 * and force reloads. */
INLINE void multiply_format(code_format format, const cpu_matrix *m, int32_t panel, cpu_tiles x,
                            float *out) {
    if (x.row_count > 1) {
        multiply_panel(format, false, m, panel, x, out);
        return;
    }
    alignas(64) float sums[PANEL_ROWS];
    multiply_panel(format, true, m, panel, x, sums);
    memcpy(out, sums, sizeof sums);
}

/* Each format is named after one of the weight types that use it. */
/* clang-format off */
#define CODE_FORMATS(X)                                                               \
    X(Q8_0,      8, 1)                                                                \
    X(Q5_0,      5, 1)                                                                \
    X(Q4_0,      4, 1)                                                                \
    X(Q5_1,      5, 1, .has_mins = true)                                              \
    X(Q4_1,      4, 1, .has_mins = true)                                              \
    X(IQ4_NL,    4, 1, .has_value_table = true)                                       \
    X(AWQ,       4, 1, .has_zeros = true)                                             \
    X(Q6_K,      6, 2, .is_super_block = true)                                        \
    X(Q5_K,      5, 1, .is_super_block = true, .has_mins = true)                      \
    X(Q4_K,      4, 1, .is_super_block = true, .has_mins = true)                      \
    X(Q3_K,      3, 2, .is_super_block = true)                                        \
    X(Q2_K,      2, 2, .is_super_block = true, .has_mins = true)                      \
    X(IQ4_XS,    4, 1, .is_super_block = true, .has_value_table = true)               \
    X(MXFP4,     4, 1, .has_value_table = true, .scale_type = WEIGHT_SCALE_BF16)      \
    X(INT4_BF16, 4, 1, .has_zeros = true, .scale_type = WEIGHT_SCALE_BF16)            \
    X(INT4_F32,  4, 1, .has_zeros = true, .scale_type = WEIGHT_SCALE_F32)             \
    X(INT8,      8, 1, .has_zeros = true, .scale_type = WEIGHT_SCALE_F32)             \
    X(NVFP4,     4, 2, .is_super_block = true, .has_value_table = true,               \
      .has_float_sub_scales = true, .scale_type = WEIGHT_SCALE_F32)
/* clang-format on */

#define X(type, ...)                                                                               \
    static void multiply_##type(const cpu_matrix *m, int32_t panel, cpu_tiles x, float *out) {     \
        multiply_format((code_format){__VA_ARGS__}, m, panel, x, out);                             \
    }
CODE_FORMATS(X)
#undef X

/* Returns a unique integer key for each format. */
INLINE int encode_format(code_format s) {
    return s.bits << 9 | s.group_count << 7 | (int)s.scale_type << 5 | s.is_super_block << 4 |
           s.has_mins << 3 | s.has_zeros << 2 | s.has_value_table << 1 | s.has_float_sub_scales;
}

void KERNEL(multiply_codes)(const cpu_matrix *m, int32_t panel, cpu_tiles x, float *out) {
    const weight_layout *layout = &m->layout;
    int key = encode_format((code_format){
        layout->bits, layout->group_cols < BLOCK_COLS ? 2 : 1,
        layout->kind == WEIGHT_LAYOUT_SUPER_BLOCK, layout->has_mins, layout->has_zeros,
        layout->value_table != nullptr, layout->has_float_sub_scales, layout->scale_type});
    cpu_multiply_codes_fn *kernel = nullptr;
#define X(type, ...)                                                                               \
    if (key == encode_format((code_format){__VA_ARGS__})) kernel = multiply_##type;
    CODE_FORMATS(X)
#undef X
    assert(kernel);
    kernel(m, panel, x, out);
}

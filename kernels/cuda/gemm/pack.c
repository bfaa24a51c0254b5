/* pack.c: repacks checkpoint weights on the host into the device layouts of layout.h. */
#include "base/mem.h"
#include "kernels/cuda/layout.h"
#include "kernels/quantization/half.h"

static bool convert_float_row(const weight_view *w, int32_t format, int32_t row, uint16_t *out) {
    const uint8_t *in = weight_get_row(w, row);
    uint32_t lost_bits = 0;
    if (w->type == WEIGHT_F32) {
        for (int32_t i = 0; i < w->column_count; i++) {
            float value;
            memcpy(&value, in + sizeof value * i, sizeof value);
            out[i] = bf16_from_float(value);
        }
        return true;
    }
    memcpy(out, in, (size_t)w->column_count * sizeof *out);
    if (w->type == WEIGHT_BF16 || format == CUDA_F16) return true;
    for (int32_t i = 0; i < w->column_count; i++) {
        uint32_t bits = float_to_bits(f16_to_float(out[i]));
        out[i] = (uint16_t)(bits >> 16);
        lost_bits |= bits & 0xffff;
    }
    return !lost_bits;
}

/* Always inlined, so that `bits` and the shifts are compile-time constants. */
static inline __attribute__((always_inline)) void pack_bit_plane(const unpacked_block *blocks,
                                                                 int32_t first_col,
                                                                 int32_t first_bit, int32_t bits,
                                                                 uint8_t *out) {
    uint32_t mask = ((1U << bits) - 1) * 0x10001;
    for (int32_t lane = 0; lane < 32; lane++) {
        uint32_t words[8] = {};
#pragma GCC unroll 16
        for (int32_t pair = 0; pair < 16; pair++) {
            const uint8_t *codes =
                blocks[lane / 4 + pair % 2 * 8].codes + first_col + pair / 2 * 8 + lane % 4 * 2;
            uint32_t code_pair = (codes[0] | (uint32_t)codes[1] << 16) >> first_bit & mask;
            words[cuda_get_pair_word(bits, pair)] |= code_pair << cuda_get_pair_shift(bits, pair);
        }
        for (int32_t i = 0; i < bits; i++)
            memcpy(out + cuda_get_word_offset(bits, lane, i), &words[i], 4);
    }
}

static void pack_k_slice(const cuda_quant_format *p, const unpacked_block *blocks,
                         int32_t first_col, uint8_t *out) {
    uint8_t *high = out + p->k_slice_bytes / p->bits * p->low_bits;
    if (p->low_bits == 8) pack_bit_plane(blocks, first_col, 0, 8, out);
    if (p->low_bits == 4) pack_bit_plane(blocks, first_col, 0, 4, out);
    if (p->low_bits == 2) pack_bit_plane(blocks, first_col, 0, 2, out);
    if (p->bits - p->low_bits == 2) pack_bit_plane(blocks, first_col, p->low_bits, 2, high);
    if (p->bits - p->low_bits == 1) pack_bit_plane(blocks, first_col, p->low_bits, 1, high);
}

static void pack_scales(const cuda_quant_format *p, const unpacked_block *block, int32_t row,
                        int32_t first_col, uint8_t *quant_tile) {
    int32_t interleaved_row = row % 8 * 2 + row / 8;
    for (int32_t col = 0; col < QUANT_TILE_COLS; col += p->scale_cols) {
        int32_t to = col / p->scale_cols * N_FRAG_ROWS + interleaved_row;
        int32_t from = p->flags & QUANT_SUB_SCALES ? 0 : (first_col + col) / 32;
        if (p->flags & QUANT_F32_SCALES) {
            memcpy(quant_tile + p->scales_offset + 4 * to, &block->float_scales[from], 4);
        } else if (p->flags & QUANT_BF16_SCALES) {
            uint16_t scale = bf16_from_float(block->float_scales[from]);
            memcpy(quant_tile + p->scales_offset + 2 * to, &scale, 2);
        } else {
            memcpy(quant_tile + p->scales_offset + 2 * to, &block->scales[from], 2);
        }
        if (p->flags & QUANT_MINS)
            memcpy(quant_tile + p->mins_offset + 2 * to, &block->mins[from], 2);
        if (p->flags & QUANT_ZEROS) quant_tile[p->zeros_offset + to] = (uint8_t)block->zeros[from];
    }
    for (int32_t col = 0; p->flags & QUANT_SUB_SCALES && col < QUANT_TILE_COLS;
         col += p->group_cols) {
        int32_t to = col / p->group_cols * N_FRAG_ROWS + interleaved_row;
        int32_t from = (first_col + col) / p->group_cols;
        quant_tile[p->sub_scales_offset + to] = (uint8_t)block->sub_scales[from];
        if (p->flags & QUANT_MINS) quant_tile[p->sub_mins_offset + to] = block->sub_mins[from];
    }
}

bool cuda_pack_n_frag(const weight_view *w, const cuda_matrix *m, int32_t n_frag, uint8_t *out) {
    int32_t first_row = n_frag * N_FRAG_ROWS;
    int32_t row_count = MIN(N_FRAG_ROWS, w->row_count - first_row);
    if (!cuda_is_quantized(m->format)) {
        for (int32_t i = 0; i < row_count; i++) {
            uint16_t *row = (uint16_t *)out + (size_t)i * w->column_count;
            if (!convert_float_row(w, m->format, first_row + i, row)) return false;
        }
        return true;
    }
    cuda_quant_format p = cuda_get_quant_format(m->format);
    unpacked_block blocks[N_FRAG_ROWS] = {};
    for (int32_t col = 0; col < w->column_count;
         col += QUANT_TILE_COLS, out += p.quant_tile_bytes) {
        int32_t block_column = col % WEIGHT_SUPER_BLOCK_COLS,
                column_count = MIN(WEIGHT_SUPER_BLOCK_COLS, w->column_count - col);
        if (block_column == 0)
            weight_read_blocks(w, first_row, row_count, col / WEIGHT_SUPER_BLOCK_COLS, blocks);
        for (int32_t i = 0; i < N_FRAG_ROWS; i++) {
            /* Padding columns are multiplied by zero activations, so any non-NaN value works. */
            if (block_column == 0)
                memset(blocks[i].codes + column_count, 0,
                       (size_t)(WEIGHT_SUPER_BLOCK_COLS - column_count));
            pack_scales(&p, &blocks[i], i, block_column, out);
        }
        pack_k_slice(&p, blocks, block_column, out);
        pack_k_slice(&p, blocks, block_column + K_SLICE_COLS, out + p.k_slice_bytes);
    }
    return true;
}

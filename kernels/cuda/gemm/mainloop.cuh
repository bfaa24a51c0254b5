/* mainloop.cuh: one K iteration of a GEMM block: cp.async of BLOCK_K columns into a shared memory
 * pipeline stage, and the MMAs on that stage.
 *
 * The operands are swapped (swap-AB) for small M: weights are the 16-row A operand of m16n8k16, and
 * token rows the 8-wide B operand. Each weight fragment feeds M_FRAGS MMAs, covering 8 * M_FRAGS
 * token rows. A block has 8 warps. With unquantized (BF16 or FP16) weights, warp w computes N
 * fragment w. With quantized weights it computes N fragments 2 * (w % 4) and the next, over K slice
 * w / 4 of each quantized tile, so K is sliced two ways across warps. */
#pragma once
#include "kernels/cuda/dequantize.cuh"
#include "kernels/cuda/gemm/split_k.cuh"

constexpr int GEMM_THREADS = 256;
/* A shared memory tile has swizzled rows of 64 BF16 values. */
constexpr int SMEM_TILE_COLS = 64, SMEM_ROW_BYTES = 128, SMEM_TILE_ALIGNMENT = 1024;
constexpr int SPLIT_K_ALIGNMENT = 256; /* Split-K boundaries are multiples of this. */

/* BLOCK_K. With small quantized tiles and few token rows a stage holds two quantized tiles, which
 * halves the number of barriers. */
HOST_DEVICE_CONSTEXPR int get_block_k(int quant_tile_bytes, int m_frags) {
    if (!quant_tile_bytes) return SMEM_TILE_COLS;
    return (m_frags <= 2 && quant_tile_bytes < 1536 ? 2 : 1) * QUANT_TILE_COLS;
}

/* A pipeline stage holds BLOCK_K columns of the weights, then the same columns of x. */
HOST_DEVICE_CONSTEXPR int get_stage_weight_bytes(int quant_tile_bytes, int m_frags) {
    int n_frag_bytes = get_block_k(quant_tile_bytes, m_frags) / QUANT_TILE_COLS * quant_tile_bytes;
    return quant_tile_bytes ? BLOCK_N / N_FRAG_ROWS * n_frag_bytes : BLOCK_N * SMEM_ROW_BYTES;
}

HOST_DEVICE int get_stage_bytes(const cuda_matrix &m, int m_frags) {
    return get_stage_weight_bytes(m.quant_tile_bytes, m_frags) +
           8 * m_frags * get_block_k(m.quant_tile_bytes, m_frags) * 2;
}

/* One thread's global memory addresses for loading an N tile's weights. */
struct weight_iterator {
    const uint8_t *source[2]; /* unpacked: its row in each subtile; packed: its warp's N fragment */
    int row_count[2];         /* valid rows from that row on */
    int column_count, quant_tile_bytes;
    int k_end; /* end of the block's K range */
};

template <bool RUNTIME_FORMAT>
DEVICE weight_iterator make_weight_iterator(const gemm_params &p, int tile, int expert) {
    weight_iterator w = {};
    w.column_count = p.column_count;
    w.quant_tile_bytes =
        RUNTIME_FORMAT ? p.matrices[get_n_subtile(p, tile, 0).matrix_index].quant_tile_bytes : 0;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        n_subtile subtile = get_n_subtile(p, tile, w.quant_tile_bytes ? warp_index() / 4 : i);
        const cuda_matrix &m = p.matrices[subtile.matrix_index];
        int row = subtile.first +
                  (w.quant_tile_bytes ? warp_index() % 4 * N_FRAG_ROWS : thread_index() / 8);
        w.row_count[i] = m.row_count - row;
        if (row >= m.row_count) row = 0;
        size_t n_frag_bytes =
            (size_t)ceil_div(p.column_count, QUANT_TILE_COLS) * w.quant_tile_bytes;
        const uint8_t *data =
            p.experts.groups ? p.experts.weights[3 * expert + subtile.matrix_index] : m.data;
        w.source[i] = data + (w.quant_tile_bytes ? row / N_FRAG_ROWS * n_frag_bytes
                                                 : (size_t)row * p.column_count * 2);
    }
    return w;
}

/* quant_tile_bytes equals w.quant_tile_bytes; it is a parameter so that callers can pass a
 * compile-time constant. */
template <int M_FRAGS>
DEVICE void copy_weights_async(const weight_iterator &w, int quant_tile_bytes, int k_begin,
                               uint8_t *stage) {
    if (quant_tile_bytes) {
        int n_frag_bytes = get_stage_weight_bytes(quant_tile_bytes, M_FRAGS) / 8,
            lane_offset = lane_index() * 16;
        const uint8_t *source =
            w.source[0] + (unsigned)k_begin / QUANT_TILE_COLS * quant_tile_bytes + lane_offset;
        uint8_t *destination = stage + warp_index() * n_frag_bytes + lane_offset;
        bool is_first_tile_valid = w.row_count[0] > 0;
        bool is_second_tile_valid = is_first_tile_valid && k_begin + QUANT_TILE_COLS < w.k_end;
        for (int offset = 0; offset < n_frag_bytes; offset += 32 * 16) {
            if (offset + lane_offset >= n_frag_bytes) continue;
            cp_async_16(destination + offset, source + offset,
                        offset + lane_offset < quant_tile_bytes ? is_first_tile_valid
                                                                : is_second_tile_valid);
        }
        return;
    }
    int chunk = thread_index() % 8, column = k_begin + chunk * 8;
    uint8_t *destination = stage + get_swizzled_offset(thread_index() / 8, chunk, SMEM_ROW_BYTES);
    UNROLL_4(i) {
        int row_offset = i % 2 * 32;
        cp_async_16(destination + i * 32 * SMEM_ROW_BYTES,
                    w.source[i / 2] + (row_offset * w.column_count + column) * 2,
                    row_offset < w.row_count[i / 2] && column < w.k_end);
    }
}

/* One thread's global memory addresses for loading x: a 16-byte chunk of up to two rows. */
struct input_iterator {
    const uint16_t *source[2];
    bool is_valid[2];
};

DEVICE input_iterator make_input_iterator(const gemm_params &p, int first_row, int end_row) {
    input_iterator x;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = first_row + thread_index() / 8 + 32 * i;
        x.is_valid[i] = row < end_row;
        x.source[i] = p.x.values + (x.is_valid[i] ? get_input_row(p, row) * p.x.stride : 0);
    }
    return x;
}

template <int M_FRAGS>
DEVICE void copy_input_async(const input_iterator &x, int k_end, int quant_tile_bytes, int k_begin,
                             uint8_t *smem_tiles) {
    int chunk = thread_index() % 8, row = thread_index() / 8;
    if (row >= 8 * M_FRAGS) return;
    uint8_t *destination = smem_tiles + get_swizzled_offset(row, chunk, SMEM_ROW_BYTES);
    for (int smem_tile = 0; smem_tile < get_block_k(quant_tile_bytes, M_FRAGS) / SMEM_TILE_COLS;
         smem_tile++) {
        int column = k_begin + smem_tile * SMEM_TILE_COLS + chunk * 8;
#pragma unroll
        for (int i = 0; i < (M_FRAGS + 3) / 4; i++) {
            cp_async_16(destination + (smem_tile * 8 * M_FRAGS + 32 * i) * SMEM_ROW_BYTES,
                        x.source[i] + column, x.is_valid[i] && column < k_end);
        }
    }
}

/* Loads the B fragments for 8 token rows and 32 of a shared memory tile's 64 columns. */
DEVICE void load_b_fragments(uint32_t (&b)[4], const uint8_t *smem_tile, int m_frag, int k_half) {
    int lane = lane_index();
    ldmatrix_x4(b, smem_tile + get_swizzled_offset(8 * m_frag + lane % 8, 4 * k_half + lane / 8,
                                                   SMEM_ROW_BYTES));
}

template <int M_FRAGS> using warp_accumulator = float[2][M_FRAGS][4]; /* [n_frag][m_frag] */

template <int M_FRAGS, bool IS_F16>
DEVICE void mma_unquantized(float (&accumulator)[M_FRAGS][4], const uint8_t *weights,
                            const uint8_t *smem_tile) {
    int lane = lane_index(), row = warp_index() * N_FRAG_ROWS + lane % 16;
    uint32_t a[4][4], a_low[4][4]; /* [k16 index] */
    UNROLL_4(k) {
        ldmatrix_x4(a[k], weights + get_swizzled_offset(row, 2 * k + lane / 16, SMEM_ROW_BYTES));
        if (IS_F16) UNROLL_4(r) split_f16(a[k][r], a[k][r], a_low[k][r]);
    }
#pragma unroll
    for (int i = 0; i < 2 * M_FRAGS; i++) {
        int k_half = i / M_FRAGS, m_frag = i % M_FRAGS;
        uint32_t b[4];
        load_b_fragments(b, smem_tile, m_frag, k_half);
#pragma unroll
        for (int k = 0; k < 2; k++) {
            mma_bf16(accumulator[m_frag], a[2 * k_half + k], b[2 * k], b[2 * k + 1]);
            if (IS_F16)
                mma_bf16(accumulator[m_frag], a_low[2 * k_half + k], b[2 * k], b[2 * k + 1]);
        }
    }
}

/* The BF16 equivalent of mma_unquantized on Hopper; asynchronous until wgmma_wait. */
template <int M_FRAGS>
DEVICE void wgmma_unquantized(float (&accumulator)[M_FRAGS][4], const uint8_t *weights,
                              const uint8_t *smem_tile) {
    wgmma_issue(accumulator, weights + warp_index() / 4 * SUBTILE_N * SMEM_ROW_BYTES, smem_tile);
}

/* Accumulates 32 columns of K. For each quantization group, the accumulator increases by scale *
 * sum(quantized_value * x) - min * sum(x). */
template <int FORMAT, int SCALE_COUNT>
DEVICE void mma_scaled(float (&accumulator)[4], const uint32_t (&a)[2][4], const uint32_t (&b)[4],
                       const group_scales (&scales)[SCALE_COUNT],
                       const float (&x_sums)[SCALE_COUNT][4]) {
    float dot_products[SCALE_COUNT][4] = {};
    mma_bf16(dot_products[0], a[0], b[0], b[1]);
    mma_bf16(dot_products[SCALE_COUNT - 1], a[1], b[2], b[3]);
#pragma unroll
    for (int s = 0; s < SCALE_COUNT; s++) {
        UNROLL_4(c) {
            accumulator[c] = fmaf(c < 2 ? scales[s].scale.x : scales[s].scale.y, dot_products[s][c],
                                  accumulator[c]);
            if constexpr ((cuda_get_quant_format(FORMAT).flags & (QUANT_MINS | QUANT_ZEROS)) != 0) {
                accumulator[c] =
                    fmaf(c < 2 ? -scales[s].min.x : -scales[s].min.y, x_sums[s][c], accumulator[c]);
            }
        }
    }
}

template <int M_FRAGS, int FORMAT>
DEVICE void mma_quant_tile(warp_accumulator<M_FRAGS> &accumulator, const uint8_t *weights,
                           const uint8_t *smem_tiles, const uint32_t (&codebook)[4],
                           int row_count) {
    constexpr cuda_quant_format p = cuda_get_quant_format(FORMAT);
    constexpr int SCALE_COUNT = 32 / p.group_cols;
    constexpr int N_FRAG_BYTES = get_stage_weight_bytes(p.quant_tile_bytes, M_FRAGS) / 8;
    int k_slice = warp_index() / 4;
    const uint8_t *quant_tiles = weights + warp_index() % 4 * 2 * N_FRAG_BYTES;
    const uint8_t *smem_tile = smem_tiles + k_slice * 8 * M_FRAGS * SMEM_ROW_BYTES;
    uint32_t words[2][8];
    load_quantized_fragment<FORMAT>(words[0], quant_tiles, k_slice, lane_index());
    load_quantized_fragment<FORMAT>(words[1], quant_tiles + N_FRAG_BYTES, k_slice, lane_index());
    /* With large M_FRAGS, unrolling would interleave the two iterations and spill registers. */
#pragma unroll(M_FRAGS < 4 ? 2 : 1)
    for (int k_half = 0; k_half < 2; k_half++) {
        uint32_t a[2][2][4]; /* [n_frag][k16 index] */
        group_scales scales[2][SCALE_COUNT];
        UNROLL_4(i) {
            int n_frag = i / 2, k = i % 2, column = k_slice * K_SLICE_COLS + k_half * 32 + k * 16;
            UNROLL_4(r) {
                a[n_frag][k][r] = decode_pair<FORMAT>(words[n_frag], k * 4 + r, codebook);
            }
            if (k >= SCALE_COUNT) continue;
            scales[n_frag][k] =
                load_scales<FORMAT>(quant_tiles + n_frag * N_FRAG_BYTES, lane_index() / 4, column);
        }
#pragma unroll
        for (int m_frag = 0; m_frag < M_FRAGS; m_frag++) {
            /* The branch also stops the compiler from interleaving all M fragments. */
            if (M_FRAGS >= 4 && m_frag > 0 && 4 * m_frag % M_FRAGS == 0 && 8 * m_frag >= row_count)
                break;
            uint32_t b[4];
            float x_sums[SCALE_COUNT][4] = {};
            load_b_fragments(b, smem_tile, m_frag, k_half);
            if constexpr ((p.flags & (QUANT_MINS | QUANT_ZEROS)) != 0) {
                const uint32_t ones[4] = {BF16_ONES, BF16_ONES, BF16_ONES, BF16_ONES};
                mma_bf16(x_sums[0], ones, b[0], b[1]);
                mma_bf16(x_sums[SCALE_COUNT - 1], ones, b[2], b[3]);
            }
            mma_scaled<FORMAT>(accumulator[0][m_frag], a[0], b, scales[0], x_sums);
            mma_scaled<FORMAT>(accumulator[1][m_frag], a[1], b, scales[1], x_sums);
        }
        advance_quantized_fragment<FORMAT>(words[0]);
        advance_quantized_fragment<FORMAT>(words[1]);
    }
}

template <int M_FRAGS, int FORMAT>
DEVICE void mma_stage(warp_accumulator<M_FRAGS> &accumulator, const uint8_t *weights,
                      const uint8_t *smem_tiles, const uint32_t (&codebook)[4], int row_count) {
    if constexpr (cuda_is_quantized(FORMAT)) {
        constexpr int QUANT_TILE_BYTES = cuda_get_quant_format(FORMAT).quant_tile_bytes;
#pragma unroll(cuda_get_quant_format(FORMAT).flags ? 1 : 2) /* Other formats spill if unrolled. */
        for (int i = 0; i < get_block_k(QUANT_TILE_BYTES, M_FRAGS) / QUANT_TILE_COLS; i++) {
            mma_quant_tile<M_FRAGS, FORMAT>(accumulator, weights + i * QUANT_TILE_BYTES,
                                            smem_tiles + i * 2 * 8 * M_FRAGS * SMEM_ROW_BYTES,
                                            codebook, row_count);
        }
    } else {
        mma_unquantized<M_FRAGS, FORMAT == CUDA_F16>(accumulator[0], weights, smem_tiles);
    }
}

/* Stores the accumulator fragments to shared memory as [token row][output feature]. Quantized
 * weights produce two such arrays, one per warp K slice. */
template <int M_FRAGS, bool IS_QUANTIZED>
DEVICE void store_accumulator(const warp_accumulator<M_FRAGS> &accumulator, float *tile) {
    int lane = lane_index(), warp = warp_index();
    float *lane_output = tile + lane % 4 * 2 * ACCUMULATOR_STRIDE + lane / 4;
    lane_output +=
        IS_QUANTIZED ? warp / 4 * 8 * M_FRAGS * ACCUMULATOR_STRIDE + warp % 4 * 32 : warp * 16;
#pragma unroll
    for (int i = 0; i < (IS_QUANTIZED ? 2 : 1) * M_FRAGS; i++) {
        UNROLL_4(c) {
            int n_frag = i / M_FRAGS, m_frag = i % M_FRAGS;
            lane_output[(8 * m_frag + c % 2) * ACCUMULATOR_STRIDE + n_frag * N_FRAG_ROWS +
                        c / 2 * 8] = accumulator[n_frag][m_frag][c];
        }
    }
}

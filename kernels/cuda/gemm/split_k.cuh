/* split_k.cuh: deterministic split-K reduction inside the GEMM kernel.
 *
 * Each block stores its partial accumulators in global memory, and the warp that runs a row's
 * epilogue spin-waits for them. A word holds EMPTY_SENTINEL until it is written, so the data is its
 * own ready flag and no fence or counter adds a memory round trip. Forward progress requires a
 * tile's splits to be co-resident. They are adjacent in the grid, and devices dispatch blocks in
 * order, although CUDA does not guarantee it. */
#pragma once
#include "kernels/cuda/gemm/epilogue.cuh"

constexpr int ACCUMULATOR_STRIDE = BLOCK_N + 4; /* Padded to avoid bank conflicts. */
constexpr uint32_t EMPTY_SENTINEL = 0xffffffff; /* A NaN that arithmetic never produces. */

struct split_k_buffers {
    const float *accumulators; /* shared: [row][ACCUMULATOR_STRIDE] */
    int second_slice_row;      /* first row of the second warp K slice (quantized weights), or 0 */
    float *partials;           /* global: [row][split][BLOCK_N] */
};

DEVICE vec4 load_block_accumulator(const split_k_buffers &s, int row) {
    const float *from = s.accumulators + row * ACCUMULATOR_STRIDE + lane_index() * 4;
    vec4 accumulator = vec4_load(from);
    return s.second_slice_row
               ? accumulator + vec4_load(from + s.second_slice_row * ACCUMULATOR_STRIDE)
               : accumulator;
}

DEVICE uint4 *get_partial_address(const split_k_buffers &s, int row, int split) {
    return (uint4 *)(s.partials + (row * (int)gridDim.x + split) * BLOCK_N) + lane_index();
}

template <int M_FRAGS> DEVICE void store_partials(const split_k_buffers &s, int row_count) {
#pragma unroll
    for (int i = 0; i < M_FRAGS; i++) {
        int row = 8 * i + warp_index();
        if (row >= row_count) break;
        vec4 partial = load_block_accumulator(s, row);
        uint32_t bits[4];
        UNROLL_4(c) bits[c] = __float_as_uint(partial.at[c]);
        UNROLL_4(c) bits[c] -= bits[c] == EMPTY_SENTINEL;
        store_relaxed(get_partial_address(s, row, (int)blockIdx.x),
                      {bits[0], bits[1], bits[2], bits[3]});
    }
}

/* Sums the partials in split order, and resets them to EMPTY_SENTINEL for the next kernel. */
template <int ROWS>
DEVICE void reduce_partials(const split_k_buffers &s, int row, epilogue_fragment<ROWS> &y) {
    FOR_EACH_ROW(i, y) y.values[i] = vec4_splat(0);
#pragma unroll 1
    for (int first_split = 0; first_split < (int)gridDim.x; first_split += 4) {
        int remaining_splits = (int)gridDim.x - first_split;
        uint4 words[ROWS][4];
        for (int poll_count = 1;; check_spin_timeout(poll_count++)) {
            bool is_missing = false;
            FOR_EACH_ROW(i, y) UNROLL_4(k) {
                words[i][k] = k < remaining_splits
                                  ? load_relaxed(get_partial_address(s, row + i, first_split + k))
                                  : uint4{};
            }
            FOR_EACH_ROW(i, y) UNROLL_4(k) {
                uint4 w = words[i][k];
                is_missing |= w.x == EMPTY_SENTINEL || w.y == EMPTY_SENTINEL ||
                              w.z == EMPTY_SENTINEL || w.w == EMPTY_SENTINEL;
            }
            if (!__ballot_sync(FULL_WARP_MASK, is_missing)) break;
        }
        FOR_EACH_ROW(i, y) UNROLL_4(k) {
            uint4 w = words[i][k];
            y.values[i] = y.values[i] + vec4{{__uint_as_float(w.x), __uint_as_float(w.y),
                                              __uint_as_float(w.z), __uint_as_float(w.w)}};
            if (k >= remaining_splits) continue;
            *get_partial_address(s, row + i, first_split + k) = {EMPTY_SENTINEL, EMPTY_SENTINEL,
                                                                 EMPTY_SENTINEL, EMPTY_SENTINEL};
        }
    }
}

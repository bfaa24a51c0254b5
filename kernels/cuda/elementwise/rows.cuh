/* rows.cuh: helpers for elementwise kernels in which each warp processes BLOCK_N columns of one
 * row. */
#pragma once
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/elementwise/rows.h"

constexpr int ROW_WARPS = 4;

static inline launch_config get_row_launch_config(const cuda_rows &r) {
    return {dim3(ceil_div(r.rows.count, ROW_WARPS), cuda_count_tiles(r.width)), 32 * ROW_WARPS, 0};
}

/* The current values if r.accumulates, otherwise zeros. */
DEVICE vec4 load_residual(const cuda_rows &r, int row, int column) {
    return r.accumulates ? vec4_load(r.values + (size_t)row * r.stride + column) : vec4_splat(0);
}

/* Evaluates compute_value(row, column), stores it if stores_values, and writes the next GEMM's
 * input from it. */
template <class Function>
DEVICE void map_rows(const cuda_rows &r, bool stores_values, Function compute_value) {
    pdl_launch_dependents_and_wait();
    int row = r.rows.first + (int)blockIdx.x * ROW_WARPS + warp_index();
    int column = (int)blockIdx.y * BLOCK_N + lane_index() * 4;
    if (row >= load_range_end(r.rows)) return;
    vec4 v = compute_value(row, min(column, r.width - 4));
    __syncwarp(); /* Out-of-range lanes read the last valid columns, which are overwritten below. */
    if (stores_values && column < r.width)
        vec4_store(r.values + (size_t)row * r.stride + column, v);
    if (!r.next_input.values) return;
    store_gemm_input(r.next_input, row, column, r.width, v,
                     load_norm_weight(r.next_input, column, r.width));
}

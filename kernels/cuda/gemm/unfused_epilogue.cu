/* unfused_epilogue.cu: GEMM epilogues as separate kernels, for when gemm_can_fuse_epilogue is
 * false. */
#include "kernels/cuda/elementwise/rows.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"

constexpr int EPILOGUE_ROWS = 8; /* per warp */

struct epilogue_args {
    gemm_params gemm;
    const uint16_t *gemm_output;
};

KERNEL __launch_bounds__(32 * ROW_WARPS) epilogue_kernel(ARGS(epilogue_args) args) {
    constexpr int ROWS = EPILOGUE_ROWS;
    const gemm_params &p = args.gemm;
    pdl_launch_dependents_and_wait();
    epilogue_fragment<ROWS> y;
    y.first_row = p.rows.first + ((int)blockIdx.y * ROW_WARPS + warp_index()) * ROWS;
    y.row_count = load_range_end(p.rows) - y.first_row;
    if (y.row_count <= 0) return;
    init_fragment_columns(p, (int)blockIdx.x, y);
    const uint16_t *gemm_output =
        args.gemm_output + gemm_get_column_offset(&p, y.matrix_index) + y.column;
    FOR_EACH_ROW(i, y) {
        size_t offset = (size_t)(y.first_row + i) * gemm_get_column_offset(&p, 3);
        y.values[i] = y.column < y.width ? vec4_load(gemm_output + offset) : vec4_splat(0);
    }
    row_metadata *metadata = (row_metadata *)get_shared_memory() + warp_index() * ROWS;
    row_metadata lane_metadata =
        load_row_metadata(p, y.first_row + min(lane_index() / 4, y.row_count - 1));
    if (lane_index() % 4 == 0) metadata[lane_index() / 4] = lane_metadata;
    __syncwarp();
    y.metadata = metadata;
    load_column_params(p, y);
    load_residuals(p, y);
    apply_epilogue(p, y);
}

/* EPILOGUE_QKV for head_dim == 2 * BLOCK_N. A warp processes one head of one row, so each lane
 * holds both elements of a RoPE pair. */
KERNEL __launch_bounds__(32 * ROW_WARPS) wide_head_qkv_epilogue_kernel(ARGS(epilogue_args) args) {
    const gemm_params &p = args.gemm;
    pdl_launch_dependents_and_wait();
    int row = p.rows.first + (int)blockIdx.x * ROW_WARPS + warp_index(), dim = lane_index() * 4;
    if (row >= load_range_end(p.rows)) return;
    n_subtile head = get_n_subtile(p, 2 * (int)blockIdx.y, 0);
    const uint16_t *gemm_output =
        args.gemm_output + (size_t)row * gemm_get_column_offset(&p, 3) + blockIdx.y * 2 * BLOCK_N;
    const float *biases = p.qkv.biases[head.matrix_index];
    row_metadata metadata = load_row_metadata(p, row);
    vec4 low = vec4_load(gemm_output + dim) * metadata.inverse_rms;
    vec4 high = vec4_load(gemm_output + BLOCK_N + dim) * metadata.inverse_rms;
    if (biases) {
        low = low + vec4_load(biases + head.first + dim);
        high = high + vec4_load(biases + head.first + BLOCK_N + dim);
    }
    if (head.matrix_index < 2) {
        if (const float *norm = p.qkv.norms[head.matrix_index]) {
            float mean_square = warp_reduce_sum(vec4_sum(low * low + high * high)) / (2 * BLOCK_N);
            float inverse_rms = rsqrtf(mean_square + p.qkv.epsilons[head.matrix_index]);
            low = low * inverse_rms * vec4_load(norm + dim);
            high = high * inverse_rms * vec4_load(norm + BLOCK_N + dim);
        }
        vec4 frequency = vec4_load(p.qkv.frequencies + dim), unrotated_low = low;
        low = apply_rope(p, low, high * -1.0f, metadata.position, frequency);
        high = apply_rope(p, high, unrotated_low, metadata.position, frequency);
    }
    float abs_max = warp_reduce_max(fmaxf(vec4_abs_max(low), vec4_abs_max(high)));
    store_qkv(p, row, metadata.slot, head.matrix_index, head.first + dim, low, abs_max);
    store_qkv(p, row, metadata.slot, head.matrix_index, head.first + BLOCK_N + dim, high, abs_max);
}

void cuda_launch_epilogue(cuda_stream *stream, const gemm_params *gemm,
                          const uint16_t *gemm_output) {
    if (gemm->epilogue == EPILOGUE_QKV && gemm->qkv.kv.head_dim > BLOCK_N) {
        dim3 head_grid(ceil_div(gemm->rows.count, ROW_WARPS), count_n_tiles(*gemm) / 2);
        return launch(stream, "wide_head_qkv_epilogue", wide_head_qkv_epilogue_kernel,
                      {head_grid, 32 * ROW_WARPS, 0}, epilogue_args{*gemm, gemm_output});
    }
    dim3 grid(count_n_tiles(*gemm), ceil_div(gemm->rows.count, ROW_WARPS * EPILOGUE_ROWS));
    launch(stream, "epilogue", epilogue_kernel,
           {grid, 32 * ROW_WARPS, ROW_WARPS * EPILOGUE_ROWS * sizeof(row_metadata)},
           epilogue_args{*gemm, gemm_output});
}

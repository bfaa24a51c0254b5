/* rows.cu: elementwise kernels: GEMM input conversion, embedding lookup, RMSNorm and causal
 * conv1d. */
#include "kernels/cuda/dequantize.cuh"
#include "kernels/cuda/elementwise/rows.cuh"

KERNEL prepare_gemm_input_kernel(ARGS(cuda_rows) r) {
    map_rows(r, false, [&](int row, int column) {
        return vec4_load(r.values + (size_t)row * r.stride + column);
    });
}

void cuda_prepare_gemm_input(cuda_stream *stream, const cuda_rows *rows) {
    launch(stream, "prepare_gemm_input", prepare_gemm_input_kernel, get_row_launch_config(*rows),
           *rows);
}

KERNEL embed_kernel(ARGS(cuda_embed_args) args) {
    map_rows(args.to, true, [&](int row, int column) {
        int token = batch_get_rows(args.device_batch, (batch_pass)args.pass)[row].token;
        float2 low = dequantize_matrix_pair(args.table, token, column);
        float2 high = dequantize_matrix_pair(args.table, token, column + 2);
        return vec4{{low.x, low.y, high.x, high.y}} * args.scale;
    });
}

void cuda_launch_embed(cuda_stream *stream, const cuda_embed_args *args) {
    launch(stream, "embed", embed_kernel, get_row_launch_config(args->to), *args);
}

/* Four columns of a row after RMSNorm. All lanes of the warp must call it. */
DEVICE vec4 load_normed(const cuda_normed_rows &x, int row, int column, int width) {
    return vec4_load(x.values + (size_t)row * x.stride + column) *
           compute_inverse_rms(x.norm, row, width) * load_norm_weight(x.norm, column, width);
}

KERNEL rmsnorm_kernel(ARGS(cuda_rmsnorm_args) args) {
    map_rows(args.to, true, [&](int row, int column) {
        return load_residual(args.to, row, column) +
               load_normed(args.from, row, column, args.to.width);
    });
}

void cuda_launch_rmsnorm(cuda_stream *stream, const cuda_rmsnorm_args *args) {
    launch(stream, "add_rmsnorm", rmsnorm_kernel, get_row_launch_config(args->to), *args);
}

KERNEL conv1d_kernel(ARGS(cuda_conv1d_args) args) {
    map_rows(args.to, true, [&](int row, int column) {
        const batch_header *batch = args.device_batch;
        auto pass = (batch_pass)args.pass;
        int width = args.to.width, group_count = width / args.group_size;
        int t =
            row - batch_get_sequences(batch, pass)[batch_get_rows(batch, pass)[row].seq].first_row;
        vec4 sum = load_residual(args.to, row, column);
        for (int lag = 0; lag <= min(t, args.kernel_size - 1); lag++) {
            int tap = args.first_tap + lag;
            const float *dynamic =
                args.dynamic + (size_t)row * args.dynamic_stride + tap * group_count;
            vec4 coefficient = vec4_load(args.base + tap * width + column);
            UNROLL_4(c) coefficient.at[c] += dynamic[(column + c) / args.group_size];
            sum = sum + coefficient * load_normed(args.from, row - lag, column, width);
        }
        return sum;
    });
}

void cuda_launch_conv1d(cuda_stream *stream, const cuda_conv1d_args *args) {
    launch(stream, "conv1d", conv1d_kernel, get_row_launch_config(args->to), *args);
}

/* delta_net.c: the launch sequences of the gated delta net and the attention output gate. A
 * backend_recurrent_state handle is a device address. */
#include "kernels/cuda/delta_net/recurrence.h"
#include "kernels/cuda/device.h"

backend_recurrent_state *cuda_create_recurrent_state(compute_backend *backend, int32_t layer_count,
                                                     error_msg *err) {
    cuda_backend *cb = as_cuda_backend(backend);
    size_t slot_count = (size_t)layer_count * (size_t)cb->config.limits.state_count;
    void *states = cuda_allocate(cb, slot_count * delta_get_slot_bytes(&cb->config.limits));
    return cuda_stream_report_error(&cb->stream, err) ? states : nullptr;
}

/* Stores the matrices' FP32 outputs concatenated along N, each padded to BLOCK_N. */
static cuda_rows run_projections(cuda_backend *cb, batch_pass pass, backend_input input,
                                 const backend_matrix *const matrices[3],
                                 cuda_workspace_region region) {
    int32_t width = as_cuda_matrix(matrices[0])->column_count;
    gemm_input x = cuda_get_gemm_input(cb, pass, input, width);
    gemm_params p = cuda_make_gemm_params(cb, pass, x, matrices[0], matrices[1], matrices[2]);
    p.epilogue = EPILOGUE_STORE_F32;
    p.out = cb->workspace[region];
    p.out_stride = gemm_get_column_offset(&p, 3);
    cuda_run_gemm(cb, &p);
    return (cuda_rows){p.out, p.out_stride, p.matrices[0].row_count, p.rows};
}

void cuda_output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                      const backend_matrix *gate, backend_buffer heads) {
    cuda_backend *cb = as_cuda_backend(backend);
    cuda_rows gates =
        run_projections(cb, pass, input, (const backend_matrix *[3]){gate}, WORK_PROJECTED);
    cuda_launch_output_gate(&cb->stream, &gates, cb->buffers[heads].values,
                            cb->buffers[heads].stride);
}

void cuda_gated_delta_net(compute_backend *backend, backend_input input, const delta_net_op *op,
                          backend_buffer output) {
    cuda_backend *cb = as_cuda_backend(backend);
    const backend_limits *limits = &cb->config.limits;
    cuda_rows inputs =
        run_projections(cb, PASS_TARGET, input, (const backend_matrix *[]){op->qkv, op->a, op->b},
                        WORK_DELTA_INPUTS);
    cuda_rows z =
        run_projections(cb, PASS_TARGET, input, (const backend_matrix *[3]){op->z}, WORK_PROJECTED);
    cuda_delta_net_args delta = {
        .memory = delta_make_memory(limits, cuda_get_batch(cb), op, inputs.values,
                                    cb->workspace[WORK_DELTA_ACTIVATED], (size_t)inputs.stride),
        .rows = inputs.rows,
        .sequences = {0, cb->shape.decode.sequence_count + cb->shape.prefill.sequence_count,
                      &cuda_get_batch(cb)->passes[PASS_TARGET].sequence_count},
        .conv = as_device_floats(op->conv),
        .rates = as_device_floats(op->rates),
        .a_bias = as_device_floats(op->a_bias),
        .norm = as_device_floats(op->head_norm.weight),
        .epsilon = op->head_norm.epsilon,
        .tiles_key_heads = op->tiles_key_heads,
        .z = z.values,
        .state_outputs = cb->workspace[WORK_DELTA_OUTPUTS],
        .z_stride = z.stride,
        .attention_output = cb->buffers[output].values,
        .attention_output_stride = cb->buffers[output].stride,
    };
    cuda_launch_delta_net(&cb->stream, &delta);
}

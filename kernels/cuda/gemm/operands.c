/* operands.c: prepares GEMM inputs and parameters on the host, and launches the GEMMs. */
#include <assert.h>

#include "kernels/cuda/device.h"
#include "kernels/cuda/elementwise/rows.h"

batch_header *cuda_get_batch(const cuda_backend *cb) {
    return cb->workspace[WORK_BATCH];
}

cuda_range cuda_get_pass_rows(const cuda_backend *cb, batch_pass pass) {
    const cuda_step_shape *s = &cb->shape;
    int32_t row_count =
        pass == PASS_DRAFT ? s->draft.row_count : s->decode.row_count + s->prefill.row_count;
    return (cuda_range){0, row_count, &cuda_get_batch(cb)->passes[pass].row_count};
}

static gemm_input get_input_buffer(const cuda_backend *cb, const float *weight) {
    int32_t stride = cb->config.limits.hidden_size;
    if (!weight) return (gemm_input){cb->workspace[WORK_UNNORMED], stride};
    return (gemm_input){cb->workspace[WORK_NORMED], stride, weight, cb->workspace[WORK_SQUARES],
                        cuda_count_tiles(stride)};
}

static cuda_rows get_buffer_rows(const cuda_backend *cb, batch_pass pass, backend_buffer buffer,
                                 int32_t width) {
    cuda_buffer device_buffer = cb->buffers[buffer];
    assert(!device_buffer.is_bf16 && width <= device_buffer.stride);
    return (cuda_rows){device_buffer.values, device_buffer.stride, width,
                       cuda_get_pass_rows(cb, pass)};
}

gemm_input cuda_get_gemm_input(cuda_backend *cb, batch_pass pass, backend_input input,
                               int32_t width) {
    cuda_buffer device_buffer = cb->buffers[input.buffer];
    if (device_buffer.is_bf16) {
        assert(!input.norm.weight);
        return (gemm_input){device_buffer.values, device_buffer.stride};
    }
    assert(width <= cb->config.limits.hidden_size);
    cuda_rows rows = get_buffer_rows(cb, pass, input.buffer, width);
    prepared_input required = {rows.values, as_device_floats(input.norm.weight), (int32_t)pass,
                               width};
    prepared_input *current = required.weight ? &cb->normed : &cb->unnormed;
    rows.next_input = get_input_buffer(cb, required.weight);
    rows.next_input.epsilon = input.norm.epsilon;
    if (memcmp(current, &required, sizeof required) != 0)
        cuda_prepare_gemm_input(&cb->stream, &rows);
    *current = required;
    return rows.next_input;
}

cuda_rows cuda_prepare_output_rows(cuda_backend *cb, batch_pass pass, backend_output output,
                                   int32_t width, const gemm_input *in_use) {
    cuda_rows rows = get_buffer_rows(cb, pass, output.buffer, width);
    rows.accumulates = output.mode == OUTPUT_ADD;
    if (cb->normed.source == rows.values) cb->normed.source = nullptr;
    if (cb->unnormed.source == rows.values) cb->unnormed.source = nullptr;
    if (!output.next_norm || width > cb->config.limits.hidden_size) return rows;
    gemm_input next = get_input_buffer(cb, as_device_floats(output.next_norm->weight));
    if (in_use && in_use->values == next.values) return rows; /* Other blocks still read it. */
    rows.next_input = next;
    *(next.weight ? &cb->normed : &cb->unnormed) =
        (prepared_input){rows.values, next.weight, (int32_t)pass, width};
    return rows;
}

gemm_params cuda_make_gemm_params(const cuda_backend *cb, batch_pass pass, gemm_input x,
                                  const backend_matrix *a, const backend_matrix *b,
                                  const backend_matrix *c) {
    size_t partial_count =
        cuda_get_region_bytes(&cb->config.limits, WORK_SPLIT_K_PARTIALS) / sizeof(float);
    gemm_params p = {
        .x = x,
        .device_batch = cuda_get_batch(cb),
        .pass = (int32_t)pass,
        .rows = cuda_get_pass_rows(cb, pass),
        .split_k_partials = cb->workspace[WORK_SPLIT_K_PARTIALS],
        .max_split_k_blocks = (int32_t)(partial_count / BLOCK_M / BLOCK_N),
    };
    const backend_matrix *matrices[] = {a, b, c};
    for (size_t i = 0; i < COUNT_OF(matrices); i++) {
        if (!matrices[i]) continue;
        p.matrices[i] = *as_cuda_matrix(matrices[i]);
        assert(p.matrices[i].column_count <= x.stride &&
               (!p.column_count || p.column_count == p.matrices[i].column_count));
        p.column_count = p.matrices[i].column_count;
    }
    return p;
}

void cuda_run_gemm(cuda_backend *cb, const gemm_params *p) {
    if (gemm_can_fuse_epilogue(p)) {
        cuda_launch_gemm(&cb->stream, p);
        return;
    }
    gemm_params deferred = *p;
    deferred.epilogue = EPILOGUE_UNFUSED;
    deferred.out = cb->workspace[WORK_GEMM_OUTPUT];
    deferred.out_stride = gemm_get_column_offset(p, 3);
    cuda_launch_gemm(&cb->stream, &deferred);
    cuda_launch_epilogue(&cb->stream, p, deferred.out);
}

/* moe.c: the launch sequence of a mixture-of-experts layer. Routing results stay on the device, so
 * one CUDA graph serves every step: each block of the grouped GEMM looks up its expert and rows. */
#include "kernels/cuda/device.h"
#include "kernels/cuda/moe/routing.h"

typedef struct {
    mlp_weights first;             /* expert 0; all experts have its shapes and formats */
    const uint8_t *const *weights; /* device, as in gemm_params */
} expert_set;

backend_experts *cuda_create_experts(compute_backend *backend, const mlp_weights *experts,
                                     int32_t expert_count, error_msg *err) {
    cuda_backend *cb = as_cuda_backend(backend);
    const uint8_t *table[BACKEND_MAX_EXPERTS][3];
    for (int32_t e = 0; e < expert_count; e++) {
        const backend_matrix *matrices[] = {experts[e].gate, experts[e].up, experts[e].down};
        const backend_matrix *first[] = {experts->gate, experts->up, experts->down};
        for (int i = 0; i < 3; i++) {
            table[e][i] = as_cuda_matrix(matrices[i])->data;
            if (cuda_have_same_encoding(as_cuda_matrix(matrices[i]), as_cuda_matrix(first[i])))
                continue;
            error_format(err,
                         "expert %d has a different weight type from expert 0; on CUDA a layer's "
                         "experts must be of one type",
                         e);
            return nullptr;
        }
    }
    void *weights = cuda_allocate(cb, cuda_get_experts_bytes(expert_count));
    cuda_stream_memcpy(&cb->stream, weights, table, cuda_get_experts_bytes(expert_count),
                       cudaMemcpyHostToDevice);
    cuda_stream_synchronize(&cb->stream);
    return cuda_copy_to_host_heap(cb, &(expert_set){*experts, weights}, sizeof(expert_set), err);
}

/* The M tile of the grouped GEMM: twice the mean row count per expert. The groups of an expert with
 * more rows are adjacent in the grid, so all but the first read its weights from L2. */
static int32_t choose_group_rows(int32_t row_count, const moe_op *op) {
    int32_t target_rows =
                2 * row_count * op->active_expert_count / as_cuda_matrix(op->router)->row_count,
            group_rows = MIN_BLOCK_M;
    while (group_rows < MIN(MIN(target_rows, row_count), BLOCK_M)) group_rows *= 2;
    return group_rows;
}

static moe_params run_router(cuda_backend *cb, batch_pass pass, const moe_op *op, gemm_input x) {
    gemm_params p = cuda_make_gemm_params(cb, pass, x, op->router, op->shared_gate, nullptr);
    p.epilogue = EPILOGUE_STORE_F32;
    p.out = cb->workspace[WORK_PROJECTED];
    p.out_stride = gemm_get_column_offset(&p, 3);
    cuda_launch_gemm(&cb->stream, &p);
    moe_params m = {.rows = p.rows,
                    .scores = p.out,
                    .scores_stride = p.out_stride,
                    .expert_count = p.matrices[0].row_count,
                    .active_expert_count = op->active_expert_count,
                    .renormalizes = op->renormalizes,
                    .assignments = cb->workspace[WORK_EXPERT_ASSIGNMENTS],
                    .permuted_row_count = cb->workspace[WORK_PERMUTATION],
                    .input_rows = (int32_t *)cb->workspace[WORK_PERMUTATION] + 1,
                    .groups = cb->workspace[WORK_EXPERT_GROUPS],
                    .group_rows = choose_group_rows(p.rows.count, op)};
    int32_t assignment_count = p.rows.count * op->active_expert_count;
    m.max_groups = MIN(assignment_count, m.expert_count + assignment_count / m.group_rows);
    cuda_launch_moe_routing(&cb->stream, &m);
    return m;
}

static gemm_params make_gate_up_gemm(const cuda_backend *cb, batch_pass pass, const expert_set *set,
                                     gemm_input x, gemm_input destination) {
    gemm_params p = cuda_make_gemm_params(cb, pass, x, set->first.gate, set->first.up, nullptr);
    p.epilogue = EPILOGUE_SWIGLU;
    p.out = destination.values;
    p.out_stride = destination.stride;
    return p;
}

static gemm_params make_down_gemm(const cuda_backend *cb, batch_pass pass, const expert_set *set,
                                  gemm_input x, uint16_t *destination) {
    gemm_params p = cuda_make_gemm_params(cb, pass, x, set->first.down, nullptr, nullptr);
    p.epilogue = EPILOGUE_UNFUSED;
    p.out = destination;
    p.out_stride = gemm_get_column_offset(&p, 3);
    return p;
}

static void make_grouped(gemm_params *p, const moe_params *m, const uint8_t *const *weights) {
    p->rows = (cuda_range){0, m->rows.count * m->active_expert_count, m->permuted_row_count};
    p->experts = (typeof(p->experts)){m->groups, weights, m->max_groups, m->group_rows};
}

/* The shared expert's rows follow the permuted rows. An unfused SwiGLU uses WORK_GEMM_OUTPUT, so
 * both gate/up GEMMs run before the down GEMMs write there. */
void cuda_moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
              backend_output output) {
    cuda_backend *cb = as_cuda_backend(backend);
    const expert_set *set = (const expert_set *)op->experts,
                     *shared = (const expert_set *)op->shared;
    int32_t width = as_cuda_matrix(op->router)->column_count;
    gemm_input x = cuda_get_gemm_input(cb, pass, input, width);
    moe_params m = run_router(cb, pass, op, x);
    size_t permuted_row_count = (size_t)m.rows.count * (size_t)m.active_expert_count;
    gemm_input intermediate = {cb->workspace[WORK_GATED], cb->config.limits.expert_size};
    gemm_input shared_intermediate = {intermediate.values +
                                          permuted_row_count * (size_t)intermediate.stride,
                                      intermediate.stride};

    gemm_params p = make_gate_up_gemm(cb, pass, set, x, intermediate);
    make_grouped(&p, &m, set->weights);
    p.experts.input_rows = m.input_rows;
    cuda_run_gemm(cb, &p);
    if (shared) {
        p = make_gate_up_gemm(cb, pass, shared, x, shared_intermediate);
        cuda_run_gemm(cb, &p);
    }

    m.results = cb->workspace[WORK_GEMM_OUTPUT];
    p = make_down_gemm(cb, pass, set, intermediate, m.results);
    make_grouped(&p, &m, set->weights + 2);
    cuda_launch_gemm(&cb->stream, &p);
    m.results_stride = p.out_stride;
    if (shared) {
        m.shared_results = m.results + permuted_row_count * (size_t)m.results_stride;
        p = make_down_gemm(cb, pass, shared, shared_intermediate, m.shared_results);
        cuda_launch_gemm(&cb->stream, &p);
    }
    cuda_rows destination = cuda_prepare_output_rows(cb, pass, output, width, nullptr);
    cuda_launch_moe_combine(&cb->stream, &m, &destination);
}

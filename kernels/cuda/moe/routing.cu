/* routing.cu: MoE top-k routing, sorting by expert, and the weighted sum of expert outputs. The
 * sort uses atomics, so its order varies, but each row sums its experts in descending score order,
 * so results are deterministic. */
#include "kernels/cuda/elementwise/rows.cuh"
#include "kernels/cuda/moe/routing.h"

constexpr int EXPERTS_PER_LANE = BACKEND_MAX_EXPERTS / 32;
constexpr int SORT_THREADS = 256;

/* Returns the expert with the warp's highest remaining score, and sets that score to -inf. The
 * caller clamps the index, so a row of NaN still gets valid experts. */
DEVICE int pop_max_score(float (&scores)[EXPERTS_PER_LANE], float *best) {
    *best = -INFINITY;
#pragma unroll
    for (int i = 0; i < EXPERTS_PER_LANE; i++) *best = fmaxf(*best, scores[i]);
    *best = warp_reduce_max(*best);
    int expert = BACKEND_MAX_EXPERTS;
#pragma unroll
    for (int i = EXPERTS_PER_LANE - 1; i >= 0; i--) {
        if (scores[i] == *best) expert = 32 * i + lane_index();
    }
    expert = (int)-warp_reduce_max((float)-expert);
#pragma unroll
    for (int i = 0; i < EXPERTS_PER_LANE; i++) {
        if (32 * i + lane_index() == expert) scores[i] = -INFINITY;
    }
    return expert;
}

/* Softmax and top-k, one warp per row. Lane i stores assignment i. */
KERNEL __launch_bounds__(32 * ROW_WARPS) moe_top_k_kernel(ARGS(moe_params) m) {
    pdl_launch_dependents_and_wait();
    int row = (int)blockIdx.x * ROW_WARPS + warp_index(), lane = lane_index();
    if (row >= load_range_end(m.rows)) return;
    const float *logits = m.scores + (size_t)row * m.scores_stride;
    float scores[EXPERTS_PER_LANE], row_max = -INFINITY, row_sum = 0;
#pragma unroll
    for (int i = 0; i < EXPERTS_PER_LANE; i++) {
        scores[i] = 32 * i + lane < m.expert_count ? logits[32 * i + lane] : -INFINITY;
        row_max = fmaxf(row_max, scores[i]);
    }
    row_max = warp_reduce_max(row_max);
#pragma unroll
    for (int i = 0; i < EXPERTS_PER_LANE; i++) row_sum += exp2_fast((scores[i] - row_max) * LOG2_E);
    expert_assignment assignment = {};
    for (int i = 0; i < m.active_expert_count; i++) {
        float score;
        int expert = min(pop_max_score(scores, &score), m.expert_count - 1);
        if (lane == i) assignment = {expert, exp2_fast((score - row_max) * LOG2_E), 0};
    }
    assignment.routing_weight /=
        warp_reduce_sum(m.renormalizes ? assignment.routing_weight : row_sum);
    if (lane < m.active_expert_count)
        m.assignments[row * m.active_expert_count + lane] = assignment;
}

struct sort_shared {
    int next_row[BACKEND_MAX_EXPERTS]; /* per expert: a row count, then its next permuted row */
    int assigned_row_count, group_count;
};

KERNEL __launch_bounds__(SORT_THREADS) moe_sort_kernel(ARGS(moe_params) m) {
    pdl_launch_dependents_and_wait();
    auto *shared = (sort_shared *)get_shared_memory();
    int assignment_count = load_range_end(m.rows) * m.active_expert_count, thread = thread_index();
    for (int e = thread; e < m.expert_count; e += SORT_THREADS) shared->next_row[e] = 0;
    if (thread == 0) shared->assigned_row_count = shared->group_count = 0;
    __syncthreads();
    for (int i = thread; i < assignment_count; i += SORT_THREADS)
        atomicAdd(&shared->next_row[m.assignments[i].expert], 1);
    __syncthreads();
    for (int e = thread; e < m.expert_count; e += SORT_THREADS) {
        int row_count = shared->next_row[e];
        if (!row_count) continue;
        int first = shared->next_row[e] = atomicAdd(&shared->assigned_row_count, row_count);
        int group = atomicAdd(&shared->group_count, ceil_div(row_count, m.group_rows));
        for (int offset = 0; offset < row_count; offset += m.group_rows) {
            m.groups[group++] = {e, first + offset, min(m.group_rows, row_count - offset)};
        }
    }
    __syncthreads();
    for (int i = thread; i < assignment_count; i += SORT_THREADS) {
        int permuted_row = m.assignments[i].permuted_row =
            atomicAdd(&shared->next_row[m.assignments[i].expert], 1);
        m.input_rows[permuted_row] = i / m.active_expert_count;
    }
    for (int i = shared->group_count + thread; i < m.max_groups; i += SORT_THREADS)
        m.groups[i] = {};
    if (thread == 0) *m.permuted_row_count = assignment_count;
}

void cuda_launch_moe_routing(cuda_stream *stream, const moe_params *moe) {
    launch(stream, "moe_top_k", moe_top_k_kernel,
           {dim3(ceil_div(moe->rows.count, ROW_WARPS)), 32 * ROW_WARPS, 0}, *moe);
    launch(stream, "moe_sort", moe_sort_kernel, {dim3(1), SORT_THREADS, sizeof(sort_shared)}, *moe);
}

struct combine_args {
    moe_params moe;
    cuda_rows to;
};

KERNEL moe_combine_kernel(ARGS(combine_args) args) {
    const moe_params &m = args.moe;
    map_rows(args.to, true, [&](int row, int column) {
        vec4 sum = vec4_splat(0);
        if (m.shared_results) {
            float gate = m.scores[(size_t)row * m.scores_stride +
                                  cuda_count_tiles(m.expert_count) * BLOCK_N];
            sum = vec4_load(m.shared_results + (size_t)row * m.results_stride + column) *
                  sigmoid(gate);
        }
#pragma unroll 8
        for (int i = 0; i < m.active_expert_count; i++) {
            expert_assignment assignment = m.assignments[row * m.active_expert_count + i];
            sum = sum + vec4_load(m.results + (size_t)assignment.permuted_row * m.results_stride +
                                  column) *
                            assignment.routing_weight;
        }
        return load_residual(args.to, row, column) + sum;
    });
}

void cuda_launch_moe_combine(cuda_stream *stream, const moe_params *moe, const cuda_rows *to) {
    launch(stream, "moe_combine", moe_combine_kernel, get_row_launch_config(*to),
           combine_args{*moe, *to});
}

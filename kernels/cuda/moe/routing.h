/* routing.h: launch arguments for MoE routing and for combining expert outputs. */
#pragma once
#include "kernels/cuda/launch.h"

C_LINKAGE_BEGIN

/* Sorting by expert maps each (row, expert) assignment to a permuted row, which is a row of the
 * grouped GEMMs. */
typedef struct {
    cuda_range rows;
    const float *scores; /* router logits; the next tile holds the shared expert's gate */
    int32_t scores_stride, expert_count, active_expert_count;
    bool renormalizes;
    expert_assignment *assignments; /* [row][active_expert_count] */
    int32_t *permuted_row_count, *input_rows;
    cuda_expert_group *groups;
    int32_t max_groups, group_rows;
    uint16_t *results, *shared_results; /* by permuted row; by input row, or nullptr */
    int32_t results_stride;
} moe_params;
/* Top-k routing and sorting: fills assignments, the permutation and groups from `scores`. */
void cuda_launch_moe_routing(cuda_stream *stream, const moe_params *moe);
/* Unpermutes: each output row is the sum of its experts' results times their routing weights. */
void cuda_launch_moe_combine(cuda_stream *stream, const moe_params *moe, const cuda_rows *to);

C_LINKAGE_END

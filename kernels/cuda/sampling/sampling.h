/* sampling.h: launch arguments for sampling, tree verification and draft tree construction. */
#pragma once
#include "kernels/cuda/launch.h"

C_LINKAGE_BEGIN

/* The output of EPILOGUE_LOGITS for a range of rows. */
typedef struct {
    const batch_header *device_batch;
    cuda_range rows;
    float *logits, *saved;
    const float *tile_stats;
    int32_t vocab_size;
} cuda_logits;

/* logits->rows indexes the batch's outputs. Overwrites the logits. */
void cuda_launch_sample(cuda_stream *stream, const cuda_logits *logits, sample_output *outputs);
/* logits->rows indexes the draft pass's rows. */
void cuda_launch_draft_top_k(cuda_stream *stream, const cuda_logits *logits,
                             int32_t candidate_count, proposal *proposals);
void cuda_launch_verify_tree(cuda_stream *stream, batch_header *device_batch, int32_t max_sequences,
                             const sample_output *outputs);

typedef struct {
    const batch_header *device_batch;
    int32_t max_drafts, candidate_count;
    proposal *proposals;
    float *edges; /* tree_edge_scores for each draft, or nullptr without a selector */
    cuda_matrix predecessors, successors;
    const float *projected;
    int32_t projected_stride;
    const float *row_tokens; /* or nullptr */
} cuda_draft_tree_args;
void cuda_launch_build_draft_tree(cuda_stream *stream, const cuda_draft_tree_args *args);

C_LINKAGE_END

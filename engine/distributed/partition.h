/* partition.h: assigns a contiguous range of layers to each pipeline stage. Pure computation. */
#pragma once
#include <stdint.h>

/* The first layer's cost includes the embedding table; the last layer's includes the LM head and
 * the draft model. */
typedef struct {
    double fixed_bytes, token_bytes;  /* weights; KV cache per token */
    double decode_time, prefill_time; /* relative; the two units are independent */
} layer_cost;

typedef struct {
    const layer_cost *layers;
    int32_t layer_count, stage_count; /* 1 <= stage_count <= layer_count */
    const double *available_bytes;    /* [stage_count] for weights and KV cache */
    double token_count;               /* KV cache capacity required on every stage */
} partition_problem;

/* Sets ends[0..stage_count) to each stage's exclusive end layer.
 *
 * A stage's load is the larger of its fractions of the total decode_time and prefill_time; they
 * differ because the LM head affects only decode. Among the partitions with KV capacity for
 * token_count tokens, selects the one that minimizes the maximum load. If there is none, selects
 * the one with the largest capacity. */
void partition_layers(const partition_problem *problem, int32_t *ends);

/* stats.h: the engine's gauges and counters. Counters accumulate from start-up; subtract two
 * snapshots to measure an interval.
 *
 * A step is one batch. A round is one decode step of one sequence with speculation enabled: it
 * verifies zero or more draft tokens, and emits the accepted ones plus a bonus token. */
#pragma once
#include "kernels/batch/batch.h"

typedef struct {
    int32_t running_count, waiting_count; /* sequences */
    /* Capacity of the KV pages that sequences reference; excludes evictable prefix cache pages. */
    int32_t used_token_count;
    int64_t waiting_token_count;
    int64_t step_count, preemption_count;
    int64_t total_prompt_token_count, total_cached_token_count, total_output_token_count;
    int64_t round_count;
    int64_t proposed_count, accepted_count; /* draft tokens */
    int64_t drafted_round_count;            /* rounds that had a proposal from the draft model */
    /* [i]: rounds whose tree reached depth i + 1, and rounds that accepted a token at that depth */
    int64_t proposed_count_by_depth[BATCH_MAX_TREE_DEPTH];
    int64_t accepted_count_by_depth[BATCH_MAX_TREE_DEPTH];
    /* Over decode-only steps (no prefill rows): their count, the KV tokens that they read, and
     * their time in the target model, in the draft model and on the host. */
    int64_t decode_step_count, decode_kv_token_count;
    double verify_s, draft_s, host_s;
} engine_stats;

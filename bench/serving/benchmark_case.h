/* benchmark_case.h: the samples of one engine at one concurrency, and their summary statistics. */
#pragma once
#include "bench/serving/engine_under_test.h"

typedef struct {
    const engine_under_test *engine;
    int32_t concurrency;
    char *error; /* if set, the case has no results */

    real_vec tok_s, output_tokens, prompt_tokens, cached_tokens; /* per repeat */
    real_vec ttft_ms, tpot_ms, prefill_tok_s, accept_lengths;    /* per reply */
    VEC(uint64_t) output_hashes;                                 /* [repeat][reply] */
    real_vec memory_mib;
    size_t request_count; /* in the first repeat */
    double wall_s, client_cpu_s;
    double decoded_count; /* tokens after each reply's first */
    bool was_drafted;
    engine_counters counters;
} benchmark_case;

typedef struct {
    double mean, p50, p99;
} latency_summary;

/* The median, minimum and maximum over the repeats. */
typedef struct {
    double value, low, high;
} median_range;

typedef struct {
    latency_summary ttft_ms, tpot_ms;
    median_range tok_s;
    double output_tokens, prompt_tokens, cached_tokens, prefill_tok_s;
    double accept_length;
    double drafted_fraction; /* fraction of the rounds that ran the draft model */
    double accept_rate_by_depth[BATCH_MAX_TREE_DEPTH];
    double verify_ms, draft_ms, host_ms; /* per decode step */
    double decode_bytes_per_s;
} benchmark_summary;

void benchmark_case_add_repeat(benchmark_case *c, const load_result *result);
bool benchmark_case_is_measured(const benchmark_case *c);
void benchmark_case_free(benchmark_case *c);

/* The functions below accept nullptr for a missing case. An unmeasured value is NaN. */
benchmark_summary benchmark_case_summarize(const benchmark_case *c);
/* Divides c's median tok/s by baseline's. The range is over the per-repeat ratios. */
median_range benchmark_case_compute_ratio(const benchmark_case *c, const benchmark_case *baseline);
/* Returns the number of replies that differ, or -1 if either case is unmeasured. */
int32_t benchmark_case_count_differences(const benchmark_case *c, const benchmark_case *baseline);

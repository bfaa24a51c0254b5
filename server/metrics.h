/* metrics.h: Prometheus metrics, under the names that SGLang's and vLLM's dashboards use.
 * Not thread-safe. Zero-initialize before use. */
#pragma once
#include "server/response.h"

constexpr int METRICS_BUCKET_COUNT = 22;

typedef struct {
    int64_t counts[METRICS_BUCKET_COUNT + 1]; /* not cumulative; the last bucket is +Inf */
    double sum;
} histogram;

typedef struct {
    histogram time_to_first_token, inter_token_latency, e2e_latency, queue_time;
    int64_t stopped_count, length_capped_count, aborted_count;
    /* Throughput is averaged over the interval between two scrapes. */
    double last_scrape_s, tokens_per_s;
    int64_t last_output_token_count;
} metrics;

/* Records a response whose choices have all finished. */
void metrics_record_response(metrics *m, const response *res);
void metrics_write(metrics *m, const served_model *model, const engine_stats *stats, bytes *out);
/* Mean tokens per speculative round, including the bonus token; 0 before the first round. */
double metrics_get_accept_length(const engine_stats *stats);

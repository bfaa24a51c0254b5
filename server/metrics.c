#include "server/metrics.h"

#include "base/clock.h"

static const double BUCKET_BOUNDS_S[METRICS_BUCKET_COUNT] = {
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25,
    0.5,   0.75,   1,     2.5,    5,    10,    20,    40,   80,    160, 640};

static void observe_histogram(histogram *h, double value_s, int64_t sample_count) {
    int32_t bucket = 0;
    while (bucket < METRICS_BUCKET_COUNT && value_s > BUCKET_BOUNDS_S[bucket]) bucket++;
    h->counts[bucket] += sample_count;
    h->sum += value_s * (double)sample_count;
}

void metrics_record_response(metrics *m, const response *res) {
    for (int32_t i = 0; i < res->choice_count; i++) {
        const choice *c = &res->choices[i];
        int64_t token_count = (int64_t)c->generated.tokens.n;
        ++*(c->finish_reason == CHOICE_ABORTED  ? &m->aborted_count
            : c->finish_reason == CHOICE_LENGTH ? &m->length_capped_count
                                                : &m->stopped_count);
        if (token_count) observe_histogram(&m->time_to_first_token, c->first_token_s, 1);
        if (c->finish_reason == CHOICE_ABORTED) continue;
        observe_histogram(&m->e2e_latency, c->finished_s, 1);
        observe_histogram(&m->queue_time, c->summary.queued_s, 1);
        if (token_count < 2) continue;
        observe_histogram(&m->inter_token_latency,
                          (c->finished_s - c->first_token_s) / (double)(token_count - 1),
                          token_count - 1);
    }
}

double metrics_get_accept_length(const engine_stats *stats) {
    return stats->round_count ? 1 + (double)stats->accepted_count / (double)stats->round_count : 0;
}

/* One metric, exported under each of `names`. */
typedef struct {
    const char *names[4];
    const char *help;
    double value;
    const histogram *histogram;
} metric_family;

static void write_histogram(const char *name, const char *label, const histogram *h, bytes *out) {
    long total = 0;
    for (int32_t i = 0; i < METRICS_BUCKET_COUNT; i++) {
        total += h->counts[i];
        bytes_printf(out, "%s_bucket{%s,le=\"%g\"} %ld\n", name, label, BUCKET_BOUNDS_S[i], total);
    }
    total += h->counts[METRICS_BUCKET_COUNT];
    bytes_printf(out, "%s_bucket{%s,le=\"+Inf\"} %ld\n%s_sum{%s} %.9g\n%s_count{%s} %ld\n", name,
                 label, total, name, label, h->sum, name, label, total);
}

static void write_metric_family(const metric_family *family, const char *label, bytes *out) {
    for (size_t i = 0; i < COUNT_OF(family->names) && family->names[i]; i++) {
        const char *name = family->names[i];
        const char *type = family->histogram        ? "histogram"
                           : strstr(name, "_total") ? "counter"
                                                    : "gauge";
        bytes_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name, family->help, name, type);
        if (family->histogram) write_histogram(name, label, family->histogram, out);
        if (!family->histogram) bytes_printf(out, "%s{%s} %.15g\n", name, label, family->value);
    }
}

static void write_label(const char *model_name, bytes *label) {
    bytes_add(label, "model_name=\"");
    for (const char *c = model_name; *c; c++) {
        if (strchr("\\\"\n", *c)) bytes_add(label, "\\");
        bytes_append(label, *c == '\n' ? "n" : c, 1);
    }
    bytes_add(label, "\"");
}

static void update_throughput(metrics *m, int64_t output_token_count) {
    double now_s = clock_get_seconds();
    if (now_s - m->last_scrape_s < 1) return;
    if (m->last_scrape_s > 0)
        m->tokens_per_s =
            (double)(output_token_count - m->last_output_token_count) / (now_s - m->last_scrape_s);
    m->last_scrape_s = now_s;
    m->last_output_token_count = output_token_count;
}

void metrics_write(metrics *m, const served_model *model, const engine_stats *s, bytes *out) {
    update_throughput(m, s->total_output_token_count);
    const metric_family families[] = {
        {{"sglang:prompt_tokens_total", "vllm:prompt_tokens_total",
          "vllm:prefix_cache_queries_total"},
         "Prompt tokens, cached ones included.",
         s->total_prompt_token_count},
        {{"sglang:cached_tokens_total", "vllm:prefix_cache_hits_total"},
         "Prompt tokens found in the prefix cache.",
         s->total_cached_token_count},
        {{"sglang:cache_hit_rate"},
         "Fraction of prompt tokens found in the prefix cache.",
         (double)s->total_cached_token_count / MAX(s->total_prompt_token_count, 1)},
        {{"sglang:generation_tokens_total", "vllm:generation_tokens_total"},
         "Tokens generated.",
         s->total_output_token_count},
        {{"sglang:gen_throughput"},
         "Tokens generated per second since the last scrape.",
         m->tokens_per_s},
        {{"sglang:num_requests_total"},
         "Sequences finished.",
         m->stopped_count + m->length_capped_count},
        {{"sglang:num_aborted_requests_total"}, "Sequences cancelled or failed.", m->aborted_count},
        {{"sglang:num_running_reqs", "vllm:num_requests_running"},
         "Sequences running.",
         s->running_count},
        {{"sglang:num_queue_reqs", "vllm:num_requests_waiting"},
         "Sequences waiting.",
         s->waiting_count},
        {{"sglang:num_used_tokens"}, "KV cache used by requests, in tokens.", s->used_token_count},
        {{"sglang:token_usage", "vllm:kv_cache_usage_perc"},
         "Fraction of the KV cache used by requests, from 0 to 1.",
         (double)s->used_token_count / model->info->max_total_tokens},
        {{"vllm:num_preemptions_total"},
         "Sequences preempted because the KV cache was full.",
         s->preemption_count},
        {{"vllm:spec_decode_num_drafts_total"}, "Speculative decoding rounds.", s->round_count},
        {{"vllm:spec_decode_num_draft_tokens_total"}, "Tokens drafted.", s->proposed_count},
        {{"vllm:spec_decode_num_accepted_tokens_total"},
         "Drafted tokens accepted.",
         s->accepted_count},
        {{"sglang:spec_accept_length"},
         "Mean tokens per speculative round.",
         metrics_get_accept_length(s)},
        {{"sglang:time_to_first_token_seconds", "vllm:time_to_first_token_seconds"},
         "Time from arrival to the first token.",
         .histogram = &m->time_to_first_token},
        {{"sglang:time_per_output_token_seconds", "sglang:inter_token_latency_seconds",
          "vllm:inter_token_latency_seconds"},
         "For each token after the first, its sequence's mean time per token.",
         .histogram = &m->inter_token_latency},
        {{"sglang:e2e_request_latency_seconds", "vllm:e2e_request_latency_seconds"},
         "Time from arrival to the last token.",
         .histogram = &m->e2e_latency},
        {{"sglang:queue_time_seconds", "vllm:request_queue_time_seconds"},
         "Time from submission to the first step.",
         .histogram = &m->queue_time},
    };
    bytes label = {};
    write_label(model->name, &label);
    for (size_t i = 0; i < COUNT_OF(families); i++)
        write_metric_family(&families[i], label.data, out);
    const char *name = "vllm:request_success_total";
    bytes_printf(out, "# HELP %s Sequences finished.\n# TYPE %s counter\n", name, name);
    const char *reasons[] = {"stop", "length", "abort"};
    const long counts[] = {m->stopped_count, m->length_capped_count, m->aborted_count};
    for (size_t i = 0; i < COUNT_OF(reasons); i++) {
        bytes_printf(out, "%s{%s,finished_reason=\"%s\"} %ld\n", name, label.data, reasons[i],
                     counts[i]);
    }
    bytes_free(&label);
}

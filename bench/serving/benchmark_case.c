#include "bench/serving/benchmark_case.h"

#include <math.h>

void benchmark_case_add_repeat(benchmark_case *c, const load_result *result) {
    double output_token_count = 0, prompt_token_count = 0, cached_token_count = 0;
    for (size_t i = 0; i < result->replies.n; i++) {
        const timed_reply *r = &result->replies.items[i];
        double ttft_s = r->first_token_s - r->sent_s;
        output_token_count += r->output_token_count;
        prompt_token_count += r->prompt_token_count < 0 ? NAN : r->prompt_token_count;
        cached_token_count += MAX(0, r->cached_token_count);
        vec_push(&c->output_hashes, timed_reply_hash(r));
        vec_push(&c->ttft_ms, 1e3 * ttft_s);
        if (r->prompt_token_count > 0)
            vec_push(&c->prefill_tok_s,
                     (r->prompt_token_count - MAX(0, r->cached_token_count)) / ttft_s);
        c->was_drafted |= r->was_drafted;
        if (r->output_token_count < 2) continue;
        c->decoded_count += r->output_token_count - 1;
        vec_push(&c->tpot_ms,
                 1e3 * (r->last_token_s - r->first_token_s) / (r->output_token_count - 1));
        /* As in the DFlash authors' definition, the token sampled by prefill belongs to no round.
         */
        if (r->round_count)
            vec_push(&c->accept_lengths, (r->output_token_count - 1.0) / r->round_count);
    }
    if (!c->tok_s.n) c->request_count = result->replies.n;
    vec_push(&c->tok_s, output_token_count / result->wall_s);
    vec_push(&c->output_tokens, output_token_count);
    vec_push(&c->prompt_tokens, prompt_token_count);
    vec_push(&c->cached_tokens, cached_token_count);
    c->wall_s += result->wall_s;
    c->client_cpu_s += result->client_cpu_s;
}

bool benchmark_case_is_measured(const benchmark_case *c) {
    return c && !c->error && c->tok_s.n;
}

void benchmark_case_free(benchmark_case *c) {
    real_vec *samples[] = {&c->tok_s,         &c->output_tokens,  &c->prompt_tokens,
                           &c->cached_tokens, &c->ttft_ms,        &c->tpot_ms,
                           &c->prefill_tok_s, &c->accept_lengths, &c->memory_mib};
    for (size_t i = 0; i < COUNT_OF(samples); i++) vec_free(samples[i]);
    vec_free(&c->output_hashes);
    free(c->error);
}

static latency_summary summarize_latency(const real_vec *ms) {
    return (latency_summary){statistics_mean(ms), statistics_quantile(ms, 0.5),
                             statistics_quantile(ms, 0.99)};
}

static median_range compute_median_range(const real_vec *samples) {
    return (median_range){statistics_quantile(samples, 0.5), statistics_quantile(samples, 0),
                          statistics_quantile(samples, 1)};
}

benchmark_summary benchmark_case_summarize(const benchmark_case *c) {
    static const benchmark_case UNMEASURED;
    if (!benchmark_case_is_measured(c)) c = &UNMEASURED;
    const engine_counters *counters = &c->counters;
    const cJSON *info = c->engine ? c->engine->info : nullptr;
    double byte_count = counters->step_count * json_get_real(info, "step_weight_bytes") +
                        counters->key_count * json_get_real(info, "kv_bytes_per_token");
    benchmark_summary summary = {
        .ttft_ms = summarize_latency(&c->ttft_ms),
        .tpot_ms = summarize_latency(&c->tpot_ms),
        .tok_s = compute_median_range(&c->tok_s),
        .output_tokens = round(statistics_quantile(&c->output_tokens, 0.5)),
        .prompt_tokens = round(statistics_quantile(&c->prompt_tokens, 0.5)),
        .cached_tokens = statistics_quantile(&c->cached_tokens, 1),
        .prefill_tok_s = statistics_quantile(&c->prefill_tok_s, 0.5),
        .accept_length = counters->draft_count > 0 ? c->decoded_count / counters->draft_count
                                                   : statistics_mean(&c->accept_lengths),
        .drafted_fraction = cJSON_IsTrue(json_get(info, "has_draft"))
                                ? counters->drafted_round_count / counters->round_count
                                : NAN,
        .verify_ms = 1e3 * counters->verify_s / counters->step_count,
        .draft_ms = 1e3 * counters->draft_s / counters->step_count,
        .host_ms = 1e3 * counters->host_s / counters->step_count,
        /* byte_count excludes the draft model, so draft_s is excluded too. */
        .decode_bytes_per_s = byte_count / (counters->verify_s + counters->host_s),
    };
    for (int i = 0; i < BATCH_MAX_TREE_DEPTH; i++)
        summary.accept_rate_by_depth[i] =
            counters->accepted_count_by_depth[i] / counters->proposed_count_by_depth[i];
    return summary;
}

median_range benchmark_case_compute_ratio(const benchmark_case *c, const benchmark_case *baseline) {
    if (!benchmark_case_is_measured(c) || !benchmark_case_is_measured(baseline))
        return (median_range){NAN, NAN, NAN};
    real_vec rates = c->tok_s, baseline_rates = baseline->tok_s, ratios = {};
    rates.n = baseline_rates.n = MIN(rates.n, baseline_rates.n);
    for (size_t i = 0; i < rates.n; i++)
        vec_push(&ratios, rates.items[i] / baseline_rates.items[i]);
    median_range ratio = compute_median_range(&ratios);
    ratio.value = statistics_quantile(&rates, 0.5) / statistics_quantile(&baseline_rates, 0.5);
    vec_free(&ratios);
    return ratio;
}

int32_t benchmark_case_count_differences(const benchmark_case *c, const benchmark_case *baseline) {
    if (!benchmark_case_is_measured(c) || !benchmark_case_is_measured(baseline)) return -1;
    int32_t n = 0;
    for (size_t i = 0; i < MIN(c->output_hashes.n, baseline->output_hashes.n); i++)
        n += c->output_hashes.items[i] != baseline->output_hashes.items[i];
    return n;
}

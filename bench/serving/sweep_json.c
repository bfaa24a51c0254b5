#include "bench/serving/sweep_json.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/command_line.h"

static void add_text(cJSON *object, const char *key, const char *text) {
    cJSON_AddItemToObject(object, key, text ? cJSON_CreateString(text) : cJSON_CreateNull());
}

static cJSON *create_identity_json(const engine_under_test *c) {
    cJSON *entry = cJSON_CreateObject();
    add_text(entry, "engine", c->name);
    add_text(entry, "mode",
             c->is_mode_unknown ? "unknown"
             : c->speculative   ? "speculative"
                                : "target-only");
    json_add_measurement(entry, "pp", c->stage_count ? (double)c->stage_count : NAN);
    add_text(entry, "label", c->label);
    return entry;
}

static cJSON *create_engine_json(const engine_under_test *c) {
    cJSON *entry = create_identity_json(c);
    char *command = command_line_format(c->command.items, c->command.n);
    add_text(entry, "version", c->version);
    add_text(entry, "command", command);
    free(command);
    if (c->kind == ENGINE_PEER) add_text(entry, "model", c->server.model);
    json_add_measurement(entry, "ready_s", statistics_quantile(&c->ready_s, 0.5));
    if (!c->info) return entry;
    add_text(entry, "log", bytes_text(&c->log));
    add_text(entry, "device", json_get_text(c->info, "device_name"));
    add_text(entry, "speculation", json_get_text(c->info, "speculation"));
    add_text(entry, "drafts_by",
             !c->speculative                                ? nullptr
             : cJSON_IsTrue(json_get(c->info, "has_draft")) ? "model"
                                                            : "lookup");
    cJSON_AddNumberToObject(entry, "kv_tokens", json_get_real(c->info, "max_total_tokens"));
    cJSON_AddItemToObject(entry, "stages", cJSON_Duplicate(json_get(c->info, "stages"), true));
    return entry;
}

static void add_latency(cJSON *run, const char *key, latency_summary ms) {
    cJSON *object = cJSON_AddObjectToObject(run, key);
    json_add_measurement(object, "mean", ms.mean);
    json_add_measurement(object, "p50", ms.p50);
    json_add_measurement(object, "p99", ms.p99);
}

static void add_median_range(cJSON *run, const char *key, median_range s) {
    char *range_key = mem_format("%s_range", key);
    json_add_measurement(run, key, s.value);
    if (isnan(s.value))
        cJSON_AddNullToObject(run, range_key);
    else
        json_add_measurements(run, range_key, (double[]){s.low, s.high}, 2);
    free(range_key);
}

static void add_decode_statistics(cJSON *run, const benchmark_summary *summary,
                                  const hardware_peaks *peaks) {
    size_t depth = BATCH_MAX_TREE_DEPTH;
    while (depth && isnan(summary->accept_rate_by_depth[depth - 1])) depth--;
    json_add_measurements(run, "accept_rate_by_position", summary->accept_rate_by_depth, depth);
    if (isnan(summary->verify_ms)) return;
    cJSON *round_ms = cJSON_AddObjectToObject(run, "round_ms");
    json_add_measurement(round_ms, "total",
                         summary->draft_ms + summary->verify_ms + summary->host_ms);
    json_add_measurement(round_ms, "draft", summary->draft_ms);
    json_add_measurement(round_ms, "verify", summary->verify_ms);
    json_add_measurement(round_ms, "host", summary->host_ms);
    json_add_measurement(run, "decode_gb_s", summary->decode_bytes_per_s / 1e9);
    json_add_measurement(run, "bandwidth_share",
                         summary->decode_bytes_per_s / peaks->read_bytes_per_s);
}

static void add_comparison(cJSON *object, const benchmark_case *gallop, const benchmark_case *c) {
    add_text(object, "compared_with", gallop->engine->label);
    add_median_range(object, "gallop_ratio", benchmark_case_compute_ratio(gallop, c));
}

static void add_comparisons(cJSON *run, const sweep *s, const benchmark_case *c) {
    const benchmark_case *gallop[2];
    size_t count = sweep_find_comparisons(s, c, gallop);
    if (count > 0) add_comparison(run, gallop[0], c);
    if (count > 1) add_comparison(cJSON_AddObjectToObject(run, "second_comparison"), gallop[1], c);
}

static cJSON *create_run_json(const sweep *s, const benchmark_case *c,
                              const hardware_peaks *peaks) {
    benchmark_summary summary = benchmark_case_summarize(c);
    const benchmark_case *baseline = sweep_find_baseline(s, c);
    int32_t different_count = benchmark_case_count_differences(c, baseline);
    bool is_measured = benchmark_case_is_measured(c);

    cJSON *run = create_identity_json(c->engine);
    cJSON_AddNumberToObject(run, "concurrency", c->concurrency);
    add_text(run, "error", c->error);
    cJSON_AddNumberToObject(run, "requests", is_measured ? (double)c->request_count : 0);
    cJSON_AddNumberToObject(run, "output_tokens", is_measured ? summary.output_tokens : 0);
    cJSON_AddNumberToObject(run, "prompt_tokens", summary.prompt_tokens);
    cJSON_AddNumberToObject(run, "cached_tokens", summary.cached_tokens);
    add_latency(run, "ttft_ms", summary.ttft_ms);
    add_latency(run, "tpot_ms", summary.tpot_ms);
    add_median_range(run, "tok_s", summary.tok_s);
    json_add_measurements(run, "tok_s_repeats", c->tok_s.items, is_measured ? c->tok_s.n : 0);
    json_add_measurement(run, "prefill_tok_s", summary.prefill_tok_s);
    json_add_measurement(run, "accept_length", summary.accept_length);
    json_add_measurement(run, "drafted_fraction", summary.drafted_fraction);
    add_median_range(run, "speedup", benchmark_case_compute_ratio(c, baseline));
    cJSON_AddItemToObject(run, "identical_output",
                          different_count < 0 ? cJSON_CreateNull()
                                              : cJSON_CreateBool(!different_count));
    if (different_count > 0) cJSON_AddNumberToObject(run, "different_replies", different_count);
    if (is_measured) {
        char digits[17];
        snprintf(digits, sizeof digits, "%016" PRIx64,
                 hash_bytes(0, c->output_hashes.items, c->request_count * sizeof(uint64_t)));
        add_text(run, "output_hash", digits);
    }
    json_add_measurements(run, "memory_mib", c->memory_mib.items,
                          is_measured ? c->memory_mib.n : 0);
    add_comparisons(run, s, c);
    add_decode_statistics(run, &summary, peaks);
    json_add_measurement(run, "client_cpu_share", c->client_cpu_s / c->wall_s);
    return run;
}

void sweep_add_json(cJSON *report, const sweep *s, const hardware_peaks *peaks) {
    cJSON *engines = cJSON_AddArrayToObject(report, "engines");
    for (size_t i = 0; i < s->engines.n; i++)
        cJSON_AddItemToArray(engines, create_engine_json(&s->engines.items[i]));
    cJSON *runs = cJSON_AddArrayToObject(report, "runs");
    for (size_t i = 0; i < s->cases.n; i++) {
        const benchmark_case *c = &s->cases.items[i];
        if (c->error || c->tok_s.n) cJSON_AddItemToArray(runs, create_run_json(s, c, peaks));
    }
    cJSON *notes = cJSON_AddArrayToObject(report, "notes");
    for (size_t i = 0; i < s->notes.n; i++)
        cJSON_AddItemToArray(notes, cJSON_CreateString(s->notes.items[i]));
}

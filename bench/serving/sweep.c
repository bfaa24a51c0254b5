#include "bench/serving/sweep.h"

#include <stdarg.h>
#include <stdio.h>

#include "bench/datasets/workload.h"

constexpr int WARMUP_TOKEN_COUNT = 24;
/* Extra tokens: a reply may tokenize longer as chat history, and drafting needs lookahead slots. */
constexpr int CONTEXT_MARGIN = 64;
constexpr int CONTEXT_ALIGNMENT = 256; /* llama.cpp rounds a slot's context up to a multiple. */

typedef struct {
    const sweep_settings *settings;
    sweep *sweep;
    workload workload;
    progress progress;
    uint32_t warmup_count;
} sweep_runner;

void sweep_add_note(sweep *s, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < s->notes.n; i++)
        if (!strcmp(s->notes.items[i], text)) return;
    string_list_add(&s->notes, text);
}

static void add_engine(sweep_runner *r, engine_kind kind, const char *name, bool speculative,
                       int32_t stage_count) {
    const int_vec *stage_counts = &r->settings->stage_counts;
    bytes label = {};
    bytes_add(&label, name);
    if (kind != ENGINE_PEER) bytes_add(&label, speculative ? " speculative" : " target-only");
    if (stage_count > 1 || (stage_count && stage_counts->n > 1))
        bytes_printf(&label, " pp %d", stage_count);
    vec_push(&r->sweep->engines,
             (engine_under_test){kind, name, speculative, stage_count, label.data});
}

static void add_engines_and_cases(sweep_runner *r) {
    const sweep_settings *s = r->settings;
    for (size_t i = 0; i < s->stage_counts.n; i++) {
        int32_t n = s->stage_counts.items[i];
        if (s->target_only) add_engine(r, ENGINE_GALLOP, "gallop", false, n);
        if (s->speculative) add_engine(r, ENGINE_GALLOP, "gallop", true, n);
        if (!s->llama_server) continue;
        if (s->target_only || !s->gguf_draft) add_engine(r, ENGINE_LLAMA, "llama.cpp", false, n);
        if (s->speculative && s->gguf_draft) add_engine(r, ENGINE_LLAMA, "llama.cpp", true, n);
    }
    sweep *out = r->sweep;
    for (size_t i = 0; i < s->peer_count; i++) {
        add_engine(r, ENGINE_PEER, s->peers[i].name, false, 0);
        engine_under_test *c = &out->engines.items[out->engines.n - 1];
        engine_under_test_discover_peer(c, &s->peers[i]);
        r->workload.is_unique_per_pass |= !c->flush_path;
    }
    for (size_t i = 0; i < out->engines.n; i++)
        for (size_t j = 0; j < s->concurrencies.n; j++)
            vec_push(&out->cases,
                     (benchmark_case){&out->engines.items[i], s->concurrencies.items[j]});
}

static void add_caveat_notes(const sweep_runner *r, const workload_summary *summary,
                             int32_t max_concurrency) {
    const sweep_settings *s = r->settings;
    sweep *out = r->sweep;
    if (s->random_weights)
        sweep_add_note(out,
                       "gallop ran on random weights: step times are real, but acceptance, and "
                       "any speculative tok/s or speed-up, says nothing of a real model.");
    if (s->is_demo_drafting_forced)
        sweep_add_note(
            out, "The demo pair drafted in every round, to show its accept length. Its target is "
                 "so small that a draft seldom makes it faster; --speculate auto, the default "
                 "of gallop serve, drafts only when it predicts a speed-up.");
    if (summary->has_duplicates_in_pass)
        sweep_add_note(out, "Prompts repeat within a case, so a prefix cache can serve them.");
    if (s->prompt_count && s->prompt_count < max_concurrency)
        sweep_add_note(out, "With --num-prompts %d, no more than that ran at once.",
                       s->prompt_count);
    if (s->request.ignore_eos && s->llama_server)
        sweep_add_note(
            out, "Tokens with partial UTF-8 characters were banned for llama.cpp, as it fails "
                 "a reply that is not valid UTF-8.");
    if (s->kv_is_capped && s->llama_server)
        sweep_add_note(out, "gallop's KV was sized by the options given, not as context x slots.");
    for (size_t i = 0; i < out->engines.n; i++) {
        const engine_under_test *c = &out->engines.items[i];
        if (c->kind != ENGINE_PEER) continue;
        sweep_add_note(out, "%s was already running, with its own KV size and settings.", c->name);
        if (!c->flush_path)
            sweep_add_note(
                out, "%s's cache could not be flushed, %s", c->name,
                summary->has_duplicates_across_passes
                    ? "and there were too few prompts: later cases reuse earlier prompts."
                    : "so each repeat and concurrency had prompts of its own.");
    }
}

static bool prepare_sweep(sweep_runner *r, error_msg *err) {
    const sweep_settings *s = r->settings;
    add_engines_and_cases(r);
    workload_summary summary;
    if (!workload_inspect(&r->workload, &summary, err)) return false;
    if (s->max_seq_len && summary.max_token_count > s->max_seq_len)
        return error_set(err,
                         "the longest prompt and its output need %d tokens, but --max-seq-len "
                         "is %d",
                         summary.max_token_count, s->max_seq_len);
    int32_t max_concurrency = 0;
    for (size_t i = 0; i < s->concurrencies.n; i++)
        max_concurrency = MAX(max_concurrency, s->concurrencies.items[i]);
    int32_t context = ROUND_UP(summary.max_token_count + CONTEXT_MARGIN, CONTEXT_ALIGNMENT);
    if (s->model_context >= summary.max_token_count) context = MIN(context, s->model_context);
    r->sweep->shared =
        (shared_settings){.context = s->max_seq_len ? s->max_seq_len : context,
                          .slot_count = s->max_running ? s->max_running : max_concurrency};
    add_caveat_notes(r, &summary, max_concurrency);
    r->progress = progress_begin(summary.reply_count * (int64_t)r->sweep->engines.n);
    return true;
}

static bool send_prompts(sweep_runner *r, const benchmark_case *c, const prompt_vec *prompts,
                         int32_t ramp_start_tokens, load_result *result, error_msg *err) {
    load l = {.server = &c->engine->server,
              .text = r->settings->text,
              .settings = r->settings->request,
              .prompts = prompts->items,
              .prompt_count = (int32_t)prompts->n,
              .concurrency = c->concurrency,
              .ramp_start_tokens = ramp_start_tokens,
              .progress = &r->progress};
    return load_run(&l, result, err);
}

static bool run_warmup(sweep_runner *r, const benchmark_case *c, error_msg *err) {
    prompt_vec prompts = {};
    load_result ignored;
    workload_get_warmup_prompts(&r->workload, r->warmup_count++, c->concurrency, &prompts);
    bool ok = send_prompts(r, c, &prompts, WARMUP_TOKEN_COUNT, &ignored, err);
    load_result_free(&ignored);
    prompts_free(&prompts);
    return ok || error_prefix(err, "warm-up");
}

static bool measure_case(sweep_runner *r, engine_under_test *engine, benchmark_case *c,
                         const prompt_vec *prompts, error_msg *err) {
    load_result result = {};
    engine_counters totals = c->counters;
    bool ok = run_warmup(r, c, err) &&
              engine_under_test_flush_cache(engine, &r->sweep->shared, err) &&
              engine_under_test_add_counters(engine, -1, &totals, err) &&
              send_prompts(r, c, prompts, 0, &result, err) &&
              engine_under_test_add_counters(engine, 1, &totals, err);
    if (!ok) process_annotate_error(&engine->child, err);
    if (ok) {
        benchmark_case_add_repeat(c, &result);
        c->counters = totals;
        memory_read(&engine->memory, &c->memory_mib);
        if (engine->kind == ENGINE_PEER && c->was_drafted && !engine->speculative) {
            if (!engine->is_mode_unknown)
                sweep_add_note(r->sweep,
                               "%s was stated to be target-only, but its replies report "
                               "speculation.",
                               engine->name);
            engine->speculative = true;
            engine->is_mode_unknown = false;
        }
        if (totals.draft_count > 0)
            sweep_add_note(r->sweep,
                           "llama.cpp's accept length is over all of a case's rounds; gallop's "
                           "is the mean over replies.");
        if (result.is_counted_locally)
            sweep_add_note(r->sweep,
                           "%s gave no token counts, so its text was counted with the "
                           "model's tokenizer.",
                           engine->name);
    }
    load_result_free(&result);
    return ok;
}

static void record_case_failure(sweep_runner *r, const engine_under_test *engine, benchmark_case *c,
                                error_msg *err) {
    if (interrupt_is_requested()) return;
    c->error = mem_strdup(err->text);
    progress_log(&r->progress, "error: %s, concurrency %d: %s", engine->label, c->concurrency,
                 c->error);
}

/* Runs one repeat of engine `index`. Returns false if the engine did not start. */
static bool run_engine(sweep_runner *r, size_t index, int32_t repeat, error_msg *err) {
    size_t concurrency_count = r->settings->concurrencies.n;
    engine_under_test *engine = &r->sweep->engines.items[index];
    benchmark_case *cases = &r->sweep->cases.items[index * concurrency_count];
    bool has_pending_case = false;
    for (size_t i = 0; i < concurrency_count; i++) has_pending_case |= !cases[i].error;

    progress_set_label(&r->progress, "starting %s", engine->label);
    bool started =
        has_pending_case && engine_under_test_start(engine, r->settings, &r->sweep->shared, err);
    for (size_t i = 0; i < concurrency_count && !interrupt_is_requested(); i++) {
        benchmark_case *c = &cases[i];
        prompt_vec prompts = {};
        workload_get_pass_prompts(&r->workload, repeat, i, &prompts);
        int64_t final_done_count = r->progress.done_count;
        for (size_t j = 0; j < prompts.n; j++)
            final_done_count += prompt_get_turn_count(&prompts.items[j]);

        progress_set_label(&r->progress, "%s x%d", engine->label, c->concurrency);
        if (!c->error && started && measure_case(r, engine, c, &prompts, err))
            progress_log(&r->progress, "%s, concurrency %d, repeat %d: %.1f tok/s", engine->label,
                         c->concurrency, repeat + 1, c->tok_s.items[c->tok_s.n - 1]);
        else if (!c->error && (started || index || repeat))
            record_case_failure(r, engine, c, err);
        progress_advance(&r->progress, final_done_count - r->progress.done_count);
        prompts_free(&prompts);
    }
    engine_under_test_stop(engine);
    return started;
}

bool sweep_run(const sweep_settings *settings, sweep *out, error_msg *err) {
    *out = (sweep){};
    sweep_runner r = {.settings = settings, .sweep = out, .workload = {settings}};
    bool ok = prepare_sweep(&r, err);
    size_t n = out->engines.n;
    for (int32_t repeat = 0; repeat < settings->repeat_count; repeat++)
        for (size_t i = 0; ok && i < n && !interrupt_is_requested(); i++)
            /* If the first gallop server cannot start, assume that the arguments are invalid. */
            ok = run_engine(&r, repeat % 2 ? n - 1 - i : i, repeat, err) || i || repeat;
    progress_end();

    out->interrupted = interrupt_is_requested();
    if (out->interrupted)
        sweep_add_note(out, "The run was interrupted: cases or repeats that it had not reached are "
                            "missing.");
    for (size_t i = 0; i < n; i++) {
        const engine_under_test *c = &out->engines.items[i];
        if (c->is_mode_unknown)
            sweep_add_note(out,
                           "%s does not report whether it speculates, so it is compared with each "
                           "of gallop's modes. --peer-mode states it.",
                           c->name);
        if (c->kind == ENGINE_LLAMA && c->stage_count > 1 && !out->shared.on_gpu)
            sweep_add_note(out, "On a CPU llama.cpp has no stages: it ran as one process, with the "
                                "threads of all of gallop's.");
    }
    for (size_t i = 0; i < out->cases.n; i++) {
        if (benchmark_case_summarize(&out->cases.items[i]).drafted_fraction < 0.5)
            sweep_add_note(
                out,
                "gallop used the draft in fewer than half of a case's rounds, which lowers its "
                "accept length: auto drafts only when it predicts a speed-up. "
                "--speculative-algorithm DFLASH drafts in every round.");
    }
    return ok;
}

void sweep_free(sweep *s) {
    for (size_t i = 0; i < s->cases.n; i++) benchmark_case_free(&s->cases.items[i]);
    for (size_t i = 0; i < s->engines.n; i++) engine_under_test_free(&s->engines.items[i]);
    vec_free(&s->cases);
    vec_free(&s->engines);
    string_list_free(&s->notes);
}

/* Finds the case of `kind` and `speculative` with c's concurrency and stage count. A peer's stage
 * count is unknown, and matches the first. */
static const benchmark_case *find_matching_case(const sweep *s, const benchmark_case *c,
                                                engine_kind kind, bool speculative) {
    for (size_t i = 0; i < s->cases.n; i++) {
        const benchmark_case *other = &s->cases.items[i];
        const engine_under_test *engine = other->engine;
        if (engine->kind == kind && engine->speculative == speculative &&
            other->concurrency == c->concurrency &&
            (!c->engine->stage_count || engine->stage_count == c->engine->stage_count))
            return other;
    }
    return nullptr;
}

const benchmark_case *sweep_find_baseline(const sweep *s, const benchmark_case *c) {
    const engine_under_test *engine = c->engine;
    return engine->speculative && engine->kind != ENGINE_PEER
               ? find_matching_case(s, c, engine->kind, false)
               : nullptr;
}

size_t sweep_find_comparisons(const sweep *s, const benchmark_case *c,
                              const benchmark_case *out[2]) {
    const engine_under_test *engine = c->engine;
    if (engine->kind == ENGINE_GALLOP) return 0;
    const benchmark_case *same_mode = find_matching_case(s, c, ENGINE_GALLOP, engine->speculative);
    const benchmark_case *other_mode =
        find_matching_case(s, c, ENGINE_GALLOP, !engine->speculative);
    size_t count = 0;
    if (same_mode) out[count++] = same_mode;
    if (other_mode && (!same_mode || engine->is_mode_unknown)) out[count++] = other_mode;
    return count;
}

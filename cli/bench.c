/* gallop bench: benchmarks the server over HTTP, or the backend's operations. */
#include <math.h>
#include <strings.h>
#include <sys/resource.h>
#include <time.h>

#include "base/command_line.h"
#include "base/log.h"
#include "bench/kernels/kernels.h"
#include "bench/report/report.h"
#include "bench/serving/sweep_json.h"
#include "cli/commands.h"
#include "cli/setup.h"
#include "models/model_source.h"

typedef struct {
    sweep_settings sweep;
    const char *dataset;
    text_vec peers, peer_modes;
    bool skip_baseline, kernels;
    report_paths output;
} bench_options;

constexpr int32_t SPECULATE_UNSET = -1;

#define FIELD(field) offsetof(bench_options, field)
#define SWEEP(field) offsetof(bench_options, sweep.field)

static const option OPTIONS[] = {
    {"--dataset --dataset-name", OPTION_TEXT, FIELD(dataset), "NAME|FILE",
     "builtin (default), demo, gsm8k, math500, humaneval, mbpp, mt-bench, random, or a file"},
    {"--input-len --random-input-len", OPTION_INT, SWEEP(input_len), "N",
     "Tokens in a random prompt, or the context for --kernels (default: 1024)", 1, 1 << 24},
    {"--concurrencies", OPTION_INT_LIST, SWEEP(concurrencies), "1,2,4",
     "Concurrent requests, one benchmark case each (default: 1)", 1, 4096},
    {"--pp --pp-size --pipeline-parallel-size", OPTION_INT_LIST, SWEEP(stage_counts), "1,2,4",
     "Pipeline stages, one benchmark case each (default: 1)", 1, ENGINE_MAX_STAGES},
    {"--num-prompts", OPTION_INT, SWEEP(prompt_count), "N",
     "Prompts per case (default: twice the concurrency, and at least 16)", 1, 1000000},
    {"--repeats", OPTION_INT, SWEEP(repeat_count), "N", "Measurements per case (default: 3)", 1,
     100},
    {"--max-new-tokens", OPTION_INT, SWEEP(request.max_new_tokens), "N",
     "Maximum tokens per response (default: 256)", 1, 1 << 24},
    {"--temperature", OPTION_REAL, SWEEP(request.temperature), "T", "(default: 0, greedy)", 0, 2},
    {"--thinking", OPTION_FLAG, SWEEP(request.thinking), nullptr,
     "Enable the model's reasoning mode"},
    {"--ignore-eos", OPTION_FLAG, SWEEP(request.ignore_eos), nullptr,
     "Always generate --max-new-tokens, as with random prompts or weights"},
    {"--batch-requests", OPTION_FLAG, SWEEP(request.uses_batches), nullptr,
     "Send server-side batches instead of concurrent requests"},
    {"--skip-baseline", OPTION_FLAG, FIELD(skip_baseline), nullptr, "Skip the target-only cases"},
    {"--timeout-s", OPTION_REAL, SWEEP(request.timeout_s), "N",
     "Timeout for server start-up and for each response (default: 3600)", 0.001, 1e6},
    {"--peer", OPTION_TEXT_LIST, FIELD(peers), "NAME=URL",
     "Also measure a running OpenAI-compatible server; key: GALLOP_PEER_API_KEY_<NAME>"},
    {"--peer-mode", OPTION_TEXT_LIST, FIELD(peer_modes), "NAME=MODE",
     "speculative or target-only, for a peer that does not report it"},
    {"--llama-server", OPTION_TEXT, SWEEP(llama_server), "PATH",
     "Also start, measure and stop llama.cpp"},
    {"--gguf", OPTION_TEXT, SWEEP(gguf), "FILE", "llama.cpp's model (default: MODEL, if GGUF)"},
    {"--gguf-draft --draft-gguf", OPTION_TEXT, SWEEP(gguf_draft), "FILE",
     "llama.cpp's DFlash draft (default: --draft, if GGUF)"},
    {"--kernels", OPTION_FLAG, FIELD(kernels), nullptr,
     "Instead, time each backend operation against its roofline"},
    {"--output-json", OPTION_TEXT, FIELD(output.json), "FILE", "Write the results as JSON"},
    {"--output-md", OPTION_TEXT, FIELD(output.markdown), "FILE", "Write the results as Markdown"},
    {"--output-html", OPTION_TEXT, FIELD(output.html), "FILE",
     "Write the results as one HTML page, with plots"},
    {},
};

typedef struct {
    bench_options options;
    model_setup setup;
    text_vec engine_arguments;
    VEC(peer) peers;
    prompt_vec prompts;
    model_text *text;
    cJSON *report;
} bench;

static bool check_distinct(int_vec *list, const char *name, error_msg *err) {
    if (!list->n) vec_push(list, 1);
    for (size_t i = 0; i < list->n; i++)
        for (size_t j = 0; j < i; j++)
            if (list->items[i] == list->items[j])
                return error_set(err, "%s lists %d twice", name, list->items[i]);
    return true;
}

static bool add_peer(bench *b, const char *word, error_msg *err) {
    peer parsed;
    if (!peer_parse(word, &parsed, err)) return false;
    const char *name = parsed.name;
    bool is_duplicate =
        !strcmp(name, "gallop") || (b->options.sweep.llama_server && !strcmp(name, "llama.cpp"));
    for (size_t i = 0; i < b->peers.n; i++) is_duplicate |= !strcmp(b->peers.items[i].name, name);
    vec_push(&b->peers, parsed);
    return !is_duplicate || error_set(err, "--peer %s: another engine has that name", name);
}

static bool is_dataset(const bench *b, const char *name) {
    return !strcmp(b->options.dataset, name);
}

/* Validates the options before anything is read or downloaded. */
static bool check_invocation(bench *b, error_msg *err) {
    bench_options *o = &b->options;
    sweep_settings *s = &o->sweep;
    if (!o->dataset) o->dataset = b->setup.model ? "builtin" : "demo";
    int32_t listed_count = (int32_t)b->setup.engine.stage_layers.n;
    if (listed_count && !s->stage_counts.n) vec_push(&s->stage_counts, listed_count);
    if (o->kernels && (o->peers.n || s->llama_server || s->concurrencies.n || s->stage_counts.n))
        return error_set(err, "--kernels runs no server, so it takes no peers, sweeps or stages");
    if (s->input_len && !o->kernels && !is_dataset(b, "random"))
        return error_set(err, "--input-len needs --dataset random");
    if (!s->input_len) s->input_len = 1024;
    if ((s->gguf || s->gguf_draft) && !s->llama_server)
        return error_set(err, "--gguf and --gguf-draft need --llama-server");
    for (size_t i = 0; i < o->peers.n; i++)
        if (!add_peer(b, o->peers.items[i], err)) return false;
    for (size_t i = 0; i < o->peer_modes.n; i++)
        if (!peer_set_mode(o->peer_modes.items[i], b->peers.items, b->peers.n, err)) return false;
    return peer_read_api_keys(b->peers.items, b->peers.n, err) &&
           check_distinct(&s->concurrencies, "--concurrencies", err) &&
           check_distinct(&s->stage_counts, "--pp", err);
}

static bool read_prompts(bench *b, error_msg *err) {
    const char *name = b->options.dataset;
    if (is_dataset(b, "random")) return true;
    b->options.sweep.prompts = &b->prompts;
    if (prompts_is_public(name)) return prompts_read_public(name, &b->prompts, err);
    if (is_dataset(b, "builtin")) prompts_add_builtin(&b->prompts);
    if (is_dataset(b, "demo")) prompts_add_demo(&b->prompts);
    return b->prompts.n || prompts_read_file(name, &b->prompts, err) ||
           error_prefix(err, "--dataset");
}

static const char *filter_gguf_path(const char *path) {
    return path && strlen(path) > 5 && !strcasecmp(path + strlen(path) - 5, ".gguf") ? path
                                                                                     : nullptr;
}

static bool resolve_gguf_paths(bench *b, error_msg *err) {
    sweep_settings *s = &b->options.sweep;
    if (!s->llama_server) return true;
    if (!s->gguf) s->gguf = filter_gguf_path(b->setup.model_path);
    if (!s->gguf_draft) s->gguf_draft = filter_gguf_path(b->setup.draft_path);
    return s->gguf ||
           error_set(err, "--llama-server needs --gguf FILE, as MODEL is not a GGUF file");
}

static bool check_inputs(const bench *b, error_msg *err) {
    const bench_options *o = &b->options;
    char *cache_path = prompts_is_public(o->dataset) ? prompts_get_cache_path(o->dataset) : nullptr;
    const report_input inputs[] = {
        {"--dataset", cache_path ? cache_path : o->dataset},
        {"MODEL", b->setup.model_path, true},
        {"--draft", b->setup.draft_path ? b->setup.draft_path : b->setup.draft, true},
        {"--gguf", o->sweep.gguf, true},
        {"--gguf-draft", o->sweep.gguf_draft, true},
        {"--llama-server", o->sweep.llama_server},
    };
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(inputs); i++)
        ok = report_check_input(&o->output, inputs[i], err);
    free(cache_path);
    return ok;
}

/* Forces drafting for the demo models: `auto` rarely drafts for so small a target, so the
 * acceptance length would be about 1. */
static void choose_speculation(bench *b) {
    if (b->setup.engine.speculate != SPECULATE_UNSET) return;
    b->setup.engine.speculate = SPECULATE_AUTO;
    if (b->setup.model || b->setup.algorithm) return;
    b->options.sweep.is_demo_drafting_forced = true;
    vec_push(&b->engine_arguments, "--speculative-algorithm");
    vec_push(&b->engine_arguments, "DFLASH");
}

static bool configure_sweep(bench *b, error_msg *err) {
    sweep_settings *s = &b->options.sweep;
    const engine_config *e = &b->setup.engine;
    model_source source = {};
    bool ok = model_source_open(&source, e->model_path, nullptr, CHECKPOINT_SHAPES, err);
    s->model_context = source.config.max_positions;
    model_source_close(&source);
    if (!ok || !(b->text = setup_load_text(&b->setup, err))) return false;

    s->text = b->text;
    s->engine_arguments = b->engine_arguments.items;
    s->engine_argument_count = b->engine_arguments.n;
    s->speculative = e->speculate != SPECULATE_OFF;
    s->target_only = !b->options.skip_baseline || !s->speculative;
    s->random_weights = s->request.needs_token_ids = e->random_weights;
    s->request.ignore_eos |= e->random_weights || !s->prompts;
    s->max_seq_len = e->max_seq_len;
    s->max_running = e->max_running;
    s->first_gpu = e->first_gpu;
    s->kv_is_capped = e->max_total_tokens || e->kv_bytes || e->mem_fraction > 0;
    s->peers = b->peers.items;
    s->peer_count = b->peers.n;
    return true;
}

static cJSON *begin_report(bench *b, int argc, char **argv) {
    b->report = cJSON_CreateObject();
    cJSON *settings = cJSON_AddObjectToObject(b->report, "settings");
    char *arguments = command_line_format(argv, (size_t)argc);
    char *command = mem_format("gallop %s", arguments), date[32];
    time_t now = time(nullptr);
    strftime(date, sizeof date, "%FT%TZ", gmtime(&now));
    cJSON_AddStringToObject(settings, "command", command);
    cJSON_AddStringToObject(settings, "version", GALLOP_VERSION);
    cJSON_AddStringToObject(settings, "date", date);
    cJSON_AddStringToObject(settings, "model", b->setup.name);
    if (b->setup.draft_path)
        cJSON_AddStringToObject(settings, "draft", b->setup.draft ? b->setup.draft : "demo");
    cJSON_AddBoolToObject(settings, "random_weights", b->setup.engine.random_weights);
    if (b->options.kernels || is_dataset(b, "random"))
        cJSON_AddNumberToObject(settings, "input_len", b->options.sweep.input_len);
    free(arguments);
    free(command);
    return settings;
}

static void add_sweep_settings(cJSON *settings, const bench_options *o,
                               const shared_settings *given) {
    const request_settings *request = &o->sweep.request;
    cJSON_AddStringToObject(settings, "dataset", o->dataset);
    cJSON_AddNumberToObject(settings, "max_new_tokens", request->max_new_tokens);
    cJSON_AddNumberToObject(settings, "temperature", request->temperature);
    cJSON_AddBoolToObject(settings, "thinking", request->thinking);
    cJSON_AddBoolToObject(settings, "ignore_eos", request->ignore_eos);
    cJSON_AddBoolToObject(settings, "batch_requests", request->uses_batches);
    cJSON_AddNumberToObject(settings, "repeats", o->sweep.repeat_count);
    cJSON_AddStringToObject(settings, "device", given->on_gpu ? "cuda" : "cpu");
    cJSON_AddNumberToObject(settings, "context", given->context);
    cJSON_AddNumberToObject(settings, "slots", given->slot_count);
}

static bool run_sweep(bench *b, cJSON *settings, int32_t thread_count, error_msg *err) {
    struct rlimit files; /* Each request holds a socket, here and in the server. */
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});

    sweep result;
    bool ok = sweep_run(&b->options.sweep, &result, err);
    if (ok) {
        hardware_peaks peaks =
            hardware_measure_peaks(result.shared.on_gpu, b->setup.engine.first_gpu, thread_count);
        add_sweep_settings(settings, &b->options, &result.shared);
        cJSON_AddItemToObject(b->report, "machine", hardware_describe(&peaks));
        sweep_add_json(b->report, &result, &peaks);
        ok = report_write(b->report, &b->options.output, err);
    }
    size_t failed_count = 0;
    for (size_t i = 0; i < result.cases.n; i++)
        failed_count += result.cases.items[i].error != nullptr;
    if (ok && failed_count)
        ok = error_set(err, "%zu of %zu cases failed", failed_count, result.cases.n);
    sweep_free(&result);
    return ok;
}

static int run_bench(bench *b, int argc, char **argv, error_msg *err) {
    bench_options *o = &b->options;
    choose_speculation(b);
    if (!check_invocation(b, err)) return EXIT_USAGE;
    if (!report_check_paths(&o->output, err) || (!o->kernels && !read_prompts(b, err)) ||
        !setup_resolve(&b->setup, HUB_ALL_FILES, err))
        return EXIT_FAILURE;
    if (!resolve_gguf_paths(b, err) || !check_inputs(b, err)) return EXIT_USAGE;
    if (!o->kernels && !configure_sweep(b, err)) return EXIT_FAILURE;

    cJSON *settings = begin_report(b, argc, argv);
    o->sweep.thread_count = b->setup.engine.thread_count;
    int32_t thread_count =
        engine_under_test_get_thread_count(&o->sweep, o->sweep.stage_counts.items[0]);
    cJSON_AddNumberToObject(settings, "threads", thread_count);
    if (o->kernels) b->setup.engine.thread_count = thread_count;
    interrupt_install_handler();
    bool ok = o->kernels
                  ? kernels_run_benchmark(&b->setup.engine, o->sweep.input_len, b->report, err) &&
                        report_write(b->report, &o->output, err)
                  : run_sweep(b, settings, thread_count, err);
    if (ok && interrupt_is_requested()) ok = error_set(err, "interrupted");
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static void free_bench(bench *b) {
    for (size_t i = 0; i < b->peers.n; i++) free(b->peers.items[i].name);
    vec_free(&b->peers);
    vec_free(&b->options.peers);
    vec_free(&b->options.peer_modes);
    vec_free(&b->options.sweep.concurrencies);
    vec_free(&b->options.sweep.stage_counts);
    vec_free(&b->engine_arguments);
    prompts_free(&b->prompts);
    model_text_destroy(b->text);
    cJSON_Delete(b->report);
    setup_free(&b->setup);
}

int command_bench(int argc, char **argv) {
    bench b = {.options = {.sweep = {.repeat_count = 3,
                                     .request = {.max_new_tokens = 256, .timeout_s = 3600}}},
               .setup = {.engine = {.speculate = SPECULATE_UNSET}}};
    option_group groups[] = {{"Benchmark", OPTIONS, &b.options}, setup_get_option_group(&b.setup)};
    groups[1].consumed_arguments = &b.engine_arguments;
    parse_result parsed =
        options_parse("Measure speculative against target-only decoding, and other engines.",
                      groups, COUNT_OF(groups), argc, argv);
    int status = parsed == PARSE_HELP_PRINTED ? EXIT_SUCCESS : EXIT_USAGE;
    error_msg err;
    if (parsed == PARSE_OK && (status = run_bench(&b, argc, argv, &err))) log_error("%s", err.text);
    free_bench(&b);
    return status;
}

#include "bench/serving/engine_under_test.h"

#include <errno.h>
#include <math.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/system.h"
#include "bench/serving/procfs.h"

static void add_option(string_list *arguments, const char *flag, const char *value) {
    string_list_add(arguments, flag);
    string_list_add(arguments, value);
}

static void set_version(engine_under_test *engine, const char *version) {
    free(engine->version);
    engine->version = version ? mem_strdup(version) : nullptr;
}

static bool is_gallop_ready(engine_under_test *engine) {
    static const char READY_PREFIX[] = "gallop: ready at ";
    bytes_free(&engine->log);
    process_read_log(&engine->child, &engine->log);
    const char *line = strstr(bytes_text(&engine->log), READY_PREFIX);
    if (line && strchr(line, '\n')) {
        const char *url = line + strlen(READY_PREFIX);
        engine->server.url = mem_format("%.*s", (int)strcspn(url, " \n"), url);
    }
    return engine->server.url;
}

/* llama-server listens before its model has loaded, so request one token. */
static bool is_llama_ready(engine_under_test *engine) {
    error_msg ignored;
    return http_call(&engine->server, "/v1/chat/completions",
                     "{\"messages\":[{\"role\":\"user\",\"content\":\"Ready?\"}],\"max_tokens\":1}",
                     nullptr, &ignored);
}

static bool launch_server(engine_under_test *engine, const char *program,
                          bool (*is_ready)(engine_under_test *), double timeout_s, error_msg *err) {
    memory_record_baseline(&engine->memory);
    double start_s = clock_get_seconds();
    if (!process_start(&engine->child, program, &engine->command, err)) return false;
    engine->memory.pid = engine->child.pid;
    while (!is_ready(engine)) {
        if (interrupt_is_requested()) return error_set(err, "interrupted");
        if (!process_is_running(&engine->child, err)) return false;
        if (clock_get_seconds() - start_s > timeout_s)
            return error_set(err, "the server was not ready within --timeout-s (%g)", timeout_s);
        sleep_seconds(0.002 + MIN(0.1, (clock_get_seconds() - start_s) / 100));
    }
    vec_push(&engine->ready_s, clock_get_seconds() - start_s);
    return true;
}

static bool start_gallop(engine_under_test *engine, const sweep_settings *s,
                         shared_settings *shared, error_msg *err) {
    string_list *arguments = &engine->command;
    add_option(arguments, "gallop", "serve");
    for (size_t i = 0; i < s->engine_argument_count; i++)
        string_list_add(arguments, s->engine_arguments[i]);
    string_list_add_int_option(arguments, "--port", 0);
    if (!s->max_seq_len) string_list_add_int_option(arguments, "--max-seq-len", shared->context);
    if (!s->max_running)
        string_list_add_int_option(arguments, "--max-running-requests", shared->slot_count);
    if (!s->kv_is_capped)
        string_list_add_int_option(arguments, "--max-total-tokens",
                                   (long)shared->context * shared->slot_count);
    if (engine->stage_count > 1) string_list_add_int_option(arguments, "--pp", engine->stage_count);
    if (!engine->speculative) add_option(arguments, "--speculate", "off");
    if (!launch_server(engine, "/proc/self/exe", is_gallop_ready, s->request.timeout_s, err))
        return false;

    cJSON_Delete(engine->info);
    engine->info = http_get_json(&engine->server, "/server_info", err);
    if (!engine->info) return false;
    const char *device = json_get_text(engine->info, "device");
    shared->on_gpu = device && !strcmp(device, "cuda");
    set_version(engine, json_get_text(engine->info, "version"));
    engine->server.has_generate = engine->memory.process_per_stage = true;
    return true;
}

int32_t engine_under_test_get_thread_count(const sweep_settings *s, int32_t stage_count) {
    return s->thread_count ? s->thread_count * stage_count : system_get_core_count();
}

static void add_llama_devices(string_list *arguments, int32_t first_gpu, int32_t stage_count,
                              bool on_gpu) {
    bytes devices = {};
    for (int32_t i = 0; on_gpu && i < stage_count; i++)
        bytes_printf(&devices, "%sCUDA%d", i ? "," : "", first_gpu + i);
    add_option(arguments, "-dev", on_gpu ? devices.data : "none");
    string_list_add_int_option(arguments, "-ngl", on_gpu ? 999 : 0);
    add_option(arguments, "-sm", "layer");
    bytes_free(&devices);
}

/* Returns a logit_bias that bans tokens that are not valid UTF-8 by themselves. llama.cpp fails a
 * reply with invalid UTF-8, which random text often has. */
static cJSON *create_partial_utf8_bans(const tokenizer *t) {
    cJSON *bans = cJSON_CreateArray();
    for (int32_t id = 0; id < tokenizer_get_vocab_size(t); id++) {
        size_t n;
        const char *piece = tokenizer_get_piece(t, id, &n);
        if (utf8_get_valid_length(piece, n) < n)
            cJSON_AddItemToArray(bans, cJSON_CreateIntArray((int[]){id, -1000}, 2));
    }
    return bans;
}

static bool start_llama(engine_under_test *engine, const sweep_settings *s,
                        const shared_settings *shared, error_msg *err) {
    int32_t port = find_free_loopback_port(err);
    if (!port) return false;
    engine->server.url = mem_format("http://127.0.0.1:%d", port);
    if (s->request.ignore_eos && !engine->server.logit_bias)
        engine->server.logit_bias = create_partial_utf8_bans(s->text->tokenizer);
    /* llama-server erases slots only if --slot-save-path is set. Nothing is written there. */
    const char *temporary_directory = getenv("TMPDIR");
    engine->slot_directory =
        mem_format("%s/gallop-slots-XXXXXX", temporary_directory ? temporary_directory : "/tmp");
    if (!mkdtemp(engine->slot_directory))
        return error_set(err, "%s: %s", engine->slot_directory, strerror(errno));

    string_list *arguments = &engine->command;
    string_list_add(arguments, s->llama_server);
    add_option(arguments, "-m", s->gguf);
    add_option(arguments, "--host", "127.0.0.1");
    string_list_add_int_option(arguments, "--port", port);
    string_list_add_int_option(arguments, "-c", (long)shared->context * shared->slot_count);
    string_list_add_int_option(arguments, "-np", shared->slot_count);
    string_list_add_int_option(arguments, "-t",
                               engine_under_test_get_thread_count(s, engine->stage_count));
    add_llama_devices(arguments, s->first_gpu, engine->stage_count, shared->on_gpu);
    string_list_add(arguments, "--jinja");
    string_list_add_int_option(arguments, "--cache-ram",
                               0); /* The host prompt cache cannot be flushed. */
    add_option(arguments, "--slot-save-path", engine->slot_directory);
    if (engine->speculative) {
        string_list_add(arguments, "--metrics");
        add_option(arguments, "-md", s->gguf_draft);
        add_option(arguments, "--spec-type", "draft-dflash");
        string_list_add_int_option(arguments, "--spec-draft-n-max",
                                   15); /* Clamped to the draft's block size. */
        string_list_add_int_option(arguments, "-ngld", shared->on_gpu ? 999 : 0);
    }
    if (!launch_server(engine, s->llama_server, is_llama_ready, s->request.timeout_s, err))
        return false;

    error_msg ignored;
    cJSON *properties = http_get_json(&engine->server, "/props", &ignored);
    set_version(engine, json_get_text(properties, "build_info"));
    cJSON_Delete(properties);
    return true;
}

void engine_under_test_discover_peer(engine_under_test *engine, const peer *p) {
    static const char *const FLUSH_PATHS[] = {"/flush_cache", "/reset_prefix_cache"};
    const char *url = p->url;
    size_t n = strlen(url);
    while (n && url[n - 1] == '/') n--;
    if (n > 3 && !strncmp(url + n - 3, "/v1", 3)) n -= 3;
    engine->server = (endpoint){.url = mem_format("%.*s", (int)n, url), .api_key = p->api_key};
    peer_mode mode = p->stated_mode;
    if (mode == PEER_MODE_UNKNOWN) mode = peer_detect_mode(&engine->server);
    engine->speculative = mode == PEER_MODE_SPECULATIVE;
    engine->is_mode_unknown = mode == PEER_MODE_UNKNOWN;

    /* /v1/models is optional. An unreachable server fails later, in each of its cases. */
    error_msg ignored;
    cJSON *models = http_get_json(&engine->server, "/v1/models", &ignored);
    const char *id = json_get_text(cJSON_GetArrayItem(json_get(models, "data"), 0), "id");
    if (id) engine->server.model = mem_strdup(id);
    cJSON_Delete(models);
    for (size_t i = 0; i < COUNT_OF(FLUSH_PATHS) && !engine->flush_path; i++)
        if (http_call(&engine->server, FLUSH_PATHS[i], "", nullptr, &ignored))
            engine->flush_path = FLUSH_PATHS[i];

    int32_t port = http_get_loopback_port(engine->server.url);
    engine->memory.pid = port ? procfs_find_listener(port) : 0;
}

bool engine_under_test_start(engine_under_test *engine, const sweep_settings *s,
                             shared_settings *shared, error_msg *err) {
    string_list_free(&engine->command);
    bool ok = engine->kind == ENGINE_PEER ||
              (engine->kind == ENGINE_GALLOP ? start_gallop(engine, s, shared, err)
                                             : start_llama(engine, s, shared, err));
    if (!ok) process_annotate_error(&engine->child, err);
    engine->memory.on_gpu = shared->on_gpu;
    return ok;
}

bool engine_under_test_flush_cache(const engine_under_test *engine, const shared_settings *shared,
                                   error_msg *err) {
    if (engine->kind != ENGINE_LLAMA) {
        const char *path = engine->kind == ENGINE_GALLOP ? "/flush_cache" : engine->flush_path;
        return !path || http_call(&engine->server, path, "", nullptr, err);
    }
    bool ok = true;
    for (int32_t slot = 0; ok && slot < shared->slot_count; slot++) {
        char *path = mem_format("/slots/%d?action=erase", slot);
        ok = http_call(&engine->server, path, "{}", nullptr, err);
        free(path);
    }
    return ok;
}

static bool add_gallop_counters(const engine_under_test *engine, double sign,
                                engine_counters *totals, error_msg *err) {
    cJSON *info = http_get_json(&engine->server, "/server_info", err);
    if (!info) return false;
    const cJSON *state = cJSON_GetArrayItem(json_get(info, "internal_states"), 0);
    totals->step_count += sign * json_get_real(state, "n_decode_steps");
    totals->key_count += sign * json_get_real(state, "n_decode_keys");
    totals->round_count += sign * json_get_real(state, "n_rounds");
    totals->drafted_round_count += sign * json_get_real(state, "n_drafted_rounds");
    totals->verify_s += sign * json_get_real(state, "verify_s");
    totals->draft_s += sign * json_get_real(state, "draft_s");
    totals->host_s += sign * json_get_real(state, "host_s");
    for (int i = 0; i < BATCH_MAX_TREE_DEPTH; i++) {
        totals->proposed_count_by_depth[i] += sign * json_get_real_at(state, "n_offered_at", i);
        totals->accepted_count_by_depth[i] += sign * json_get_real_at(state, "n_accepted_at", i);
    }
    cJSON_Delete(info);
    return true;
}

/* llama.cpp's replies count tokens accepted after the end of the output, so read the round count
 * from /metrics. */
static void add_llama_counters(const engine_under_test *engine, double sign,
                               engine_counters *totals) {
    static const char ROUND_METRIC[] = "\nllamacpp:spec_decode_num_drafts_total ";
    bytes metrics = {};
    error_msg ignored;
    http_call(&engine->server, "/metrics", nullptr, &metrics, &ignored);
    const char *line = strstr(bytes_text(&metrics), ROUND_METRIC);
    totals->draft_count += sign * (line ? strtod(line + strlen(ROUND_METRIC), nullptr) : NAN);
    bytes_free(&metrics);
}

bool engine_under_test_add_counters(const engine_under_test *engine, double sign,
                                    engine_counters *totals, error_msg *err) {
    if (engine->kind == ENGINE_LLAMA && engine->speculative)
        add_llama_counters(engine, sign, totals);
    return engine->kind != ENGINE_GALLOP || add_gallop_counters(engine, sign, totals, err);
}

void engine_under_test_stop(engine_under_test *engine) {
    if (engine->kind == ENGINE_PEER) return;
    process_stop(&engine->child);
    if (engine->slot_directory) rmdir(engine->slot_directory);
    free(engine->slot_directory);
    free(engine->server.url);
    engine->slot_directory = engine->server.url = nullptr;
}

void engine_under_test_free(engine_under_test *engine) {
    engine_under_test_stop(engine);
    free(engine->server.url);
    free(engine->server.model);
    cJSON_Delete(engine->server.logit_bias);
    free(engine->label);
    bytes_free(&engine->log);
    free(engine->version);
    cJSON_Delete(engine->info);
    string_list_free(&engine->command);
    vec_free(&engine->ready_s);
    vec_free(&engine->memory.baseline_mib);
}

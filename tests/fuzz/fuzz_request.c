/* In every protocol, a body is either rejected with a message or gets a valid JSON, UTF-8 response.
 * Input: one byte that selects the protocol, the body, a NUL, then the text that the model
 * generates. The engine is a stub that replays that text, so the fuzzing time is spent in the
 * server code. */
#include <assert.h>

#include "server/request_context.h"

constexpr int MAX_SEQUENCES = 8;

static generation_request *submitted;
static int32_t submitted_count;

submit_status engine_submit(engine *, const generation_request *items, int32_t n, uint64_t *,
                            error_msg *err) {
    error_format(err, "the queue is full");
    if (n > MAX_SEQUENCES) return SUBMIT_BUSY;
    free(submitted);
    submitted = mem_copy(items, (size_t)n, sizeof *items);
    submitted_count = n;
    return SUBMIT_OK;
}

void engine_cancel(engine *, uint64_t) {}

static const served_model *get_demo_model(void) {
    static engine_info info = {.max_seq_len = 2048};
    static served_model model = {"demo", &info};
    if (model.text) return &model;
    error_msg err;
    checkpoint *c =
        checkpoint_open(GALLOP_SOURCE_DIR "/models/demo/target", CHECKPOINT_SHAPES, &err);
    model.text = model_text_load(c, nullptr, &err);
    checkpoint_close(c);
    info.vocab_size = tokenizer_get_vocab_size(model.text->tokenizer);
    model.grammars =
        grammar_cache_create(model.text->tokenizer, info.vocab_size, &model.text->eos_ids);
    return &model;
}

static void check_json(const char *text) {
    cJSON *parsed = cJSON_ParseWithOpts(text, nullptr, true);
    assert(parsed && utf8_get_valid_length(text, strlen(text)) == strlen(text));
    cJSON_Delete(parsed);
}

static bool pull_and_check(request_context *ctx) {
    bytes out = {};
    bool is_done = request_context_pull(ctx, &out);
    if (!request_context_get_response(ctx)->request.is_stream) {
        if (is_done) check_json(out.data);
    } else if (out.n) {
        for (char *rest = out.data, *line; (line = strtok_r(rest, "\n", &rest));) {
            if (!strncmp(line, "data: {", 7)) check_json(line + strlen("data: "));
        }
    }
    bytes_free(&out);
    return is_done;
}

static bool emit_token(const generation_request *g, int32_t id, bool is_prompt) {
    token_logprob top = {.token = id, .logprob = -1};
    generation_token token = {id, is_prompt, .logprob = -1, .top = &top,
                              .top_logprob_count = g->top_logprob_count > 0};
    for (int32_t i = 0; i < g->stop_id_count && !is_prompt; i++)
        token.is_stop |= g->stop_ids[i] == id;
    return g->callbacks.on_token(g->callbacks.context, &token) && !token.is_stop;
}

/* Returns `id` if the token mask allows it, and otherwise the next allowed token. */
static int32_t find_allowed_token(const generation_request *g, int32_t id) {
    int32_t n = get_demo_model()->info->vocab_size;
    uint32_t *mask = mem_alloc(CEIL_DIV((size_t)n, 32), sizeof *mask);
    if (g->callbacks.fill_token_mask &&
        g->callbacks.fill_token_mask(g->callbacks.context, nullptr, 0, mask) == MASK_WRITTEN) {
        for (int32_t i = 0; i < n && !(mask[id / 32] >> id % 32 & 1); i++) id = (id + 1) % n;
    }
    free(mask);
    return id;
}

static bool replay_script(request_context *ctx, const generation_request *g, const int_vec *script,
                          bool is_done) {
    static const finish_reason FINISH_REASONS[] = {FINISH_LENGTH, FINISH_CANCELLED, FINISH_FAILED,
                                                   FINISH_STOPPED};
    generation_summary summary = {FINISH_REASONS[script->n % COUNT_OF(FINISH_REASONS)],
                                  "scripted failure"};
    for (int32_t i = g->prompt_logprobs_start; i && i < g->prompt_token_count; i++)
        emit_token(g, g->prompt[i], true);
    for (size_t i = 0; i < MIN(script->n, (size_t)g->max_tokens); i++) {
        if (!emit_token(g, find_allowed_token(g, script->items[i]), false)) break;
        if (g->callbacks.on_step && i % 3 == 0)
            g->callbacks.on_step(g->callbacks.context, &summary);
        if (i % 5 == 0) is_done = is_done || pull_and_check(ctx);
    }
    g->callbacks.on_finish(g->callbacks.context, &summary);
    return is_done;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t n) {
    static const protocol *const PROTOCOLS[] = {&SGLANG_GENERATE, &OPENAI_CHAT, &OPENAI_COMPLETIONS,
                                                &OPENAI_RESPONSES, &ANTHROPIC_MESSAGES};
    if (n == 0) return 0;
    const protocol *proto = PROTOCOLS[data[0] % COUNT_OF(PROTOCOLS)];
    const char *body = (const char *)data + 1;
    size_t body_bytes = strnlen(body, n - 1);
    api_error error = {};
    request_context *ctx =
        request_context_create(get_demo_model(), proto, body, body_bytes, &error);
    if (ctx && request_context_submit(ctx, nullptr, (request_listener){}, &error)) {
        int_vec script = {};
        const char *text = body + MIN(body_bytes + 1, n - 1);
        size_t text_bytes = utf8_get_valid_length(text, n - 1 - (size_t)(text - body));
        tokenizer_encode(get_demo_model()->text->tokenizer, text, text_bytes,
                         TOKENIZE_PARSE_SPECIAL, &script, &error.cause);
        bool is_done = false;
        for (int32_t i = 0; i < submitted_count; i++)
            is_done = replay_script(ctx, &submitted[i], &script, is_done);
        while (!is_done) is_done = pull_and_check(ctx);
        vec_free(&script);
    } else {
        bytes out = {};
        proto->write_error(&error, &out);
        assert(error.status / 100 == 4 && error.cause.text[0]);
        check_json(out.data);
        bytes_free(&out);
    }
    if (ctx) request_context_release(ctx, nullptr, nullptr);
    return 0;
}

#include "server/request_context.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>

#include "base/clock.h"
#include "server/constraint.h"

/* Soft limit on the bytes per pull, so that a long backlog delays neither the engine nor other
 * streams. */
constexpr int MAX_PULL_BYTES = 16384;
constexpr int LARGE_RESPONSE_LOGPROB_COUNT = 4096;
constexpr int KEEPALIVE_INTERVAL_S = 4;

/* A position in a choice's output. */
typedef struct {
    int32_t token_count, part_count;
    size_t last_part_bytes;
} output_position;

/* A choice's engine callback context and streaming state. */
typedef struct {
    request_context *ctx;
    choice *choice;
    constraint *constraint; /* may be nullptr */
    VEC(output_position) steps;
    size_t sent_step_count;
    output_position sent;
    int32_t sent_call_count;
    bool has_begun, has_finished;
} choice_stream;

struct request_context {
    response response;
    const protocol *protocol;
    engine *engine;
    uint64_t *engine_ids;
    choice_stream *streams;
    double arrival_s, last_sent_s;
    int32_t status, open_stream_count;

    pthread_mutex_t lock; /* guards the choices, the streams and the fields below */
    request_listener listener;
    int32_t running_count;
    api_error failure; /* status 0 if there is none */
    bool is_released;
    void (*on_end)(void *context, const request_context *ctx);
    void *end_context;
};

static void destroy_context(request_context *ctx) {
    /* Must precede on_end, after which the model may be freed. */
    for (int32_t i = 0; i < ctx->response.choice_count; i++)
        constraint_destroy(ctx->streams[i].constraint);
    if (ctx->on_end) ctx->on_end(ctx->end_context, ctx);
    if (ctx->protocol->free_state) ctx->protocol->free_state(&ctx->response);
    for (int32_t i = 0; i < ctx->response.choice_count; i++) {
        choice *c = &ctx->response.choices[i];
        output_free(&c->output);
        vec_free(&c->generated.tokens);
        vec_free(&c->generated.top);
        vec_free(&c->prompt_logprobs.tokens);
        vec_free(&c->prompt_logprobs.top);
        vec_free(&ctx->streams[i].steps);
    }
    request_free(&ctx->response.request);
    free(ctx->response.choices);
    free(ctx->response.state);
    free(ctx->streams);
    free(ctx->engine_ids);
    pthread_mutex_destroy(&ctx->lock);
    free(ctx);
}

/* Callbacks on the engine thread. */

static void append_logprobs(logprob_list *list, const generation_token *token) {
    vec_push(&list->tokens, (token_logprob){.token = token->token, .logprob = token->logprob});
    for (int32_t i = 0; i < list->top_logprob_count; i++) {
        vec_push(&list->top,
                 i < token->top_logprob_count ? token->top[i] : (token_logprob){.token = -1});
    }
}

static bool add_output(request_context *ctx, choice *c, const generation_token *token) {
    const tokenizer *tok = ctx->response.model->text->tokenizer;
    if (!c->generated.tokens.n) c->first_token_s = clock_get_seconds() - ctx->arrival_s;
    append_logprobs(&c->generated, token);
    if (token->is_stop) c->stop_token = token->token;
    size_t n;
    const char *piece = tokenizer_get_piece(tok, token->token, &n);
    bool is_hidden = token->is_stop
                         ? !c->sampling->keeps_stop
                         : !c->sampling->keeps_special && tokenizer_is_special(tok, token->token) &&
                               !output_is_parsed_tag(&c->output, piece, n);
    bool was_reasoning = output_is_reasoning(&c->output);
    bool should_continue = is_hidden || output_feed(&c->output, piece, n);
    c->reasoning_token_count += was_reasoning || output_is_reasoning(&c->output);
    return should_continue;
}

static bool on_token(void *context, const generation_token *token) {
    choice_stream *stream = context;
    bool should_continue = true;
    pthread_mutex_lock(&stream->ctx->lock);
    if (token->is_prompt) {
        append_logprobs(&stream->choice->prompt_logprobs, token);
    } else {
        should_continue = add_output(stream->ctx, stream->choice, token);
    }
    pthread_mutex_unlock(&stream->ctx->lock);
    if (token->is_prompt || !stream->constraint) return should_continue;
    return constraint_accept(stream->constraint, token->token) && should_continue;
}

static mask_status fill_token_mask(void *context, const int32_t *draft_path,
                                   int32_t draft_path_length, uint32_t *mask) {
    return constraint_fill_token_mask(((choice_stream *)context)->constraint, draft_path,
                                      draft_path_length, mask);
}

static void record_step(choice_stream *stream, const generation_summary *summary) {
    const output *o = &stream->choice->output;
    stream->choice->summary = *summary;
    stream->choice->summary.error = nullptr;
    if (!stream->ctx->response.request.is_stream) return;
    vec_push(&stream->steps,
             (output_position){(int32_t)stream->choice->generated.tokens.n, (int32_t)o->parts.n,
                               o->parts.n ? o->parts.items[o->parts.n - 1].text.n : 0});
}

static void wake_listener(request_context *ctx, bool is_urgent) {
    if (ctx->listener.wake) ctx->listener.wake(ctx->listener.context, is_urgent);
}

static void on_step(void *context, const generation_summary *summary) {
    choice_stream *stream = context;
    pthread_mutex_lock(&stream->ctx->lock);
    if (stream->choice->generated.tokens.n) {
        record_step(stream, summary);
        wake_listener(stream->ctx, stream->steps.n == 1);
    }
    pthread_mutex_unlock(&stream->ctx->lock);
}

static choice_finish_reason get_finish_reason(const choice *c, finish_reason reason) {
    if (reason == FINISH_CANCELLED || reason == FINISH_FAILED) return CHOICE_ABORTED;
    if (reason == FINISH_LENGTH && !c->output.stop) return CHOICE_LENGTH;
    return c->output.call_count ? CHOICE_TOOL_CALLS : CHOICE_STOP;
}

static void record_failure(choice_stream *stream, const generation_summary *summary) {
    request_context *ctx = stream->ctx;
    if (ctx->failure.status) return;
    const char *constraint_error =
        stream->constraint ? constraint_get_error(stream->constraint) : nullptr;
    if (constraint_error) {
        ctx->failure = (api_error){400, "invalid_schema"};
        error_format(&ctx->failure.cause, "%s", constraint_error);
    } else if (summary->reason == FINISH_FAILED) {
        ctx->failure = (api_error){500, "server_error"};
        error_format(&ctx->failure.cause, "%s", summary->error);
    } else if (summary->reason == FINISH_CANCELLED && !ctx->protocol->reports_abort) {
        ctx->failure = (api_error){499, "request_aborted", .cause = {"the request was aborted"}};
    }
}

static void on_finish(void *context, const generation_summary *summary) {
    choice_stream *stream = context;
    request_context *ctx = stream->ctx;
    pthread_mutex_lock(&ctx->lock);
    output_finish(&stream->choice->output);
    record_step(stream, summary);
    bool has_constraint_error = stream->constraint && constraint_get_error(stream->constraint);
    stream->choice->finish_reason =
        has_constraint_error ? CHOICE_ABORTED : get_finish_reason(stream->choice, summary->reason);
    stream->choice->finished_s = clock_get_seconds() - ctx->arrival_s;
    record_failure(stream, summary);
    bool is_last = --ctx->running_count == 0, should_destroy = is_last && ctx->is_released;
    if (is_last || ctx->failure.status || ctx->response.request.is_stream) wake_listener(ctx, true);
    pthread_mutex_unlock(&ctx->lock);
    if (should_destroy) destroy_context(ctx);
}

/* Parsing and submission. */

void set_error_param(api_error *error, const cJSON *body) {
    const char *message = error->cause.text;
    error->status = 400;
    snprintf(error->param, sizeof error->param, "%.*s", (int)strcspn(message, " :.["), message);
    if (!json_get(body, error->param)) error->param[0] = '\0';
}

static const sampling_options *get_sampling_options(const request *req, size_t prompt_index) {
    return &req->sampling_options.items[req->sampling_options.n == 1 ? 0 : prompt_index];
}

static bool add_choices(request_context *ctx, error_msg *err) {
    const request *req = &ctx->response.request;
    size_t n = 0;
    for (size_t i = 0; i < req->prompts.n; i++)
        n += (size_t)get_sampling_options(req, i)->choice_count;
    if (n > REQUEST_MAX_SEQUENCES) {
        return error_set(err, "n times the number of prompts may be at most %d",
                         REQUEST_MAX_SEQUENCES);
    }
    ctx->response.choices = mem_alloc(n, sizeof(choice));
    ctx->streams = mem_alloc(n, sizeof(choice_stream));
    ctx->engine_ids = mem_alloc(n, sizeof(uint64_t));
    for (size_t i = 0; i < req->prompts.n; i++) {
        const sampling_options *s = get_sampling_options(req, i);
        const prompt *p = &req->prompts.items[i];
        output_rules rules = {req->inlines_reasoning ? THINKING_OFF : req->thinking,
                              req->tool_format,
                              req->tools,
                              req->has_one_call,
                              s->stops.items,
                              s->stops.n,
                              s->keeps_stop,
                              s->schema != nullptr};
        logprob_list empty = {.top_logprob_count = MAX(p->top_logprob_count, 0)};
        for (int32_t k = 0; k < s->choice_count; k++) {
            int32_t index = ctx->response.choice_count++;
            ctx->response.choices[index] =
                (choice){index, p, s, k == 0, {rules}, empty, empty, .stop_token = -1};
            choice_stream *stream = &ctx->streams[index];
            *stream = (choice_stream){ctx, &ctx->response.choices[index]};
            if (index > 0 && stream[-1].choice->sampling == s) {
                stream->constraint = constraint_copy(stream[-1].constraint);
            } else if (!constraint_create(ctx->response.model, req, s, &stream->constraint, err)) {
                return false;
            }
        }
    }
    return true;
}

request_context *request_context_create(const served_model *model, const protocol *proto,
                                        const char *body, size_t n, api_error *error) {
    request_context *ctx = mem_alloc(1, sizeof *ctx);
    pthread_mutex_init(&ctx->lock, nullptr);
    ctx->protocol = proto;
    ctx->status = 200;
    ctx->arrival_s = ctx->last_sent_s = clock_get_seconds();
    ctx->response = (response){model, .created = time(nullptr),
                               .state = mem_alloc(1, MAX(proto->state_bytes, 1))};
    random_id_generate(ctx->response.id, proto->id_prefix);
    request *req = &ctx->response.request;
    req->body = request_parse_body(body, n, &error->cause);
    if (req->body && json_read_bool(req->body, "stream", &req->is_stream, &error->cause) &&
        proto->read(&ctx->response, &error->cause) && add_choices(ctx, &error->cause)) {
        return ctx;
    }
    set_error_param(error, req->body);
    destroy_context(ctx);
    return nullptr;
}

/* Clients match on the message: OpenAI's on "maximum context length", Anthropic's on "prompt is too
 * long". */
static bool apply_context_limit(generation_request *g, bool clamps_max_tokens, int32_t limit,
                                api_error *error) {
    int32_t remaining_tokens = limit - g->prompt_token_count;
    if (g->max_tokens == REQUEST_REMAINING_CONTEXT) g->max_tokens = MAX(remaining_tokens, 1);
    if (clamps_max_tokens) g->max_tokens = MIN(g->max_tokens, MAX(remaining_tokens, 1));
    *error = (api_error){400};
    if (g->max_tokens > remaining_tokens) {
        error->code = "context_length_exceeded";
        return error_set(
            &error->cause,
            "prompt is too long: %ld tokens > %d maximum. This model's maximum context "
            "length is %d tokens, but the request has %d in the prompt and asks for %d "
            "more (max_tokens, max_new_tokens)",
            (long)g->prompt_token_count + g->max_tokens, limit, limit, g->prompt_token_count,
            g->max_tokens);
    }
    return g->min_tokens <= g->max_tokens ||
           error_set(&error->cause,
                     "min_tokens (min_new_tokens) must not exceed the output limit of %d tokens",
                     g->max_tokens);
}

static generation_request make_generation_request(choice_stream *stream,
                                                  const generation_request *previous) {
    const choice *c = stream->choice;
    const sampling_options *s = c->sampling;
    generation_request g = s->settings;
    g.prompt = c->prompt->ids.items;
    g.prompt_token_count = (int32_t)c->prompt->ids.n;
    g.stop_ids = s->stop_ids.items;
    g.stop_id_count = (int32_t)s->stop_ids.n;
    g.biases = s->biases.items;
    g.bias_count = (int32_t)s->biases.n;
    g.choice = c->is_first ? 0 : previous->choice + 1;
    if (!s->has_seed) g.seed = random_u64();
    g.top_logprob_count = c->prompt->top_logprob_count;
    int32_t logprobs_start = MAX(c->prompt->logprobs_start, 1);
    g.prompt_logprobs_start =
        c->prompt->logprobs_start >= 0 && logprobs_start < g.prompt_token_count ? logprobs_start
                                                                                : 0;
    g.callbacks = (generation_callbacks){
        stream, on_token, stream->ctx->response.request.is_stream ? on_step : nullptr, on_finish,
        stream->constraint ? fill_token_mask : nullptr};
    return g;
}

bool request_context_submit(request_context *ctx, engine *e, request_listener listener,
                            api_error *error) {
    static const int32_t HTTP_STATUSES[] = {[SUBMIT_INVALID] = 400,
                                            [SUBMIT_TOO_LONG] = 400,
                                            [SUBMIT_BUSY] = 429,
                                            [SUBMIT_ENGINE_FAILED] = 503};
    int32_t n = ctx->response.choice_count;
    generation_request *items = mem_alloc((size_t)n, sizeof *items);
    bool ok = true;
    for (int32_t i = 0; i < n && ok; i++) {
        items[i] = make_generation_request(&ctx->streams[i], &items[MAX(i - 1, 0)]);
        ok = apply_context_limit(&items[i], ctx->response.choices[i].sampling->clamps_max_tokens,
                                 ctx->response.model->info->max_seq_len, error);
    }
    if (ok) {
        ctx->engine = e;
        ctx->listener = listener;
        ctx->running_count = ctx->open_stream_count = n;
        submit_status status = engine_submit(e, items, n, ctx->engine_ids, &error->cause);
        ok = status == SUBMIT_OK;
        error->status = HTTP_STATUSES[status];
    }
    if (!ok) ctx->running_count = 0;
    free(items);
    return ok;
}

/* Response serialization. */

static void send_event(choice_stream *stream, stream_event e, bytes *out) {
    e.choice = stream->choice;
    if (e.kind != EVENT_DELTA) e.first_token = e.end_token = stream->sent.token_count;
    stream->ctx->protocol->write_event(&stream->ctx->response, &e, out);
}

static stream_event make_last_part_event(const choice_stream *stream, stream_event_kind kind) {
    int32_t index = stream->sent.part_count - 1;
    return (stream_event){kind, nullptr, &stream->choice->output.parts.items[index], index,
                          stream->sent_call_count - 1};
}

static void send_step(choice_stream *stream, output_position target, bytes *out) {
    stream_event tokens_only = {EVENT_DELTA, .text = "", .first_token = stream->sent.token_count,
                                .end_token = target.token_count};
    for (int32_t i = MAX(stream->sent.part_count - 1, 0); i < target.part_count; i++) {
        const output_part *part = &stream->choice->output.parts.items[i];
        if (i == stream->sent.part_count) {
            if (i > 0) send_event(stream, make_last_part_event(stream, EVENT_CLOSE), out);
            stream->sent = (output_position){stream->sent.token_count, i + 1};
            stream->sent_call_count += part->kind == PART_CALL;
            send_event(stream, make_last_part_event(stream, EVENT_OPEN), out);
        }
        bool is_last = i == target.part_count - 1;
        size_t end = is_last ? target.last_part_bytes : part->text.n;
        if (end == stream->sent.last_part_bytes) continue;
        stream_event delta = make_last_part_event(stream, EVENT_DELTA);
        delta.text = part->text.data + stream->sent.last_part_bytes;
        delta.text_bytes = (int)(end - stream->sent.last_part_bytes);
        delta.first_token = stream->sent.token_count;
        delta.end_token = stream->sent.token_count =
            is_last ? target.token_count : stream->sent.token_count;
        stream->sent.last_part_bytes = end;
        send_event(stream, delta, out);
    }
    if (stream->sent.token_count < target.token_count) send_event(stream, tokens_only, out);
    stream->sent = target;
}

static void send_choice_events(choice_stream *stream, bytes *out) {
    if (stream->has_finished || !stream->steps.n) return;
    if (!stream->has_begun) send_event(stream, (stream_event){EVENT_BEGIN}, out);
    stream->has_begun = true;
    while (stream->sent_step_count < stream->steps.n && out->n < MAX_PULL_BYTES) {
        send_step(stream, stream->steps.items[stream->sent_step_count++], out);
    }
    if (stream->sent_step_count < stream->steps.n ||
        stream->choice->finish_reason == CHOICE_UNFINISHED)
        return;
    if (stream->choice->finish_reason == CHOICE_ABORTED && stream->ctx->failure.status) return;
    if (stream->sent.part_count) send_event(stream, make_last_part_event(stream, EVENT_CLOSE), out);
    send_event(stream, (stream_event){EVENT_FINISH}, out);
    stream->has_finished = true;
    stream->ctx->open_stream_count--;
}

static bool pull_stream(request_context *ctx, bytes *out) {
    pthread_mutex_lock(&ctx->lock);
    for (int32_t i = 0; i < ctx->response.choice_count && out->n < MAX_PULL_BYTES; i++) {
        send_choice_events(&ctx->streams[i], out);
    }
    bool has_failed = ctx->failure.status && out->n < MAX_PULL_BYTES;
    if (has_failed) {
        ctx->status = ctx->failure.status;
        ctx->protocol->write_event(&ctx->response,
                                   &(stream_event){EVENT_FAIL, .error = &ctx->failure}, out);
    }
    pthread_mutex_unlock(&ctx->lock);
    if (has_failed) return true;
    ctx->protocol->write_event(
        &ctx->response, &(stream_event){ctx->open_stream_count ? EVENT_FLUSH : EVENT_END}, out);
    double now_s = clock_get_seconds();
    if (!out->n && ctx->response.request.sends_keep_alive &&
        now_s - ctx->last_sent_s > KEEPALIVE_INTERVAL_S) {
        ctx->protocol->write_event(&ctx->response, &(stream_event){EVENT_KEEP_ALIVE}, out);
    }
    if (out->n) ctx->last_sent_s = now_s;
    return ctx->open_stream_count == 0;
}

bool request_context_pull(request_context *ctx, bytes *out) {
    if (ctx->response.request.is_stream) return pull_stream(ctx, out);
    pthread_mutex_lock(&ctx->lock);
    bool has_failed = ctx->failure.status, is_complete = ctx->running_count == 0;
    pthread_mutex_unlock(&ctx->lock);
    if (has_failed) {
        ctx->status = ctx->failure.status;
        ctx->protocol->write_error(&ctx->failure, out);
    } else if (is_complete) {
        ctx->protocol->write_response(&ctx->response, out);
    }
    return has_failed || is_complete;
}

bool request_context_has_large_response(request_context *ctx) {
    if (ctx->response.request.is_stream) return false;
    pthread_mutex_lock(&ctx->lock);
    bool is_complete = ctx->running_count == 0;
    pthread_mutex_unlock(&ctx->lock);
    size_t logprob_count = 0;
    for (int32_t i = 0; i < ctx->response.choice_count && is_complete; i++) {
        const choice *c = &ctx->response.choices[i];
        logprob_count += (c->generated.tokens.n + c->prompt_logprobs.tokens.n) *
                         (size_t)(c->generated.top_logprob_count + 1);
    }
    return logprob_count > LARGE_RESPONSE_LOGPROB_COUNT;
}

const response *request_context_get_response(const request_context *ctx) {
    return &ctx->response;
}

int32_t request_context_get_status(const request_context *ctx) {
    return ctx->status;
}

void request_context_abort(request_context *ctx, const char *id) {
    const char *rid = json_get_text(ctx->response.request.body, "rid");
    bool matches_all = !id || !strcmp(id, ctx->response.id) || (rid && !strcmp(id, rid));
    for (int32_t i = 0; i < ctx->response.choice_count; i++) {
        const char *prompt_id = ctx->response.choices[i].prompt->id;
        if (matches_all || (prompt_id && !strcmp(prompt_id, id)))
            engine_cancel(ctx->engine, ctx->engine_ids[i]);
    }
}

void request_context_release(request_context *ctx,
                             void (*on_end)(void *context, const request_context *ctx),
                             void *context) {
    pthread_mutex_lock(&ctx->lock);
    ctx->listener = (request_listener){};
    bool is_running = ctx->running_count > 0;
    pthread_mutex_unlock(&ctx->lock);
    if (is_running) request_context_abort(ctx, nullptr);
    pthread_mutex_lock(&ctx->lock);
    ctx->is_released = true;
    ctx->on_end = on_end;
    ctx->end_context = context;
    is_running = ctx->running_count > 0;
    pthread_mutex_unlock(&ctx->lock);
    if (!is_running) destroy_context(ctx);
}

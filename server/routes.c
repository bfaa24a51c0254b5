#include "server/routes.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/log.h"
#include "server/access.h"
#include "server/info.h"
#include "server/metrics.h"
#include "server/request_context.h"
#include "server/ui/page.h"

constexpr int STALL_TIMEOUT_S = 300;

typedef struct route route;

/* A submitted request whose HTTP call is waiting for the response. */
typedef struct pending_request {
    routes *routes;
    const route *route;
    request_context *ctx;
    bool is_complete;
    LIST_ENTRY(pending_request) link;
} pending_request;

struct routes {
    const server_options *options;
    bool is_loopback;
    int64_t start_time;
    engine *engine;
    served_model model;
    atomic_bool is_attached, is_draining;

    pthread_mutex_t pending_lock; /* never acquired on the engine thread */
    LIST_HEAD(, pending_request) pending_requests;

    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t requests_finished;
    int32_t request_count;
    metrics metrics;
    int64_t last_step_count;
    double last_progress_s; /* when the engine was last seen idle or making progress */
};

enum {
    GET = 1,
    POST = 2,
    IS_PUBLIC = 4,    /* requires no API key */
    RUNS_INLINE = 8,  /* handled on the event loop thread, so busy workers do not delay it */
    IS_NEW_WORK = 16, /* rejected while draining */
    NEEDS_NO_MODEL = 32,
};

struct route {
    const char *path; /* a trailing / makes it a prefix match */
    int32_t flags;
    void (*handle)(routes *state, http_call *call);
    const protocol *protocol; /* also formats errors; nullptr selects OpenAI's format */
    info_writer *info;
};

static void write_error_response(http_call *call, const api_error *error) {
    const route *r = call->route;
    call->status = error->status;
    bytes_truncate(&call->response, 0);
    (r && r->protocol ? r->protocol : &OPENAI_CHAT)->write_error(error, &call->response);
    /* The message is not logged, because it may quote the request. */
    if (r && !(r->flags & IS_PUBLIC)) log_info("%s %d %s", r->path, error->status, error->param);
}

#define reject(call, http_status, error_code, ...)                                                 \
    do {                                                                                           \
        api_error rejection = {http_status, error_code};                                           \
        error_format(&rejection.cause, __VA_ARGS__);                                               \
        write_error_response(call, &rejection);                                                    \
    } while (0)

static void reject_dropped_body(http_call *call) {
    if (call->body_status == 413) {
        reject(call, 413, "request_too_large", "the body is larger than %zu MiB",
               HTTP_MAX_BODY_BYTES >> 20);
    } else if (call->body_status) {
        reject(call, 503, "overloaded", "open requests exceed the memory limit for request bodies");
    }
}

static void log_request(const pending_request *pending, const response *r) {
    token_usage u = response_get_usage(r);
    double ttft_s = r->choices[0].first_token_s, total_s = 0;
    long round_count = 0;
    for (int32_t i = 0; i < r->choice_count; i++) {
        total_s = MAX(total_s, r->choices[i].finished_s);
        round_count += r->choices[i].summary.round_count;
    }
    static const char *const FINISH_REASONS[] = {[CHOICE_STOP] = "stop",
                                                 [CHOICE_LENGTH] = "length",
                                                 [CHOICE_TOOL_CALLS] = "tool_calls",
                                                 [CHOICE_ABORTED] = "abort"};
    log_info(
        "%s %d id=%s prompt=%ld cached=%ld output=%ld rounds=%ld ttft=%.1fms total=%.3fs end=%s",
        pending->route->path, pending->is_complete ? request_context_get_status(pending->ctx) : 499,
        r->id, u.prompt_token_count, u.cached_token_count, u.output_token_count, round_count,
        1e3 * ttft_s, total_s, FINISH_REASONS[r->choices[0].finish_reason]);
}

static void on_request_end(void *context, const request_context *ctx) {
    pending_request *pending = context;
    routes *state = pending->routes;
    const response *r = request_context_get_response(ctx);
    if (!r->request.is_health_probe) log_request(pending, r);
    free(pending);
    pthread_mutex_lock(&state->lock);
    if (!r->request.is_health_probe) metrics_record_response(&state->metrics, r);
    if (--state->request_count == 0) pthread_cond_broadcast(&state->requests_finished);
    pthread_mutex_unlock(&state->lock);
}

static bool pull_response(void *context, http_call *call) {
    pending_request *pending = context;
    if (!call->needs_worker && request_context_has_large_response(pending->ctx)) {
        call->needs_worker = true;
        return false;
    }
    pending->is_complete = request_context_pull(pending->ctx, &call->response);
    call->status = request_context_get_status(pending->ctx);
    if (call->status != 200 && request_context_get_response(pending->ctx)->request.is_health_probe)
        call->status = 503;
    return pending->is_complete;
}

static void close_request(void *context) {
    pending_request *pending = context;
    pthread_mutex_lock(&pending->routes->pending_lock);
    LIST_REMOVE(pending, link);
    pthread_mutex_unlock(&pending->routes->pending_lock);
    request_context_release(pending->ctx, on_request_end, pending);
}

static void wake_call(void *call, bool is_urgent) {
    http_wake(call, is_urgent);
}

static void handle_generate(routes *state, http_call *call) {
    const route *r = call->route;
    api_error error = {};
    request_context *ctx =
        request_context_create(&state->model, r->protocol, call->body.data, call->body.n, &error);
    if (ctx && !http_reserve_bytes(
                   call, request_get_overhead_bytes(&request_context_get_response(ctx)->request))) {
        request_context_release(ctx, nullptr, nullptr);
        reject_dropped_body(call);
        return;
    }
    /* The lock is held during submission, so that an abort finds every submitted request. */
    pthread_mutex_lock(&state->pending_lock);
    if (ctx &&
        request_context_submit(ctx, state->engine, (request_listener){call, wake_call}, &error)) {
        pending_request *pending =
            mem_copy(&(pending_request){state, r, ctx}, 1, sizeof(pending_request));
        LIST_INSERT_HEAD(&state->pending_requests, pending, link);
        call->source = (http_source){pending, pull_response, close_request};
    }
    pthread_mutex_unlock(&state->pending_lock);
    if (!call->source.pull) {
        if (ctx) request_context_release(ctx, nullptr, nullptr);
        write_error_response(call, &error);
        return;
    }
    pthread_mutex_lock(&state->lock);
    state->request_count++;
    pthread_mutex_unlock(&state->lock);
    call->is_stream = request_context_get_response(ctx)->request.is_stream;
    if (call->is_stream) call->content_type = "text/event-stream; charset=utf-8";
}

static void handle_count_tokens(routes *state, http_call *call) {
    const protocol *proto = ((const route *)call->route)->protocol;
    api_error error = {};
    request_context *ctx =
        request_context_create(&state->model, proto, call->body.data, call->body.n, &error);
    if (!ctx) {
        write_error_response(call, &error);
        return;
    }
    request_context_pull(ctx, &call->response);
    request_context_release(ctx, nullptr, nullptr);
}

static void handle_info(routes *state, http_call *call) {
    api_error error = {};
    cJSON *body = request_parse_body(call->body.data, call->body.n, &error.cause);
    info_query query = {state->options, &state->model, state->engine, state->start_time, body};
    if (!body || !((const route *)call->route)->info(&query, &call->response, &error.cause)) {
        set_error_param(&error, body);
        write_error_response(call, &error);
    }
    cJSON_Delete(body);
}

/* Returns whether the engine has running or waiting sequences, in which case its progress shows its
 * health and no probe request is needed. */
static bool check_health(routes *state, http_call *call) {
    error_msg cause;
    engine_stats stats = engine_get_stats(state->engine);
    bool has_work = stats.running_count + stats.waiting_count > 0;
    pthread_mutex_lock(&state->lock);
    if (!has_work || stats.step_count != state->last_step_count || state->last_progress_s == 0)
        state->last_progress_s = clock_get_seconds();
    bool is_stalled = clock_get_seconds() - state->last_progress_s > STALL_TIMEOUT_S;
    state->last_step_count = has_work ? stats.step_count : -1;
    pthread_mutex_unlock(&state->lock);
    if (!engine_is_healthy(state->engine, &cause)) {
        reject(call, 503, "engine_failed",
               "the engine has failed; see the server log for the cause");
    } else if (is_stalled) {
        reject(call, 503, "engine_stuck", "the engine has not completed a step for %d seconds",
               STALL_TIMEOUT_S);
    }
    return has_work;
}

static void handle_health(routes *state, http_call *call) {
    check_health(state, call);
}

static void handle_health_generate(routes *state, http_call *call) {
    bytes_truncate(&call->body, 0);
    if (!check_health(state, call) && call->status == 200) handle_generate(state, call);
}

static void handle_flush_cache(routes *state, http_call *call) {
    bool is_flushed = engine_flush_cache(state->engine);
    call->status = is_flushed ? 200 : 400;
    call->content_type = "text/plain; charset=utf-8";
    bytes_add(&call->response, is_flushed
                                   ? "Cache flushed.\n"
                                   : "Cache not flushed: requests are running or waiting.\n");
}

void routes_abort_requests(routes *state, const char *id) {
    pthread_mutex_lock(&state->pending_lock);
    for (pending_request *pending = LIST_FIRST(&state->pending_requests); pending;
         pending = LIST_NEXT(pending, link))
        request_context_abort(pending->ctx, id);
    pthread_mutex_unlock(&state->pending_lock);
}

static void handle_abort_request(routes *state, http_call *call) {
    api_error error = {};
    cJSON *body = request_parse_body(call->body.data, call->body.n, &error.cause);
    const char *id = "";
    bool aborts_all = false;
    if (!body || !json_read_text(body, "rid", &id, &error.cause) ||
        !json_read_bool(body, "abort_all", &aborts_all, &error.cause)) {
        set_error_param(&error, body);
        write_error_response(call, &error);
    } else if (aborts_all || *id) {
        routes_abort_requests(state, aborts_all ? nullptr : id);
    }
    cJSON_Delete(body);
}

static void handle_metrics(routes *state, http_call *call) {
    engine_stats stats = engine_get_stats(state->engine);
    call->content_type = "text/plain; version=0.0.4; charset=utf-8";
    pthread_mutex_lock(&state->lock);
    metrics_write(&state->metrics, &state->model, &stats, &call->response);
    pthread_mutex_unlock(&state->lock);
}

static void handle_page(routes *, http_call *call) {
    call->content_type = "text/html; charset=utf-8";
    call->header_name = "Content-Security-Policy";
    call->header_value = PAGE_POLICY;
    bytes_add(&call->response, (const char *)PAGE_HTML);
}

static const route ROUTES[] = {
    {"/generate", POST | IS_NEW_WORK, handle_generate, &SGLANG_GENERATE},
    {"/v1/chat/completions", POST | IS_NEW_WORK, handle_generate, &OPENAI_CHAT},
    {"/v1/completions", POST | IS_NEW_WORK, handle_generate, &OPENAI_COMPLETIONS},
    {"/v1/responses", POST | IS_NEW_WORK, handle_generate, &OPENAI_RESPONSES},
    {"/v1/messages", POST | IS_NEW_WORK, handle_generate, &ANTHROPIC_MESSAGES},
    {"/v1/messages/count_tokens", POST, handle_count_tokens, &ANTHROPIC_COUNT_TOKENS},
    {"/health", GET | IS_PUBLIC | RUNS_INLINE | IS_NEW_WORK, handle_health},
    {"/health_generate", GET | IS_PUBLIC | IS_NEW_WORK, handle_health_generate, &HEALTH_PROBE},
    {"/flush_cache", GET | POST, handle_flush_cache},
    {"/abort_request", POST, handle_abort_request},
    {"/metrics", GET | RUNS_INLINE, handle_metrics},
    {"/v1/models", GET | RUNS_INLINE, handle_info, .info = info_write_models},
    {"/v1/models/", GET | RUNS_INLINE, handle_info, .info = info_write_model},
    {"/model_info", GET | RUNS_INLINE, handle_info, .info = info_write_model_details},
    {"/get_model_info", GET | RUNS_INLINE, handle_info, .info = info_write_model_details},
    {"/server_info", GET | RUNS_INLINE, handle_info, .info = info_write_server},
    {"/get_server_info", GET | RUNS_INLINE, handle_info, .info = info_write_server},
    {"/get_load", GET | RUNS_INLINE, handle_info, .info = info_write_load},
    {"/v1/loads", GET | RUNS_INLINE, handle_info, .info = info_write_loads},
    {"/version", GET | RUNS_INLINE, handle_info, .info = info_write_version},
    {"/tokenize", POST, handle_info, .info = info_tokenize},
    {"/v1/tokenize", POST, handle_info, .info = info_tokenize},
    {"/detokenize", POST, handle_info, .info = info_detokenize},
    {"/v1/detokenize", POST, handle_info, .info = info_detokenize},
    {"/", GET | IS_PUBLIC | RUNS_INLINE | NEEDS_NO_MODEL, handle_page},
};

static const route *find_route(const char *path) {
    for (const route *r = ROUTES; r < ROUTES + COUNT_OF(ROUTES); r++) {
        size_t n = strlen(r->path);
        if (!strncmp(path, r->path, n) && (!path[n] || (n > 1 && path[n - 1] == '/'))) return r;
    }
    return nullptr;
}

static int32_t parse_method(const char *name) {
    if (!strcmp(name, "GET") || !strcmp(name, "HEAD")) return GET;
    return !strcmp(name, "POST") || !strcmp(name, "PUT") ? POST : 0;
}

static void check_access(const routes *state, http_call *call, int32_t flags) {
    const char *host = http_get_header(call, "Host"), *key = state->options->api_key;
    /* A cross-site link may open the chat page, because loading it has no side effects. */
    const char *site = flags & NEEDS_NO_MODEL ? nullptr : http_get_header(call, "Sec-Fetch-Site");
    if (state->is_loopback && !access_is_local_host(host, state->options->host)) {
        reject(
            call, 403, "foreign_host",
            "the Host header must name this machine, such as localhost; a proxy must rewrite it");
    } else if ((state->is_loopback || !key) &&
               access_is_cross_site(http_get_header(call, "Origin"), site, host)) {
        reject(call, 403, "foreign_origin",
               "cross-site requests (Origin, Sec-Fetch-Site) are not allowed");
    } else if (key && !(flags & IS_PUBLIC) &&
               !access_has_key(http_get_header(call, "Authorization"),
                               http_get_header(call, "x-api-key"), key)) {
        reject(call, 401, "invalid_api_key",
               "the API key is invalid or missing; send it as Authorization: Bearer KEY");
        call->header_name = "WWW-Authenticate";
        call->header_value = "Bearer";
    }
}

static http_action on_headers(void *context, http_call *call) {
    routes *state = context;
    const route *r = call->route = find_route(call->path);
    check_access(state, call, r ? r->flags : 0);
    if (call->status != 200) return HTTP_RESPOND;
    if (!r) {
        reject(call, 404, "not_found", "unknown route %.200s", call->path);
    } else if (!(r->flags & parse_method(call->method))) {
        call->header_name = "Allow";
        call->header_value = !(r->flags & GET) ? "POST" : r->flags & POST ? "GET, POST" : "GET";
        reject(call, 405, "method_not_allowed", "%s accepts only %s", r->path, call->header_value);
    } else if (!state->is_attached && !(r->flags & NEEDS_NO_MODEL)) {
        reject(call, 503, "loading", "the model is still loading");
    } else if (state->is_draining && r->flags & IS_NEW_WORK) {
        reject(call, 503, "draining", "the server is shutting down");
    } else if (call->body_status) {
        reject_dropped_body(call);
    } else if (r->flags & RUNS_INLINE) {
        r->handle(state, call);
    } else {
        return HTTP_DISPATCH_TO_WORKER;
    }
    return HTTP_RESPOND;
}

static void on_body(void *context, http_call *call) {
    reject_dropped_body(call);
    if (call->status == 200) ((const route *)call->route)->handle(context, call);
}

routes *routes_create(const server_options *options, bool is_loopback) {
    routes *state = mem_alloc(1, sizeof *state);
    state->options = options;
    state->is_loopback = is_loopback;
    state->start_time = time(nullptr);
    pthread_mutex_init(&state->pending_lock, nullptr);
    pthread_mutex_init(&state->lock, nullptr);
    pthread_cond_init(&state->requests_finished, nullptr);
    return state;
}

http_handler routes_get_handler(routes *state) {
    return (http_handler){state, on_headers, on_body};
}

void routes_attach(routes *state, engine *e, const model_text *text) {
    state->engine = e;
    const engine_info *info = engine_get_info(e);
    state->model =
        (served_model){state->options->model_name, info, text,
                       grammar_cache_create(text->tokenizer, info->vocab_size, &text->eos_ids),
                       state->options->sends_keep_alive};
    state->is_attached = true;
}

void routes_drain(routes *state) {
    state->is_draining = true;
}

void routes_destroy(routes *state) {
    pthread_mutex_lock(&state->lock);
    while (state->request_count) pthread_cond_wait(&state->requests_finished, &state->lock);
    pthread_mutex_unlock(&state->lock);
    grammar_cache_destroy(state->model.grammars);
    pthread_cond_destroy(&state->requests_finished);
    pthread_mutex_destroy(&state->lock);
    pthread_mutex_destroy(&state->pending_lock);
    free(state);
}

/* request_context.h: the state of one in-flight request. The engine thread feeds tokens to the
 * output parsers; another thread pulls the parsed output, serialized by the request's protocol.
 * Independent of sockets. */
#pragma once
#include "server/response.h"

typedef struct request_context request_context;

typedef struct {
    void *context;
    /* Signals new output. Called on the engine thread, never after request_context_release. */
    void (*wake)(void *context, bool is_urgent);
} request_listener;

/* Parses `body` according to `proto`. On failure, returns nullptr and sets *error. */
request_context *request_context_create(const served_model *model, const protocol *proto,
                                        const char *body, size_t n, api_error *error);
/* Submits all choices to the engine. If this is skipped, request_context_pull immediately returns a
 * response with no generated tokens. */
bool request_context_submit(request_context *ctx, engine *e, request_listener listener,
                            api_error *error);
/* Returns the request and its choices. Only finished choices may be read. */
const response *request_context_get_response(const request_context *ctx);

/* Appends a stream's new events, or a non-streaming response once it is complete. Returns true when
 * no more output will follow. */
bool request_context_pull(request_context *ctx, bytes *out);
/* Whether a non-streaming response is complete, and so large that serializing it on the event loop
 * thread would delay other streams. */
bool request_context_has_large_response(request_context *ctx);
/* The HTTP status of the pulled output: 200 unless it was an error. */
int32_t request_context_get_status(const request_context *ctx);

/* Aborts the choices whose request or prompt has `id`, or all choices if `id` is nullptr. */
void request_context_abort(request_context *ctx, const char *id);
/* Cancels the running choices. When the engine has finished them all, calls `on_end` (which may be
 * nullptr) on the calling thread or the engine thread, and frees `ctx`. */
void request_context_release(request_context *ctx,
                             void (*on_end)(void *context, const request_context *ctx),
                             void *context);

/* Sets error->status to 400, and error->param to the first word of the message if `body` has a
 * field of that name. */
void set_error_param(api_error *error, const cJSON *body);

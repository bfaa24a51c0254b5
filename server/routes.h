/* routes.h: the route table, its handlers, and the state that they share: the engine, the pending
 * requests and the metrics. The handlers run on the HTTP event loop thread and its workers. */
#pragma once
#include "engine/engine.h"
#include "server/http.h"
#include "server/options.h"
#include "text/model_text.h"

typedef struct routes routes;

/* `options` must outlive the result. `is_loopback` describes the listening address. */
routes *routes_create(const server_options *options, bool is_loopback);
/* Waits until the engine has finished every request. Destroy the HTTP server first. */
void routes_destroy(routes *state);

http_handler routes_get_handler(routes *state);
/* Until this is called, the routes that need a model respond with 503. */
void routes_attach(routes *state, engine *e, const model_text *text);
/* After this, health checks and new generation requests get 503. */
void routes_drain(routes *state);
/* Aborts the pending requests or prompts that have `id`, or all of them if `id` is nullptr. */
void routes_abort_requests(routes *state, const char *id);

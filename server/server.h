/* server.h: the HTTP server for one engine. Call these functions from one thread; the server starts
 * its own threads. */
#pragma once
#include "engine/engine.h"
#include "server/options.h"
#include "text/model_text.h"

typedef struct server server;

/* Listens immediately, so that a port conflict fails before the model loads. Responds with 503
 * until server_attach. */
server *server_start(const server_options *options, error_msg *err);
int32_t server_get_port(const server *s);
/* `e` and `text` must outlive the server. */
void server_attach(server *s, engine *e, const model_text *text);
/* Starts a graceful shutdown: health checks and new requests get 503; running requests continue. */
void server_drain(server *s);
bool server_is_idle(server *s);
/* Aborts the remaining requests, waits for them, and closes every connection. Accepts nullptr. */
void server_destroy(server *s);

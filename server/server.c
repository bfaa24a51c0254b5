#include "server/server.h"

#include <unistd.h>

#include "base/mem.h"
#include "base/web.h"
#include "server/access.h"
#include "server/http.h"
#include "server/listen.h"
#include "server/routes.h"

constexpr int SHUTDOWN_GRACE_MS = 1000;

struct server {
    server_options options;
    routes *routes;
    http *http;
};

server *server_start(const server_options *options, error_msg *err) {
    struct sockaddr_storage address;
    if (!listen_resolve(options->host, &address, err)) return nullptr;
    bool is_loopback = access_is_loopback(&address);
    bool has_key = options->api_key && *options->api_key;
    if (!is_loopback && !has_key && !options->no_auth) {
        error_format(err, "--host %s accepts remote connections: set --api-key, or pass --no-auth",
                     options->host);
        return nullptr;
    }
    if (has_key) web_init(); /* Keys are compared by their digests. */
    server *s = mem_alloc(1, sizeof *s);
    s->options = *options;
    if (!has_key) s->options.api_key = nullptr;
    s->routes = routes_create(&s->options, is_loopback);
    int listener = listen_open(address, &s->options.port, err);
    if (listener >= 0) s->http = http_start(listener, routes_get_handler(s->routes), err);
    if (s->http) return s;
    server_destroy(s);
    return nullptr;
}

int32_t server_get_port(const server *s) {
    return s->options.port;
}

void server_attach(server *s, engine *e, const model_text *text) {
    routes_attach(s->routes, e, text);
}

void server_drain(server *s) {
    routes_drain(s->routes);
}

bool server_is_idle(server *s) {
    return http_is_idle(s->http);
}

void server_destroy(server *s) {
    if (!s) return;
    server_drain(s);
    routes_abort_requests(s->routes, nullptr);
    /* Grace period for clients to receive the abort. */
    for (int32_t ms = 0; s->http && ms < SHUTDOWN_GRACE_MS && !server_is_idle(s); ms++)
        usleep(1000);
    http_destroy(s->http);
    routes_destroy(s->routes);
    free(s);
}

/* http.h: HTTP connection handling on libmicrohttpd, independent of the routes.
 * One event loop thread does all socket I/O and never blocks; a worker pool runs the CPU-bound
 * handlers. A connection whose response is not ready is suspended, and uses no thread or CPU time
 * until http_wake. */
#pragma once
#include <stdint.h>

#include "base/bytes.h"
#include "base/error.h"

constexpr size_t HTTP_MAX_BODY_BYTES = 32 << 20;
constexpr size_t HTTP_MAX_RESERVED_BYTES = 1 << 30; /* total over all open calls */
constexpr int HTTP_MAX_CONNECTIONS = 16384;
constexpr int HTTP_IDLE_TIMEOUT_S = 300; /* for a client that neither sends nor reads */
constexpr int HTTP_TICK_S = 2;           /* maximum interval between pulls of a source */

typedef struct http http;
typedef struct http_call http_call;

/* Produces a response asynchronously. Both callbacks run on the event loop thread, unless
 * `needs_worker` is set. */
typedef struct {
    void *context;
    /* Appends the available bytes to call->response, and returns true when the response is
     * complete. For a non-streaming call, it may set call->status until then. */
    bool (*pull)(void *context, http_call *call);
    /* Called once, after the response is sent or the client disconnects. http_wake must not be
     * called afterwards. */
    void (*close)(void *context);
} http_source;

struct http_call {
    const char *method, *path;
    bytes body;
    int32_t body_status; /* 413 or 503 if the body was dropped, else 0 */
    const void *route;   /* opaque; set and read by the handler */

    int32_t status; /* 200 unless changed; 429 and 503 are sent with Retry-After */
    const char *content_type;
    const char *header_name, *header_value; /* an additional header; may be nullptr */
    bytes response;
    http_source source; /* if set, `response` is still incomplete */
    bool is_stream;     /* send the source's bytes incrementally */
    bool needs_worker;  /* set by `pull`: run the final, expensive pull on a worker */
};

typedef enum {
    HTTP_RESPOND, /* the response is complete; the request body is discarded */
    HTTP_DISPATCH_TO_WORKER,
} http_action;

typedef struct {
    void *context;
    /* Runs on the event loop thread, before the body is read. */
    http_action (*on_headers)(void *context, http_call *call);
    /* Runs on a worker, after the body is read. Writes call->response or sets call->source. */
    void (*on_body)(void *context, http_call *call);
} http_handler;

/* Takes ownership of the socket `listener`, even on failure. */
http *http_start(int listener, http_handler handler, error_msg *err);
/* Closes every source and connection. Accepts nullptr. */
void http_destroy(http *h);

/* True if no call is running on a worker, suspended, or being sent. */
bool http_is_idle(http *h);
/* Returns a request header, or nullptr. Valid only within on_headers. */
const char *http_get_header(const http_call *call, const char *name);
/* Reserves `n` bytes, in addition to the body, until the call ends. If the total would exceed
 * HTTP_MAX_RESERVED_BYTES, reserves nothing, sets body_status to 503 and returns false. Valid only
 * while the request is being received or parsed. */
bool http_reserve_bytes(http_call *call, size_t n);
/* Signals that the call's source has more data. Thread-safe. Non-urgent wakeups are coalesced for
 * up to 20 ms, which saves system calls. */
void http_wake(http_call *call, bool is_urgent);

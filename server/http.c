#include "server/http.h"

#include <errno.h>
#include <math.h>
#include <microhttpd.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"

constexpr int MIN_WORKERS = 4;
constexpr int MAX_WORKERS = 16;
constexpr int STREAM_BLOCK_BYTES = 16384;
constexpr int RESERVED_FILE_DESCRIPTORS = 64;

typedef struct client {
    int socket;
    LIST_ENTRY(client) link;
} client;

/* One request and its response. The event loop thread owns it; a worker may borrow `call`. */
typedef struct exchange {
    http_call call; /* must be first: http_call pointers are cast to exchange pointers */
    http *http;
    struct MHD_Connection *connection;
    int socket;
    size_t reserved_bytes, sent_bytes;
    bool needs_dispatch, is_open, is_suspended, is_complete;
    atomic_bool is_disconnected, is_dispatched;
    LIST_ENTRY(exchange) open_link;
    /* Guarded by http.lock: */
    bool is_woken, is_urgent;
    TAILQ_ENTRY(exchange) woken_link, work_link;
} exchange;

struct http {
    http_handler handler;
    struct MHD_Daemon *daemon;
    int epoll_fd, wakeup_fd; /* wakeup_fd is an eventfd that interrupts epoll_wait */
    pthread_t thread, workers[MAX_WORKERS];
    int32_t worker_count, core_count;
    bool has_thread;
    atomic_bool is_stopping;
    atomic_int open_count;
    atomic_size_t reserved_bytes;

    /* Used only by the event loop thread: */
    LIST_HEAD(, client) clients;
    LIST_HEAD(, exchange) open; /* dispatched to a worker, and not yet fully sent */
    double coalesce_deadline_s;

    pthread_mutex_t lock;
    pthread_cond_t has_work;
    TAILQ_HEAD(, exchange) work_queue, woken_queue;
    bool is_wakeup_signaled, is_coalescing, should_stop_workers;
};

/* Returns whether the caller must write to wakeup_fd, which does not require the lock. */
static bool mark_woken(exchange *ex, bool is_urgent) {
    http *h = ex->http;
    if (!ex->is_woken) TAILQ_INSERT_TAIL(&h->woken_queue, ex, woken_link);
    ex->is_woken = true;
    ex->is_urgent |= is_urgent;
    bool should_signal = !h->is_wakeup_signaled && (is_urgent || !h->is_coalescing);
    h->is_wakeup_signaled |= should_signal;
    return should_signal;
}

void http_wake(http_call *call, bool is_urgent) {
    http *h = ((exchange *)call)->http;
    pthread_mutex_lock(&h->lock);
    bool should_signal = mark_woken((exchange *)call, is_urgent);
    pthread_mutex_unlock(&h->lock);
    if (should_signal) eventfd_write(h->wakeup_fd, 1);
}

const char *http_get_header(const http_call *call, const char *name) {
    return MHD_lookup_connection_value(((const exchange *)call)->connection, MHD_HEADER_KIND, name);
}

bool http_reserve_bytes(http_call *call, size_t n) {
    exchange *ex = (exchange *)call;
    if ((ex->http->reserved_bytes += n) <= HTTP_MAX_RESERVED_BYTES) {
        ex->reserved_bytes += n;
        return true;
    }
    ex->http->reserved_bytes -= n;
    call->body_status = 503;
    return false;
}

bool http_is_idle(http *h) {
    return h->open_count == 0;
}

static void run_handler(exchange *ex) {
    http_call *call = &ex->call;
    if (call->source.pull) {
        ex->is_complete = call->source.pull(call->source.context, call);
    } else {
        ex->http->handler.on_body(ex->http->handler.context, call);
        bytes_free(&call->body);
    }
}

static void *run_worker(void *context) {
    http *h = context;
    pthread_mutex_lock(&h->lock);
    while (!h->should_stop_workers) {
        exchange *ex = TAILQ_FIRST(&h->work_queue);
        if (!ex) {
            pthread_cond_wait(&h->has_work, &h->lock);
            continue;
        }
        TAILQ_REMOVE(&h->work_queue, ex, work_link);
        pthread_mutex_unlock(&h->lock);
        if (!ex->is_disconnected) run_handler(ex);
        pthread_mutex_lock(&h->lock);
        ex->is_dispatched = false;
        if (mark_woken(ex, true)) eventfd_write(h->wakeup_fd, 1);
    }
    pthread_mutex_unlock(&h->lock);
    return nullptr;
}

static void suspend_exchange(exchange *ex) {
    MHD_suspend_connection(ex->connection);
    ex->is_suspended = true;
}

static void close_source(exchange *ex) {
    if (ex->call.source.close) ex->call.source.close(ex->call.source.context);
    ex->call.source = (http_source){};
}

/* Resumes the connection, so that libmicrohttpd requests more data, or closes the connection if the
 * client has disconnected. */
static void resume_exchange(exchange *ex) {
    if (ex->is_dispatched) return;
    if (ex->is_disconnected) close_source(ex);
    if (ex->is_suspended) MHD_resume_connection(ex->connection);
    ex->is_suspended = false;
}

static int get_socket(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode code) {
    http *h = context;
    client *c = *state;
    if (code == MHD_CONNECTION_NOTIFY_STARTED) {
        c = *state = mem_alloc(1, sizeof *c);
        c->socket = get_socket(connection);
        LIST_INSERT_HEAD(&h->clients, c, link);
    } else if (c) {
        LIST_REMOVE(c, link);
        free(c);
    }
}

/* libmicrohttpd misses a FIN that arrives together with a partial request, and would keep the
 * connection until it times out. shutdown(SHUT_RD) makes it read again. */
static void shut_down_half_closed_clients(http *h) {
    for (client *c = LIST_FIRST(&h->clients); c; c = LIST_NEXT(c, link)) {
        if (poll(&(struct pollfd){c->socket, POLLRDHUP}, 1, 0) > 0) shutdown(c->socket, SHUT_RD);
    }
}

static void open_exchange(exchange *ex) {
    http *h = ex->http;
    /* libmicrohttpd does not poll a suspended connection, so it would miss a disconnect. */
    ex->socket = get_socket(ex->connection);
    epoll_ctl(h->epoll_fd, EPOLL_CTL_ADD, ex->socket,
              &(struct epoll_event){EPOLLRDHUP | EPOLLONESHOT, {.ptr = ex}});
    ex->is_open = true;
    LIST_INSERT_HEAD(&h->open, ex, open_link);
    h->open_count++;
}

static enum MHD_Result dispatch_to_worker(exchange *ex) {
    http *h = ex->http;
    ex->is_dispatched = true;
    suspend_exchange(ex);
    pthread_mutex_lock(&h->lock);
    TAILQ_INSERT_TAIL(&h->work_queue, ex, work_link);
    pthread_mutex_unlock(&h->lock);
    pthread_cond_signal(&h->has_work);
    return MHD_YES;
}

static ssize_t read_stream(void *context, uint64_t, char *buffer, size_t capacity) {
    exchange *ex = context;
    bytes *response = &ex->call.response;
    if (ex->is_disconnected) return MHD_CONTENT_READER_END_WITH_ERROR;
    if (ex->sent_bytes == response->n) {
        bytes_truncate(response, ex->sent_bytes = 0);
        if (!ex->is_complete)
            ex->is_complete = ex->call.source.pull(ex->call.source.context, &ex->call);
    }
    size_t n = MIN(capacity, response->n - ex->sent_bytes);
    if (n == 0 && ex->is_complete) return MHD_CONTENT_READER_END_OF_STREAM;
    if (n == 0) suspend_exchange(ex);
    memcpy(buffer, bytes_text(response) + ex->sent_bytes, n);
    ex->sent_bytes += n;
    return (ssize_t)n;
}

/* Header names and values never come from the client, so only allocation can fail. */
static void add_header(struct MHD_Response *mhd_response, const char *name, const char *value) {
    if (MHD_add_response_header(mhd_response, name, value) == MHD_NO) mem_exit_out_of_memory();
}

static enum MHD_Result queue_response(exchange *ex) {
    const http_call *call = &ex->call;
    struct MHD_Response *mhd_response =
        call->is_stream ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES,
                                                            read_stream, ex, nullptr)
                        : MHD_create_response_from_buffer(call->response.n, call->response.data,
                                                          MHD_RESPMEM_PERSISTENT);
    if (!mhd_response) mem_exit_out_of_memory();
    add_header(mhd_response, "Content-Type", call->content_type);
    add_header(mhd_response, "Cache-Control", "no-store");
    add_header(mhd_response, "X-Content-Type-Options", "nosniff");
    if (call->is_stream) add_header(mhd_response, "X-Accel-Buffering", "no");
    if (call->status == 429 || call->status == 503) add_header(mhd_response, "Retry-After", "1");
    if (call->header_name) add_header(mhd_response, call->header_name, call->header_value);
    enum MHD_Result result =
        MHD_queue_response(ex->connection, (unsigned)call->status, mhd_response);
    MHD_destroy_response(mhd_response);
    return result;
}

static void release_body(exchange *ex) {
    ex->http->reserved_bytes -= ex->reserved_bytes;
    ex->reserved_bytes = 0;
    bytes_free(&ex->call.body);
}

/* An unneeded body is read and discarded: closing the socket while the client is still sending
 * would lose the response. */
static void receive_body(exchange *ex, const char *data, size_t n) {
    if (!ex->needs_dispatch || ex->call.body_status) return;
    if (http_reserve_bytes(&ex->call, n)) bytes_append(&ex->call.body, data, n);
    if (ex->reserved_bytes > HTTP_MAX_BODY_BYTES) ex->call.body_status = 413;
    if (ex->call.body_status) release_body(ex);
}

static enum MHD_Result handle_headers(exchange *ex) {
    const char *length_header = http_get_header(&ex->call, "Content-Length");
    unsigned long long content_length = length_header ? strtoull(length_header, nullptr, 10) : 0;
    if (content_length > HTTP_MAX_BODY_BYTES) ex->call.body_status = 413;
    http_handler *handler = &ex->http->handler;
    ex->needs_dispatch =
        handler->on_headers(handler->context, &ex->call) == HTTP_DISPATCH_TO_WORKER;
    bool should_drain_body =
        content_length <= 8 * HTTP_MAX_BODY_BYTES && !http_get_header(&ex->call, "Expect");
    return ex->needs_dispatch || should_drain_body ? MHD_YES : queue_response(ex);
}

static enum MHD_Result on_access(void *context, struct MHD_Connection *connection, const char *path,
                                 const char *method, const char *, const char *upload,
                                 size_t *upload_bytes, void **state) {
    http *h = context;
    exchange *ex = *state;
    if (h->is_stopping) return MHD_NO;
    if (!ex) {
        ex = *state = mem_alloc(1, sizeof *ex);
        ex->call = (http_call){method, path, .status = 200, .content_type = "application/json"};
        ex->http = h;
        ex->connection = connection;
        return handle_headers(ex);
    }
    if (*upload_bytes) {
        receive_body(ex, upload, *upload_bytes);
        *upload_bytes = 0;
        return MHD_YES;
    }
    if (ex->is_suspended) return MHD_YES;
    if (ex->is_disconnected) return MHD_NO;
    if (ex->needs_dispatch && !ex->is_open) {
        open_exchange(ex);
        return dispatch_to_worker(ex);
    }
    const http_source *source = &ex->call.source;
    if (!source->pull || ex->call.is_stream || ex->is_complete ||
        source->pull(source->context, &ex->call)) {
        return queue_response(ex);
    }
    if (ex->call.needs_worker) return dispatch_to_worker(ex);
    suspend_exchange(ex);
    return MHD_YES;
}

static void on_completed(void *context, struct MHD_Connection *, void **state,
                         enum MHD_RequestTerminationCode) {
    http *h = context;
    exchange *ex = *state;
    if (!ex) return;
    if (ex->is_open) {
        close_source(ex);
        epoll_ctl(h->epoll_fd, EPOLL_CTL_DEL, ex->socket, nullptr);
        LIST_REMOVE(ex, open_link);
        pthread_mutex_lock(&h->lock);
        if (ex->is_woken) TAILQ_REMOVE(&h->woken_queue, ex, woken_link);
        pthread_mutex_unlock(&h->lock);
        h->open_count--;
    }
    release_body(ex);
    bytes_free(&ex->call.response);
    free(ex);
    *state = nullptr;
}

/* A stream write takes tens of microseconds on cores that may be computing the next token.
 * Coalescing writes over this interval limits that cost to a few percent of the CPU time. */
static double get_coalesce_interval_s(const http *h) {
    return fmin(0.02, (0.004 + 0.0005 * h->open_count) / h->core_count);
}

static void resume_woken(http *h, double now_s) {
    bool is_due = now_s >= h->coalesce_deadline_s;
    pthread_mutex_lock(&h->lock);
    h->is_wakeup_signaled = false;
    if (is_due) h->is_coalescing = !TAILQ_EMPTY(&h->woken_queue);
    if (is_due && h->is_coalescing) h->coalesce_deadline_s = now_s + get_coalesce_interval_s(h);
    VEC(exchange *) due = {};
    for (exchange *ex = TAILQ_FIRST(&h->woken_queue), *next; ex; ex = next) {
        next = TAILQ_NEXT(ex, woken_link);
        if (!is_due && !ex->is_urgent) continue;
        TAILQ_REMOVE(&h->woken_queue, ex, woken_link);
        ex->is_woken = ex->is_urgent = false;
        vec_push(&due, ex);
    }
    pthread_mutex_unlock(&h->lock);
    for (size_t i = 0; i < due.n; i++) resume_exchange(due.items[i]);
    vec_free(&due);
}

static int get_poll_timeout_ms(http *h) {
    double timeout_s =
        h->is_coalescing ? fmax(0, h->coalesce_deadline_s - clock_get_seconds()) : HTTP_TICK_S;
    MHD_UNSIGNED_LONG_LONG mhd_timeout_ms;
    if (MHD_get_timeout(h->daemon, &mhd_timeout_ms) == MHD_YES) {
        timeout_s = fmin(timeout_s, 1e-3 * (double)mhd_timeout_ms);
    }
    return (int)ceil(1e3 * timeout_s);
}

static void *run_event_loop(void *context) {
    http *h = context;
    for (double next_tick_s = 0; !h->is_stopping;) {
        struct epoll_event events[256];
        int n = epoll_wait(h->epoll_fd, events, COUNT_OF(events), get_poll_timeout_ms(h));
        for (int i = 0; i < n; i++) {
            if (events[i].data.ptr == &h->wakeup_fd) {
                eventfd_read(h->wakeup_fd, &(eventfd_t){});
            } else if (events[i].data.ptr != &h->daemon) {
                exchange *ex = events[i].data.ptr;
                ex->is_disconnected = true;
                resume_exchange(ex);
            }
        }
        double now_s = clock_get_seconds();
        resume_woken(h, now_s);
        if (now_s >= next_tick_s) {
            next_tick_s = now_s + HTTP_TICK_S;
            shut_down_half_closed_clients(h);
            for (exchange *ex = LIST_FIRST(&h->open); ex; ex = LIST_NEXT(ex, open_link))
                resume_exchange(ex);
        }
        MHD_run(h->daemon);
    }
    return nullptr;
}

/* The usual RLIMIT_NOFILE soft limit of 1,024 is too low for 1,000 streams. */
static unsigned raise_connection_limit(void) {
    struct rlimit limit = {};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur =
        MAX(limit.rlim_cur, MIN(limit.rlim_max, HTTP_MAX_CONNECTIONS + RESERVED_FILE_DESCRIPTORS));
    setrlimit(RLIMIT_NOFILE, &limit);
    return (unsigned)MIN(HTTP_MAX_CONNECTIONS, MAX(limit.rlim_cur, 2 * RESERVED_FILE_DESCRIPTORS) -
                                                   RESERVED_FILE_DESCRIPTORS);
}

/* Most libmicrohttpd log messages report client errors, and are ignored. */
static void on_mhd_log(void *, const char *, va_list) {
    if (errno == ENOMEM) log_error("%s", "out of memory for a connection");
}

static bool start_threads(http *h) {
    cpu_set_t cores;
    h->core_count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    sigset_t all_signals, previous_mask; /* Only the main thread handles signals. */
    sigfillset(&all_signals);
    pthread_sigmask(SIG_BLOCK, &all_signals, &previous_mask);
    int32_t worker_count = MAX(MIN_WORKERS, MIN(MAX_WORKERS, h->core_count / 2));
    while (h->worker_count < worker_count &&
           !pthread_create(&h->workers[h->worker_count], nullptr, run_worker, h)) {
        h->worker_count++;
    }
    h->has_thread = h->worker_count && !pthread_create(&h->thread, nullptr, run_event_loop, h);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    return h->has_thread;
}

static bool add_to_epoll(http *h, int fd, void *tag) {
    return !epoll_ctl(h->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.ptr = tag}});
}

http *http_start(int listener, http_handler handler, error_msg *err) {
    http *h = mem_alloc(1, sizeof *h);
    h->handler = handler;
    pthread_mutex_init(&h->lock, nullptr);
    pthread_cond_init(&h->has_work, nullptr);
    TAILQ_INIT(&h->work_queue);
    TAILQ_INIT(&h->woken_queue);
    h->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    h->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    h->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_ERROR_LOG, 0, nullptr, nullptr,
        on_access, h, MHD_OPTION_EXTERNAL_LOGGER, on_mhd_log, nullptr, MHD_OPTION_LISTEN_SOCKET,
        listener, MHD_OPTION_NOTIFY_COMPLETED, on_completed, h, MHD_OPTION_NOTIFY_CONNECTION,
        on_connection, h, MHD_OPTION_CONNECTION_LIMIT, raise_connection_limit(),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)HTTP_IDLE_TIMEOUT_S, MHD_OPTION_END);
    if (h->daemon && add_to_epoll(h, h->wakeup_fd, &h->wakeup_fd) &&
        add_to_epoll(h, MHD_get_daemon_info(h->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd,
                     &h->daemon) &&
        start_threads(h)) {
        return h;
    }
    error_format(err, "cannot start the HTTP server: %s", strerror(errno));
    http_destroy(h);
    return nullptr;
}

void http_destroy(http *h) {
    if (!h) return;
    pthread_mutex_lock(&h->lock);
    h->should_stop_workers = true;
    pthread_cond_broadcast(&h->has_work);
    pthread_mutex_unlock(&h->lock);
    for (int32_t i = 0; i < h->worker_count; i++) pthread_join(h->workers[i], nullptr);
    h->is_stopping = true;
    eventfd_write(h->wakeup_fd, 1);
    if (h->has_thread) pthread_join(h->thread, nullptr);
    /* libmicrohttpd aborts if it is stopped while a connection is suspended. */
    for (exchange *ex = LIST_FIRST(&h->open); ex; ex = LIST_NEXT(ex, open_link)) {
        ex->is_dispatched = false;
        ex->is_disconnected = true;
        resume_exchange(ex);
    }
    if (h->daemon) {
        MHD_run(h->daemon);
        MHD_stop_daemon(h->daemon);
    }
    close(h->epoll_fd);
    close(h->wakeup_fd);
    pthread_cond_destroy(&h->has_work);
    pthread_mutex_destroy(&h->lock);
    free(h);
}

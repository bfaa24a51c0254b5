#include "engine/distributed/watchdog.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/log.h"
#include "engine/distributed/launcher.h"

/* Timeouts count the thread's own ticks, one per HEARTBEAT_INTERVAL_S, instead of elapsed time.
 * Suspending all processes together (Ctrl-Z, system sleep) therefore causes no timeout. */
constexpr double HEARTBEAT_INTERVAL_S = 0.2;
constexpr int TIMEOUT_TICKS = 25;
constexpr int SHORT_TIMEOUT_TICKS = 4;
constexpr int STARTUP_TIMEOUT_TICKS = 300; /* Loading the executable from a network disk is slow. */

/* One-byte control messages. CONTROL_FAILURE is followed by a NUL-terminated error message. */
enum {
    CONTROL_HEARTBEAT = '.',
    CONTROL_SHUTDOWN = 'e',
    CONTROL_SIGTERM = 's',
    CONTROL_FAILURE = 'F'
};

typedef struct {
    int32_t remaining_ticks;
    bool is_closed, received_shutdown, received_sigterm, has_failed;
    bytes failure; /* CONTROL_FAILURE and the text received so far */
} peer_state;

static void send_control_message(int control_fd, char message) {
    send(control_fd, &message, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void send_failure(int control_fd, const char *text) {
    char *message = mem_format("%c%s", CONTROL_FAILURE, text);
    send(control_fd, message, strlen(message) + 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    free(message);
}

static void receive_control_messages(int control_fd, peer_state *peer) {
    char buffer[256];
    ssize_t n = recv(control_fd, buffer, sizeof buffer, MSG_DONTWAIT);
    peer->is_closed = n == 0 || (n < 0 && errno != EAGAIN && errno != EINTR);
    if (n > 0) peer->remaining_ticks = TIMEOUT_TICKS;
    for (ssize_t i = 0; i < n && !peer->has_failed; i++) {
        if (peer->failure.n || buffer[i] == CONTROL_FAILURE) {
            bytes_append(&peer->failure, &buffer[i], 1);
            peer->has_failed = !buffer[i];
        } else {
            peer->received_shutdown |= buffer[i] == CONTROL_SHUTDOWN;
            peer->received_sigterm |= buffer[i] == CONTROL_SIGTERM;
        }
    }
}

/* Waits until one of poll_fds is readable or *next_tick_s is reached. Returns true on a tick. */
static bool wait_for_tick(struct pollfd *poll_fds, int32_t n, double *next_tick_s) {
    double remaining_s = *next_tick_s - clock_get_seconds();
    poll(poll_fds, (nfds_t)n, remaining_s > 0 ? (int)(remaining_s * 1000) + 1 : 0);
    if (clock_get_seconds() < *next_tick_s) return false;
    *next_tick_s = clock_get_seconds() + HEARTBEAT_INTERVAL_S;
    return true;
}

static bool start_thread(pthread_t *thread, void *(*run)(void *), void *context, error_msg *err) {
    int error_code = pthread_create(thread, nullptr, run, context);
    return !error_code || error_set(err, "cannot start a thread: %s", strerror(error_code));
}

/* The executor's side */

struct watchdog {
    executor_channels *channels;
    peer_state stages[ENGINE_MAX_STAGES];
    int stop_sender, stop_receiver;
    pthread_t thread;
    atomic_bool has_failed;
    error_msg failure; /* written once, before has_failed */
};

static atomic_bool is_timeout_shortened;

void watchdog_shorten_timeout(void) {
    is_timeout_shortened = true;
}

static bool check_stage(watchdog *w, int32_t index, error_msg *err) {
    peer_state *peer = &w->stages[index];
    if (peer->has_failed) return error_set(err, "stage %d: %s", index, peer->failure.data + 1);
    if (peer->is_closed) {
        error_msg exit_description = {"has ended"};
        if (w->channels->child_pids[index])
            launcher_reap_child(&w->channels->child_pids[index], 0.5, &exit_description);
        return error_set(err, "stage %d %s", index, exit_description.text);
    }
    if (peer->remaining_ticks <= (is_timeout_shortened ? TIMEOUT_TICKS - SHORT_TIMEOUT_TICKS : 0)) {
        return error_set(err, "stage %d has stopped responding", index);
    }
    if (peer->received_sigterm) sigqueue(getpid(), SIGTERM, (union sigval){});
    peer->received_sigterm = false;
    return true;
}

static void *run_watchdog(void *context) {
    watchdog *w = context;
    int32_t n = w->channels->stage_count;
    struct pollfd poll_fds[ENGINE_MAX_STAGES + 1];
    for (int32_t i = 0; i < n; i++)
        poll_fds[i] = (struct pollfd){w->channels->control_fds[i], POLLIN};
    poll_fds[n] = (struct pollfd){w->stop_receiver, POLLIN};
    for (double next_tick_s = 0; !poll_fds[n].revents;) {
        bool is_tick = wait_for_tick(poll_fds, n + 1, &next_tick_s);
        for (int32_t i = 0; i < n; i++) {
            if (is_tick) send_control_message(w->channels->control_fds[i], CONTROL_HEARTBEAT);
            /* After a failure, only send heartbeats: the remaining workers must keep running until
             * the pending requests have received their errors. */
            if (w->has_failed) continue;
            w->stages[i].remaining_ticks -= is_tick;
            if (poll_fds[i].revents) receive_control_messages(poll_fds[i].fd, &w->stages[i]);
            if (check_stage(w, i, &w->failure)) continue;
            w->has_failed = true;
            shutdown(w->channels->to_first_stage, SHUT_RDWR);
            shutdown(w->channels->from_last_stage, SHUT_RDWR);
            for (int32_t j = 0; j < n; j++) poll_fds[j].fd = -1;
        }
    }
    return nullptr;
}

static void destroy_watchdog(watchdog *w) {
    for (int32_t i = 0; i < w->channels->stage_count; i++) bytes_free(&w->stages[i].failure);
    channel_close(&w->stop_sender);
    channel_close(&w->stop_receiver);
    free(w);
}

watchdog *watchdog_start(executor_channels *channels, error_msg *err) {
    watchdog *w = mem_alloc(1, sizeof *w);
    w->channels = channels;
    for (int32_t i = 0; i < channels->stage_count; i++)
        w->stages[i].remaining_ticks = STARTUP_TIMEOUT_TICKS;
    if (channel_create_pair(&w->stop_sender, &w->stop_receiver, err) &&
        start_thread(&w->thread, run_watchdog, w, err)) {
        return w;
    }
    destroy_watchdog(w);
    return nullptr;
}

bool watchdog_is_healthy(watchdog *w, error_msg *err) {
    if (!w->has_failed) return true;
    *err = w->failure;
    return false;
}

bool watchdog_wait_for_failure(watchdog *w, error_msg *err) {
    for (double deadline_s = clock_get_seconds() + 2 * TIMEOUT_TICKS * HEARTBEAT_INTERVAL_S;
         clock_get_seconds() < deadline_s; usleep(1000)) {
        if (!watchdog_is_healthy(w, err)) return false;
    }
    return error_set(err,
                     "a channel between stages has closed, but every stage still sends heartbeats");
}

void watchdog_stop(watchdog *w) {
    if (!w) return;
    channel_close(&w->stop_sender);
    pthread_join(w->thread, nullptr);
    for (int32_t i = 0; i < w->channels->stage_count; i++) {
        if (w->has_failed) {
            send_failure(w->channels->control_fds[i], w->failure.text);
        } else {
            send_control_message(w->channels->control_fds[i], CONTROL_SHUTDOWN);
        }
    }
    destroy_watchdog(w);
}

/* A worker's side */

static atomic_bool is_sigterm_pending;

static void on_sigterm(int) {
    is_sigterm_pending = true;
}

static void *run_heartbeat(void *context) {
    heartbeat *h = context;
    peer_state peer = {.remaining_ticks = STARTUP_TIMEOUT_TICKS};
    unsigned previous_toggle_count = 0, step_ticks = 0;
    double next_tick_s = 0;
    while (!peer.received_shutdown && !peer.has_failed && !peer.is_closed &&
           peer.remaining_ticks > 0) {
        struct pollfd poll_fd = {h->control_fd, POLLIN};
        bool is_tick = wait_for_tick(&poll_fd, 1, &next_tick_s);
        if (poll_fd.revents) receive_control_messages(h->control_fd, &peer);
        if (!is_tick) continue;
        peer.remaining_ticks--;
        send_control_message(h->control_fd, atomic_exchange(&is_sigterm_pending, false)
                                                ? CONTROL_SIGTERM
                                                : CONTROL_HEARTBEAT);
        unsigned toggle_count = h->timer_toggle_count;
        step_ticks = toggle_count % 2 && toggle_count == previous_toggle_count ? step_ticks + 1 : 0;
        previous_toggle_count = toggle_count;
        if (h->step_timeout_s > 0 && step_ticks * HEARTBEAT_INTERVAL_S >= h->step_timeout_s) {
            error_msg timeout_error;
            error_format(&timeout_error, "a step has hung for %g s (see --watchdog-timeout)",
                         h->step_timeout_s);
            heartbeat_report_failure(h, timeout_error.text);
        }
    }
    h->is_shutting_down = true;
    if (h->index && !peer.received_shutdown) {
        log_error("stage %d stops, because %s", h->index,
                  peer.has_failed  ? peer.failure.data + 1
                  : peer.is_closed ? "stage 0 has ended"
                                   : "stage 0 has stopped responding");
        usleep(50000); /* Lets the communicator abort a pending transfer. */
        _exit(EXIT_FAILURE);
    }
    bytes_free(&peer.failure);
    return nullptr;
}

bool heartbeat_start(heartbeat *h, int32_t index, int control_fd, error_msg *err) {
    h->index = index;
    h->control_fd = control_fd;
    if (index) {
        /* A terminal or service manager signals every process. Keep running, so that stage 0 can
         * drain its requests. */
        signal(SIGINT, SIG_IGN);
        sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_sigterm, .sa_flags = SA_RESTART},
                  nullptr);
    }
    return start_thread(&h->thread, run_heartbeat, h, err);
}

void heartbeat_report_failure(heartbeat *h, const char *failure) {
    send_failure(h->control_fd, failure);
}

void heartbeat_wait_for_shutdown(heartbeat *h) {
    pthread_join(h->thread, nullptr);
}

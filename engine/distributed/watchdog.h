/* watchdog.h: failure detection on the control channels, for the executor and the workers.
 *
 * Both ends send a heartbeat every 200 ms from a dedicated thread. A closed channel means that the
 * peer has exited; 5 s without a heartbeat, a stopped process or an unreachable host; a step longer
 * than step_timeout_s, a hung device. Only the watchdog determines which stage failed: a closed
 * ring channel does not identify the cause. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "engine/distributed/channel.h"

/* The executor's side. */
typedef struct watchdog watchdog;

/* On the first failure, the watchdog shuts down the executor's ring channels, which unblocks any
 * read or write on them. `channels` must outlive the watchdog. */
watchdog *watchdog_start(executor_channels *channels, error_msg *err);
bool watchdog_is_healthy(watchdog *w, error_msg *err); /* Thread-safe. */
/* Call after a ring channel has closed. Waits for the watchdog to detect the cause, and stores it
 * in *err. Always returns false. */
bool watchdog_wait_for_failure(watchdog *w, error_msg *err);
/* Reduces the heartbeat timeout of every watchdog in the process to under 1 s. When a rank dies,
 * mpirun sends the others only SIGTERM, and kills them 1 s later. */
void watchdog_shorten_timeout(void);
/* Sends each worker a shutdown message, or the failure if there was one. Accepts nullptr. */
void watchdog_stop(watchdog *w);

/* A worker's side. */
typedef struct {
    int32_t index; /* of the pipeline stage */
    int control_fd;
    pthread_t thread;
    atomic_bool is_shutting_down; /* The executor requested shutdown or is unreachable. */
    _Atomic double step_timeout_s;
    atomic_uint timer_toggle_count; /* odd while the step timer runs */
} heartbeat;

/* Starts the heartbeat thread. If index > 0, the thread exits the process when the executor fails
 * or disconnects without a shutdown message, and it forwards SIGTERM to the executor's process,
 * which raises it with sigqueue. */
bool heartbeat_start(heartbeat *h, int32_t index, int control_fd, error_msg *err);
void heartbeat_report_failure(heartbeat *h, const char *failure);
void heartbeat_wait_for_shutdown(heartbeat *h); /* Joins the heartbeat thread. */

/* Starts or stops the step timer. Call before and after each operation subject to
 * step_timeout_s. */
static inline void heartbeat_toggle_step_timer(heartbeat *h) {
    atomic_fetch_add(&h->timer_toggle_count, 1);
}

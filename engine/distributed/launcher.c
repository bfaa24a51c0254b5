#include "engine/distributed/launcher.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/child.h"
#include "base/clock.h"

static pid_t start_worker(int32_t index, const worker_channels *channels, error_msg *err) {
    char index_text[16];
    snprintf(index_text, sizeof index_text, "%d", index);
    const char *const argv[] = {program_invocation_name, "stage", index_text, nullptr};
    const int fds[] = {channels->input_fd, channels->output_fd, channels->control_fd};
    /* A worker exits when its control channel closes. SIGCONT on the parent's death lets a stopped
     * worker detect that. */
    return child_start(argv, fds, COUNT_OF(fds), SIGCONT, err);
}

bool launcher_start_workers(executor_channels *channels, error_msg *err) {
    bool ok = channel_create_pair(&channels->to_first_stage, &channels->from_last_stage, err);
    for (int32_t i = 0; ok && i < channels->stage_count; i++) {
        /* Append a worker to the ring: the current tail becomes its input, and its output becomes
         * the new tail. */
        worker_channels worker_fds = {.input_fd = channels->from_last_stage};
        channels->from_last_stage = 0;
        ok = channel_create_pair(&worker_fds.output_fd, &channels->from_last_stage, err) &&
             channel_create_pair(&worker_fds.control_fd, &channels->control_fds[i], err);
        if (i == 0) {
            channels->local_worker = worker_fds;
            continue;
        }
        ok = ok && (channels->child_pids[i] = start_worker(i, &worker_fds, err));
        channel_close_all(&worker_fds);
    }
    return ok;
}

bool launcher_get_inherited_channels(worker_channels *out) {
    *out = (worker_channels){CHILD_FIRST_FD, CHILD_FIRST_FD + 1, CHILD_FIRST_FD + 2};
    struct ucred peer;
    return !getsockopt(out->control_fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
}

bool launcher_reap_child(pid_t *child, double timeout_s, error_msg *exit_description) {
    int status = 0;
    for (double deadline_s = clock_get_seconds() + timeout_s; !waitpid(*child, &status, WNOHANG);
         usleep(1000)) {
        if (clock_get_seconds() > deadline_s) return false;
    }
    child_describe_exit(status, exit_description);
    *child = 0;
    return true;
}

void launcher_stop_workers(executor_channels *channels, double grace_s) {
    error_msg exit_description;
    double deadline_s = clock_get_seconds() + grace_s;
    for (int32_t i = 0; i < channels->stage_count; i++) {
        pid_t *child = &channels->child_pids[i];
        if (*child &&
            !launcher_reap_child(child, deadline_s - clock_get_seconds(), &exit_description))
            kill(*child, SIGKILL);
    }
    /* A child blocked in a device driver may survive SIGKILL, so this wait is bounded too. */
    deadline_s = clock_get_seconds() + 2;
    for (int32_t i = 0; i < channels->stage_count; i++) {
        if (channels->child_pids[i])
            launcher_reap_child(&channels->child_pids[i], deadline_s - clock_get_seconds(),
                                &exit_description);
        channel_close(&channels->control_fds[i]);
    }
    channel_close(&channels->to_first_stage);
    channel_close(&channels->from_last_stage);
}

#include "cli/replicas.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/child.h"
#include "base/log.h"
#include "engine/device.h"
#include "engine/distributed/channel.h"
#include "engine/distributed/mpi.h"
#include "engine/memory_plan.h"

#define REPLICA_VARIABLE "GALLOP_WORKER"

typedef struct {
    char text[320];
} replica_url;

typedef struct {
    pid_t pid;       /* 0 after it has exited */
    int ready_fd;    /* closed after the URL is received */
    replica_url url; /* empty until it is ready */
} replica;

typedef struct {
    replica *replicas;
    int32_t replica_count, alive_count, ready_count;
    bool is_stopping, has_failed;
} replica_group;

static volatile sig_atomic_t is_signalled;

/* A second signal exits at once; the replicas then receive SIGKILL as their parent-death signal. */
static void on_signal(int signal_number) {
    if (is_signalled) _exit(128 + signal_number);
    is_signalled = 1;
}

void replicas_notify_ready(const char *url) {
    replica_url message = {};
    strncpy(message.text, url, sizeof message.text - 1);
    if (getenv(REPLICA_VARIABLE)) channel_send(CHILD_FIRST_FD, &message, sizeof message);
}

/* Gets the number of replicas that share each device. All replicas share the CPU. */
static bool get_replicas_per_device(int32_t replica_count, const engine_config *options,
                                    int32_t *replicas_per_device, error_msg *err) {
    const backend_platform *platform = device_select_platform(options->device, err);
    *replicas_per_device =
        platform && platform->is_accelerator ? MAX(options->workers_per_gpu, 1) : replica_count;
    if (!platform || !platform->is_accelerator) return platform != nullptr;
    int32_t required_gpu_count =
        CEIL_DIV(replica_count, *replicas_per_device) * engine_config_get_stage_count(options);
    int32_t gpu_count = MAX(platform->get_device_count(err) - options->first_gpu, 0);
    return required_gpu_count <= gpu_count ||
           error_set(err, "%d workers need %d GPUs, and there are %d; see --workers-per-gpu",
                     replica_count, required_gpu_count, gpu_count);
}

/* The last occurrence of an option takes effect, so `overrides` follows the user's arguments. */
static bool start_replica(replica *r, char **argv, int32_t port, int32_t first_gpu,
                          int32_t replicas_per_device, error_msg *err) {
    char *const overrides[] = {mem_strdup("--workers=1"), mem_format("--port=%d", port),
                               mem_format("--base-gpu-id=%d", first_gpu),
                               mem_format("--workers-per-gpu=%d", replicas_per_device), nullptr};
    text_vec arguments = {};
    vec_push(&arguments, program_invocation_name);
    for (; *argv; argv++) vec_push(&arguments, *argv);
    vec_append(&arguments, overrides, COUNT_OF(overrides));
    int child_fd = 0;
    if (channel_create_pair(&r->ready_fd, &child_fd, err)) {
        r->pid = child_start(arguments.items, &child_fd, 1, SIGKILL, err);
    }
    channel_close(&child_fd);
    for (size_t i = 0; i < COUNT_OF(overrides); i++) free(overrides[i]);
    vec_free(&arguments);
    return r->pid != 0;
}

/* Uses sigqueue, because a replica never treats a queued signal as the second one that forces an
 * exit; the terminal may already have signalled it directly. */
static void stop_replicas(replica_group *group) {
    for (int32_t i = 0; !group->is_stopping && i < group->replica_count; i++) {
        if (group->replicas[i].pid) sigqueue(group->replicas[i].pid, SIGTERM, (union sigval){});
    }
    group->is_stopping = true;
}

static void poll_ready_message(replica_group *group, replica *r) {
    if (!r->ready_fd || poll(&(struct pollfd){r->ready_fd, POLLIN}, 1, 0) <= 0) return;
    bool is_ready = channel_receive(r->ready_fd, &r->url, sizeof r->url);
    channel_close(&r->ready_fd);
    if (!is_ready || ++group->ready_count < group->replica_count) return;
    bytes urls = {};
    for (int32_t i = 0; i < group->replica_count; i++)
        bytes_printf(&urls, " %s", group->replicas[i].url.text);
    log_info("all %d workers are ready:%s", group->replica_count, urls.data);
    bytes_free(&urls);
}

static void poll_replica(replica_group *group, int32_t index, error_msg *err) {
    replica *r = &group->replicas[index];
    int status;
    bool has_exited = r->pid && waitpid(r->pid, &status, WNOHANG) > 0;
    poll_ready_message(group, r);
    if (!has_exited) return;
    r->pid = 0;
    group->alive_count--;
    bool was_ready = *r->url.text;
    if (is_signalled) stop_replicas(group);
    if (group->is_stopping && (!status || !was_ready)) return;
    error_msg exit_description;
    child_describe_exit(status, &exit_description);
    if (status && !group->has_failed)
        error_format(err, "worker %d %s", index, exit_description.text);
    group->has_failed |= status != 0;
    if (was_ready) {
        log_info("worker %d (%s) %s; %d left", index, r->url.text, exit_description.text,
                 group->alive_count);
    } else {
        stop_replicas(group);
    }
}

bool replicas_run(int32_t replica_count, int32_t first_port, const engine_config *options,
                  char **argv, error_msg *err) {
    int32_t stage_count = engine_config_get_stage_count(options), replicas_per_device;
    if (mpi_get_rank(stage_count) >= 0) {
        return error_set(err, "under MPI the ranks are one pipeline; start a job for each replica");
    }
    if (first_port + replica_count > 65536)
        return error_set(err, "--port %d with --workers %d exceeds port 65535", first_port,
                         replica_count);
    if (!get_replicas_per_device(replica_count, options, &replicas_per_device, err)) return false;
    signal(SIGINT, on_signal);
    signal(SIGTERM, on_signal);
    setenv(REPLICA_VARIABLE, "1", 1);
    replica_group group = {mem_alloc((size_t)replica_count, sizeof *group.replicas), replica_count};
    for (int32_t i = 0; i < replica_count && !group.has_failed; i++) {
        group.has_failed = !start_replica(
            &group.replicas[i], argv, first_port ? first_port + i : 0,
            options->first_gpu + i / replicas_per_device * stage_count, replicas_per_device, err);
        group.alive_count += !group.has_failed;
    }
    if (group.has_failed) stop_replicas(&group);
    for (; group.alive_count; usleep(20000)) {
        if (is_signalled) stop_replicas(&group);
        for (int32_t i = 0; i < replica_count; i++) poll_replica(&group, i, err);
    }
    free(group.replicas);
    return !group.has_failed;
}

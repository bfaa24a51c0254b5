/* channel.h: the byte streams between the executor and the workers.
 *
 * Batches travel around a ring: executor, stage 0, ..., last stage, executor. With N stages, at
 * most N batches are in flight among N + 1 participants, so one participant is always able to read
 * and blocking writes cannot deadlock. Each worker also has a control channel to the executor
 * (watchdog.h). Every channel is a Unix socket; mpi.h tunnels those between hosts. */
#pragma once
#include <stddef.h>
#include <sys/types.h>

#include "base/error.h"
#include "base/mem.h"
#include "engine/info.h"

typedef struct {
    int input_fd, output_fd, control_fd;
} worker_channels;

typedef struct {
    int32_t stage_count;
    int to_first_stage, from_last_stage;
    int control_fds[ENGINE_MAX_STAGES];
    pid_t child_pids[ENGINE_MAX_STAGES]; /* 0 if the worker is not a child process */
    worker_channels local_worker;        /* for stage 0, a thread of this process */
} executor_channels;

bool channel_create_pair(int *first_fd, int *second_fd, error_msg *err);
/* These block until all n bytes are transferred. They return false if the channel has closed. */
bool channel_send(int fd, const void *data, size_t n);
bool channel_receive(int fd, void *data, size_t n);
void channel_close(int *fd); /* Sets *fd to 0, which means no channel; accepts 0. */
void channel_close_all(worker_channels *channels);

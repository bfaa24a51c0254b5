/* handshake.h: the start-up protocol between the executor and the workers.
 * A `handshake` message, a fixed-size struct, travels around the ring once per phase. Each worker
 * fills in its own entry and forwards the message before it starts the phase's slow work, so that
 * all workers open their devices and load their weights concurrently. */
#pragma once
#include <limits.h>
#include <sched.h>

#include "engine/distributed/worker.h"
#include "engine/memory_plan.h"
#include "kernels/communicator.h"

typedef enum {
    /* Each worker reports its host name and CPU affinity, then opens its device and checkpoint. */
    HANDSHAKE_HOSTS,
    /* Each worker reports its device. The executor then computes the memory plan. */
    HANDSHAKE_DEVICES,
    /* Each worker receives its layer range and limits, then creates its backend and loads
     * weights. */
    HANDSHAKE_LOAD,
    /* A barrier: the message returns once every worker has loaded its layers. */
    HANDSHAKE_READY,
    HANDSHAKE_PHASE_COUNT,
} handshake_phase;

typedef struct {
    /* Written by the worker in HANDSHAKE_HOSTS. */
    char host[HOST_NAME_MAX + 1];
    cpu_set_t affinity;
    int32_t core_count;

    /* Written by the worker in HANDSHAKE_DEVICES. */
    char platform_name[16];
    backend_device device;

    /* Written by the executor before HANDSHAKE_LOAD. */
    stage_memory memory;
    backend_limits limits;
    int32_t thread_count;
} handshake_entry;

typedef struct {
    char version[32]; /* Received and compared first: the layout may differ between versions. */
    int32_t stage_count;
    engine_config options; /* Its pointers are invalid in other processes. */
    char model_path[PATH_MAX], draft_path[PATH_MAX];
    bool is_local, shares_gpu; /* as in communicator_config */
    bool has_communicator_id;  /* If false, activations are sent on the ring. */
    communicator_id communicator_id;
    handshake_entry stages[ENGINE_MAX_STAGES];
} handshake;

/* Runs one phase without channels, for a single stage on the executor's thread. */
bool handshake_run_local_phase(worker *w, handshake *h, handshake_phase phase, error_msg *err);
/* Runs every phase on w->channels. If a channel has closed, returns false with *err empty. */
bool handshake_run_ring(worker *w, error_msg *err);

/* worker.h: executes one pipeline stage, a contiguous range of layers, on one device.
 * handshake.h initializes a worker, and worker_main.h runs its loop. */
#pragma once
#include <stdatomic.h>

#include "engine/distributed/ring.h"
#include "engine/distributed/watchdog.h"
#include "engine/memory_plan.h"
#include "kernels/communicator.h"

typedef struct {
    /* Gives a happens-before edge from the executor's reads of `source` to this worker's closing
     * it: the two threads otherwise synchronize only through a socket. */
    atomic_bool is_source_released;
    int32_t index; /* of the pipeline stage */
    model_source source;
    /* Under MPI, the source of this host's model and draft paths; otherwise nullptr. */
    const engine_config *local_options;
    const backend_platform *platform;
    int32_t device_index;
    backend_device device;
    compute_backend *backend;
    model *model;

    worker_channels channels;
    heartbeat heartbeat;
    communicator *communicator; /* nullptr if activations are sent on the ring */
    layer_range layers;
    batch_buffer batch;
    VEC(float) host_activations;
    VEC(sample_output) outputs;
    VEC(proposal) proposals;
} worker;

worker *worker_create(int32_t index);
void worker_destroy(worker *w); /* Accepts nullptr. */

/* Opens w->source. For stage 0 the executor calls this before the handshake, and then borrows the
 * source to plan memory. It must call worker_release_source before HANDSHAKE_LOAD, which closes it.
 */
bool worker_open_model(worker *w, const engine_config *options, error_msg *err);
void worker_release_source(worker *w);

/* Receives one batch from the ring and runs w->layers on it. The last stage then sends the result;
 * any other sends the batch and its activations. If a channel has closed, returns false and leaves
 * *err unchanged. */
bool worker_process_batch(worker *w, error_msg *err);

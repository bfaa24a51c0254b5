/* communicator.h: device-to-device transfer of activations between pipeline stages. Only backends
 * whose buffers are not in host memory have one. */
#pragma once
#include "kernels/backend.h"

C_LINKAGE_BEGIN

/* Rendezvous token for the stages. It may be copied to another process. */
typedef struct {
    char bytes[128];
} communicator_id;

typedef struct {
    int32_t stage, stage_count;
    bool is_local;              /* all stages are on this host, so only loopback is used */
    bool shares_device;         /* at least two stages are on one device */
    backend_buffer test_buffer; /* float32; `create` overwrites its first row */
    /* Polled during every wait; true aborts the wait with an error. */
    bool (*should_abort)(void *context);
    void *context;
} communicator_config;

typedef struct communicator communicator;

struct communicator_interface {
    /* For stage 0. False, with the cause, if the library is missing. */
    bool (*create_id)(const communicator_config *config, communicator_id *out, error_msg *err);
    /* Waits for every stage, then checks that a test row arrives intact. `backend` must outlive the
     * result. */
    communicator *(*create)(compute_backend *backend, const communicator_config *config,
                            const communicator_id *id, error_msg *err);
    void (*destroy)(communicator *comm); /* Accepts nullptr. */

    /* Between steps: sends the first row_count rows of each float32 buffer to the next stage, or
     * receives them from the previous one. Both block until the peer calls. After a failure only
     * `destroy` may follow. */
    bool (*send)(communicator *comm, int32_t row_count, const backend_buffer *buffers,
                 int32_t buffer_count, error_msg *err);
    bool (*receive)(communicator *comm, int32_t row_count, const backend_buffer *buffers,
                    int32_t buffer_count, error_msg *err);
};

C_LINKAGE_END

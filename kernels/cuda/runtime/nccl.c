/* nccl.c: communicator.h implemented with ncclSend and ncclRecv. NCCL is loaded at run time, so the
 * program starts without it. A failed peer can leave a call pending indefinitely, so nothing here
 * blocks: it polls, and aborts the communicator when should_abort returns true. The calls are not
 * captured in graphs, so both ranks can use the step's actual row count. */
#include "kernels/communicator.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/runtime/blas.h"

#if !__has_include(<nccl.h>)

static bool create_id(const communicator_config *, communicator_id *, error_msg *err) {
    return error_set(err, "this build has no NCCL; install libnccl-dev and build from scratch");
}

const communicator_interface cuda_communicator = {.create_id = create_id};

#else

#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

/* A longer wait spans the other stage's step, so polling sleeps after this time. */
constexpr double SPIN_DURATION_S = 2e-3;

static_assert(sizeof(communicator_id) == sizeof(ncclUniqueId),
              "communicator_id must hold an ncclUniqueId");

#define NCCL_FUNCTIONS(X)                                                                          \
    X(ncclGetVersion)                                                                              \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommAbort)                                                                               \
    X(ncclGroupStart)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclSend)                                                                                    \
    X(ncclRecv)                                                                                    \
    X(ncclGetErrorString)

struct communicator {
#define MEMBER(name) typeof(name) *name;
    NCCL_FUNCTIONS(MEMBER)
#undef MEMBER
    cuda_backend *cb;
    communicator_config config;
    ncclComm_t comm;
};

/* NCCL reads these settings only from the environment. Values set by the user take precedence. */
static void set_environment(const communicator_config *config) {
    if (config->is_local) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (!config->shares_device) return;
    /* NCCL rejects two ranks on one GPU unless their host IDs differ. */
    char host[32];
    snprintf(host, sizeof host, "gallop-stage-%d", config->stage);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_NET", "Socket", 0);
    setenv("NCCL_P2P_DISABLE", "1", 0);
    setenv("NCCL_SHM_DISABLE", "1", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
}

static bool load_symbols(communicator *self, error_msg *err) {
    set_environment(&self->config);
    void *library = cuda_open_library("libnccl.so.2", err);
    if (!library) return false;
#define LOAD_SYMBOL(name)                                                                          \
    self->name = (typeof(name) *)dlsym(library, #name);                                            \
    if (!self->name) return error_set(err, "NCCL is too old: it has no %s", #name);
    NCCL_FUNCTIONS(LOAD_SYMBOL)
#undef LOAD_SYMBOL
    return true;
}

static bool check_status(const communicator *self, ncclResult_t status, error_msg *err) {
    return status == ncclSuccess || status == ncclInProgress ||
           error_set(err, "NCCL: %s", self->ncclGetErrorString(status));
}

static bool create_id(const communicator_config *config, communicator_id *out, error_msg *err) {
    communicator self = {.config = *config};
    int version = 0;
    if (!load_symbols(&self, err) || !check_status(&self, self.ncclGetVersion(&version), err) ||
        !check_status(&self, self.ncclGetUniqueId((ncclUniqueId *)out), err)) {
        return false;
    }
    log_info("activations pass between stages by NCCL %d.%d", version / 10000, version / 100 % 100);
    return true;
}

/* Polls until NCCL has enqueued the last call and the stream has executed it. */
static bool wait_for_completion(communicator *self, error_msg *err) {
    cuda_stream *stream = &self->cb->stream;
    for (double start_s = clock_get_seconds(); !self->config.should_abort(self->config.context);) {
        ncclResult_t state = ncclSuccess;
        if (!check_status(self, self->ncclCommGetAsyncError(self->comm, &state), err) ||
            !check_status(self, state, err)) {
            return false;
        }
        cudaError_t stream_status =
            state == ncclSuccess ? cudaStreamQuery(stream->handle) : cudaErrorNotReady;
        if (stream_status != cudaErrorNotReady) {
            cuda_stream_check_status(stream, stream_status, "an NCCL transfer");
            return cuda_stream_report_error(stream, err);
        }
        if (clock_get_seconds() - start_s > SPIN_DURATION_S) usleep(50);
    }
    return error_set(err, "the pipeline is stopping");
}

static void abort_communicator(communicator *self) {
    if (self->comm) self->ncclCommAbort(self->comm);
    self->comm = nullptr;
}

static bool transfer_rows(communicator *self, bool is_send, int32_t row_count,
                          const backend_buffer *buffers, int32_t buffer_count, error_msg *err) {
    cuda_backend *cb = self->cb;
    if (!cuda_set_device(cb)) return cuda_stream_report_error(&cb->stream, err);
    int peer = self->config.stage + (is_send ? 1 : -1);
    ncclResult_t status = self->ncclGroupStart();
    for (int32_t i = 0; i < buffer_count && check_status(self, status, err); i++) {
        cuda_buffer buffer = cb->buffers[buffers[i]];
        size_t count = (size_t)row_count * (size_t)buffer.stride;
        status = is_send ? self->ncclSend(buffer.values, count, ncclFloat32, peer, self->comm,
                                          cb->stream.handle)
                         : self->ncclRecv(buffer.values, count, ncclFloat32, peer, self->comm,
                                          cb->stream.handle);
    }
    ncclResult_t group_status = self->ncclGroupEnd();
    cb->stream.last_was_kernel = false;
    if (check_status(self, status, err) && check_status(self, group_status, err) &&
        wait_for_completion(self, err))
        return true;
    abort_communicator(self);
    return error_prefix(err, "%s stage %d", is_send ? "sending to" : "receiving from", peer);
}

static bool send_rows(communicator *self, int32_t row_count, const backend_buffer *buffers,
                      int32_t buffer_count, error_msg *err) {
    return transfer_rows(self, true, row_count, buffers, buffer_count, err);
}

static bool receive_rows(communicator *self, int32_t row_count, const backend_buffer *buffers,
                         int32_t buffer_count, error_msg *err) {
    return transfer_rows(self, false, row_count, buffers, buffer_count, err);
}

/* Sends a test pattern through the stages. This makes NCCL connect immediately, and detects
 * machines on which GPU-to-GPU copies silently corrupt data. */
static bool run_transfer_test(communicator *self, error_msg *err) {
    compute_backend *backend = &self->cb->base;
    backend_buffer buffer = self->config.test_buffer;
    int32_t width = self->cb->config.limits.buffers[buffer].width, stage = self->config.stage;
    float *row = mem_alloc((size_t)width, sizeof *row);
    bool ok = !stage || (receive_rows(self, 1, &buffer, 1, err) &&
                         backend->read(backend, buffer, 1, width, row, err));
    for (int32_t i = 0; ok && i < width; i++) {
        ok = !stage || row[i] == (float)(i + 1) ||
             error_set(err, "rows from stage %d failed the transfer test; try NCCL_P2P_DISABLE=1",
                       stage - 1);
        row[i] = (float)(i + 1);
    }
    if (ok && stage + 1 < self->config.stage_count) {
        ok = backend->write(backend, buffer, 1, width, row, err) &&
             send_rows(self, 1, &buffer, 1, err);
    }
    free(row);
    return ok;
}

/* With no pending calls ncclCommAbort only frees resources, and unlike ncclCommDestroy it does not
 * wait for peers. */
static void destroy(communicator *self) {
    if (self) abort_communicator(self);
    free(self);
}

static communicator *create(compute_backend *backend, const communicator_config *config,
                            const communicator_id *id, error_msg *err) {
    communicator *self = mem_alloc(1, sizeof *self);
    *self = (communicator){.cb = as_cuda_backend(backend), .config = *config};
    ncclConfig_t settings = NCCL_CONFIG_INITIALIZER;
    settings.blocking = 0;
    /* Transfers are at most a few megabytes, and each additional channel allocates device
     * buffers. */
    settings.maxCTAs = 2;
    cuda_set_device(self->cb);
    if (load_symbols(self, err) &&
        check_status(self,
                     self->ncclCommInitRankConfig(&self->comm, config->stage_count,
                                                  *(const ncclUniqueId *)id, config->stage,
                                                  &settings),
                     err) &&
        wait_for_completion(self, err) && run_transfer_test(self, err)) {
        return self;
    }
    destroy(self);
    return nullptr;
}

const communicator_interface cuda_communicator = {create_id, create, destroy, send_rows,
                                                  receive_rows};

#endif

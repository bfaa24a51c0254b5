#include "engine/distributed/mpi.h"

static int32_t read_env_int(const char *variable) {
    const char *text = getenv(variable);
    return text ? (int32_t)strtol(text, nullptr, 10) : 0;
}

int32_t mpi_get_rank(int32_t stage_count) {
    if (stage_count == 1) return -1;
    if (read_env_int("OMPI_COMM_WORLD_SIZE") > 1) return read_env_int("OMPI_COMM_WORLD_RANK");
    return read_env_int("SLURM_STEP_NUM_TASKS") > 1 ? read_env_int("SLURM_PROCID") : -1;
}

#ifndef GALLOP_MPI

mpi_tunnel *mpi_connect_worker(int32_t, worker_channels *, error_msg *err) {
    error_format(err, "this build has no MPI; install libopenmpi-dev and build again");
    return nullptr;
}

mpi_tunnel *mpi_connect_executor(executor_channels *channels, error_msg *err) {
    return mpi_connect_worker(channels->stage_count, nullptr, err);
}

void mpi_disconnect(mpi_tunnel *, bool) {}

#else

#include <dlfcn.h>
#include <errno.h>
#include <math.h>
#include <mpi.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"

#define LIBRARY "libmpi.so.40" /* Open MPI 3 to 6 */
constexpr int RING_CHUNK_BYTES = 1 << 20;
constexpr int CONTROL_CHUNK_BYTES = 2048;
/* MPI has no descriptor to poll, so the progress thread sleeps for SLEEP_FRACTION of the time since
 * the last ring activity. This adds little latency to a busy ring and uses little CPU when idle. */
constexpr double SLEEP_FRACTION = 0.005;
constexpr double MIN_SLEEP_S = 20e-6;
constexpr double MAX_SLEEP_S = 2e-3;

typedef struct {
    typeof(MPI_Init_thread) *Init_thread;
    typeof(MPI_Finalize) *Finalize;
    typeof(MPI_Comm_rank) *Comm_rank;
    typeof(MPI_Comm_size) *Comm_size;
    typeof(MPI_Comm_set_errhandler) *Comm_set_errhandler;
    typeof(MPI_Isend) *Isend;
    typeof(MPI_Irecv) *Irecv;
    typeof(MPI_Test) *Test;
    typeof(MPI_Get_count) *Get_count;
    MPI_Comm world;
    MPI_Datatype byte;
    MPI_Errhandler errors_return;
} mpi_library;

enum { TAG_RING, TAG_CONTROL };

/* One direction of one channel. Each chunk is an MPI message; an empty message means
 * end-of-file. */
typedef struct {
    int fd, peer, tag;
    bool is_outgoing, is_pending, is_closed;
    MPI_Request request;
    char *buffer;
    int capacity, byte_count, delivered_count;
} mpi_stream;

struct mpi_tunnel {
    mpi_library mpi;
    VEC(mpi_stream) streams;
    int_vec fds;
    pthread_t thread;
    atomic_bool should_abort;
};

static bool load_symbol(void *library, const char *name, void *out, error_msg *err) {
    void *address = dlsym(library, name);
    memcpy(out, &address, sizeof address);
    return address || error_set(err, LIBRARY " has no %s", name);
}

static bool open_library(mpi_library *mpi, error_msg *err) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL); /* Its plug-ins need its symbols. */
    if (!library) return error_set(err, "stages on several hosts need Open MPI: %s", dlerror());
#define LOAD(name) load_symbol(library, "MPI_" #name, &mpi->name, err)
    return LOAD(Init_thread) && LOAD(Finalize) && LOAD(Comm_rank) && LOAD(Comm_size) &&
           LOAD(Comm_set_errhandler) && LOAD(Isend) && LOAD(Irecv) && LOAD(Test) &&
           LOAD(Get_count) && load_symbol(library, "ompi_mpi_comm_world", &mpi->world, err) &&
           load_symbol(library, "ompi_mpi_byte", &mpi->byte, err) &&
           load_symbol(library, "ompi_mpi_errors_return", &mpi->errors_return, err);
}

/* By default mpirun binds each rank to one core or socket, which suits only single-threaded ranks.
 * Unless the user requested a binding, restores the parent process's CPU affinity. */
static void undo_default_binding(void) {
    cpu_set_t allowed;
    if (getenv("OMPI_MCA_orte_bound_at_launch") && !getenv("OMPI_MCA_hwloc_base_binding_policy") &&
        !getenv("OMPI_MCA_rmaps_base_mapping_policy") && !getenv("OMPI_MCA_hwloc_base_cpu_set") &&
        !getenv("OMPI_MCA_orte_rankfile") &&
        !sched_getaffinity(getppid(), sizeof allowed, &allowed)) {
        sched_setaffinity(0, sizeof allowed, &allowed);
    }
}

static bool init_mpi(mpi_library *mpi, int32_t stage_count, error_msg *err) {
    int provided = 0, rank = -1, size = 0;
    undo_default_binding();
    if (!open_library(mpi, err)) return false;
    if (mpi->Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided) ||
        provided < MPI_THREAD_SERIALIZED) {
        return error_set(err, "MPI_Init_thread failed or does not provide MPI_THREAD_SERIALIZED");
    }
    /* When a peer is lost, Open MPI 4 blocks until mpirun prints a notice, but mpirun is sleeping
     * between its signals, so every channel would stall. orte_execute_quiet suppresses the notice.
     * It is set after MPI_Init_thread so that initialization errors are still printed. */
    bool *is_quiet = dlsym(RTLD_DEFAULT, "orte_execute_quiet");
    if (is_quiet) *is_quiet = true;
    mpi->Comm_set_errhandler(mpi->world, mpi->errors_return);
    mpi->Comm_rank(mpi->world, &rank);
    mpi->Comm_size(mpi->world, &size);
    if (size == stage_count && rank == mpi_get_rank(stage_count)) return true;
    return error_set(err, "--pp %d needs %d MPI ranks, and there are %d%s", stage_count,
                     stage_count, size, size == 1 ? "; give srun --mpi=pmix" : "");
}

/* progress_send and progress_receive do not block. They return true if they made progress. */
static bool progress_send(const mpi_library *mpi, mpi_stream *stream) {
    int is_done = 1;
    if (stream->is_pending) {
        bool has_failed = mpi->Test(&stream->request, &is_done, MPI_STATUS_IGNORE);
        stream->is_pending = !is_done;
        stream->is_closed = has_failed || (is_done && !stream->byte_count);
        return is_done;
    }
    ssize_t n = recv(stream->fd, stream->buffer, (size_t)stream->capacity, MSG_DONTWAIT);
    if (n < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    stream->byte_count = (int)MAX(n, 0);
    stream->is_pending = true;
    stream->is_closed = mpi->Isend(stream->buffer, stream->byte_count, mpi->byte, stream->peer,
                                   stream->tag, mpi->world, &stream->request);
    return true;
}

static bool progress_receive(const mpi_library *mpi, mpi_stream *stream) {
    if (stream->delivered_count < stream->byte_count) {
        ssize_t n = send(stream->fd, stream->buffer + stream->delivered_count,
                         (size_t)(stream->byte_count - stream->delivered_count),
                         MSG_DONTWAIT | MSG_NOSIGNAL);
        if (n < 0 && (errno == EAGAIN || errno == EINTR)) return false;
        /* If the reader has closed the socket, discard the data so that the sender can finish. */
        stream->delivered_count = n < 0 ? stream->byte_count : stream->delivered_count + (int)n;
        return true;
    }
    MPI_Status status;
    int is_done = 0;
    bool has_failed =
        !stream->is_pending && mpi->Irecv(stream->buffer, stream->capacity, mpi->byte, stream->peer,
                                          stream->tag, mpi->world, &stream->request);
    has_failed = has_failed || mpi->Test(&stream->request, &is_done, &status);
    stream->is_pending = !is_done;
    stream->byte_count = stream->delivered_count = 0;
    if (is_done && !has_failed) mpi->Get_count(&status, mpi->byte, &stream->byte_count);
    stream->is_closed = has_failed || (is_done && !stream->byte_count);
    if (stream->is_closed) shutdown(stream->fd, SHUT_WR);
    return is_done;
}

/* Runs until every stream is closed or should_abort is set. */
static void *run_progress_loop(void *context) {
    mpi_tunnel *t = context;
    struct pollfd *poll_fds = mem_alloc(t->streams.n, sizeof *poll_fds);
    double last_ring_activity_s = clock_get_seconds();
    for (bool is_open = true; is_open && !t->should_abort;) {
        bool has_progress = is_open = false;
        for (size_t i = 0; i < t->streams.n; i++) {
            mpi_stream *stream = &t->streams.items[i];
            if (!stream->is_closed &&
                (stream->is_outgoing ? progress_send : progress_receive)(&t->mpi, stream)) {
                has_progress = true;
                if (stream->tag == TAG_RING) last_ring_activity_s = clock_get_seconds();
            }
            is_open |= !stream->is_closed;
            bool should_poll_fd = stream->is_outgoing
                                      ? !stream->is_pending
                                      : stream->delivered_count < stream->byte_count;
            poll_fds[i] = (struct pollfd){should_poll_fd && !stream->is_closed ? stream->fd : -1,
                                          stream->is_outgoing ? POLLIN : POLLOUT};
        }
        if (has_progress) continue;
        double sleep_s =
            fmin(MIN_SLEEP_S + SLEEP_FRACTION * (clock_get_seconds() - last_ring_activity_s),
                 MAX_SLEEP_S);
        ppoll(poll_fds, t->streams.n, &(struct timespec){0, (long)(sleep_s * 1e9)}, nullptr);
    }
    free(poll_fds);
    return nullptr;
}

typedef enum { INCOMING = 1, OUTGOING = 2, BIDIRECTIONAL = 3 } direction;

/* Creates a channel from *local_fd to rank `peer`. */
static bool add_channel(mpi_tunnel *t, int *local_fd, int peer, direction directions,
                        error_msg *err) {
    int fd = 0, tag = directions == BIDIRECTIONAL ? TAG_CONTROL : TAG_RING;
    int capacity = tag == TAG_RING ? RING_CHUNK_BYTES : CONTROL_CHUNK_BYTES;
    bool ok = channel_create_pair(local_fd, &fd, err);
    vec_push(&t->fds, fd);
    for (direction current = INCOMING; current <= OUTGOING; current++) {
        if (!(directions & current)) continue;
        vec_push(&t->streams, (mpi_stream){fd, peer, tag, current == OUTGOING,
                                           .buffer = mem_alloc((size_t)capacity, 1), capacity});
    }
    return ok;
}

static void destroy_tunnel(mpi_tunnel *t) {
    for (size_t i = 0; i < t->streams.n; i++) free(t->streams.items[i].buffer);
    for (size_t i = 0; i < t->fds.n; i++) channel_close(&t->fds.items[i]);
    vec_free(&t->streams);
    vec_free(&t->fds);
    free(t);
}

static mpi_tunnel *start_progress_thread(mpi_tunnel *t, bool is_connected, error_msg *err) {
    int error_code = is_connected ? pthread_create(&t->thread, nullptr, run_progress_loop, t) : 0;
    if (is_connected && !error_code) return t;
    if (error_code) error_format(err, "cannot start a thread: %s", strerror(error_code));
    destroy_tunnel(t);
    return nullptr;
}

mpi_tunnel *mpi_connect_executor(executor_channels *channels, error_msg *err) {
    mpi_tunnel *t = mem_alloc(1, sizeof *t);
    bool ok =
        init_mpi(&t->mpi, channels->stage_count, err) &&
        channel_create_pair(&channels->to_first_stage, &channels->local_worker.input_fd, err) &&
        channel_create_pair(&channels->control_fds[0], &channels->local_worker.control_fd, err) &&
        add_channel(t, &channels->local_worker.output_fd, 1, OUTGOING, err) &&
        add_channel(t, &channels->from_last_stage, channels->stage_count - 1, INCOMING, err);
    for (int32_t i = 1; ok && i < channels->stage_count; i++) {
        ok = add_channel(t, &channels->control_fds[i], i, BIDIRECTIONAL, err);
    }
    return start_progress_thread(t, ok, err);
}

mpi_tunnel *mpi_connect_worker(int32_t stage_count, worker_channels *channels, error_msg *err) {
    mpi_tunnel *t = mem_alloc(1, sizeof *t);
    int rank = mpi_get_rank(stage_count);
    bool ok = init_mpi(&t->mpi, stage_count, err) &&
              add_channel(t, &channels->input_fd, rank - 1, INCOMING, err) &&
              add_channel(t, &channels->output_fd, (rank + 1) % stage_count, OUTGOING, err) &&
              add_channel(t, &channels->control_fd, 0, BIDIRECTIONAL, err);
    return start_progress_thread(t, ok, err);
}

void mpi_disconnect(mpi_tunnel *t, bool is_clean) {
    if (!t) return;
    if (!is_clean) {
        usleep(100000); /* Lets pending failure messages be sent. */
        t->should_abort = true;
    }
    pthread_join(t->thread, nullptr);
    if (is_clean) t->mpi.Finalize();
    destroy_tunnel(t);
}

#endif

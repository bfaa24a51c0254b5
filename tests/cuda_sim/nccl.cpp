/* nccl.cpp: a mock of the NCCL functions that gallop uses, between processes, over Unix sockets.
 *
 * It models NCCL's worst case: a call is enqueued on the stream only after polling, a send blocks
 * until its receive, and a failed peer leaves both pending indefinitely. Only adjacent ranks
 * communicate. */
#include <cstring>

#include "tests/cuda_sim/machine.h"

#if !__has_include(<nccl.h>)

void *sim::find_nccl_symbol(const char *) {
    return nullptr;
}

#else

#include <cstdio>
#include <memory>
#include <nccl.h>
#include <poll.h>
#include <random>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <vector>

namespace {

struct transfer {
    void *values;
    size_t byte_count;
    bool is_send, has_requested;
    cudaStream_t stream;
};

/* Sent to the next rank, which must not have the same host and GPU. */
struct rank_location {
    char host[64];
    int device;
};

} // namespace

struct ncclComm {
    ncclUniqueId id;
    int rank, rank_count;
    rank_location location;
    int listener, previous_socket = -1, next_socket = -1;
    ncclResult_t state = ncclInProgress;
    int remaining_poll_count = 0;
    std::vector<transfer> transfers; /* not yet on the stream */
    std::shared_ptr<bool> is_aborted = std::make_shared<bool>();
};

namespace {

thread_local int group_depth;
thread_local ncclComm_t group_comm;

sockaddr_un get_rank_address(const ncclComm &comm, int rank) {
    sockaddr_un address = {AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.64s-%d", comm.id.internal, rank);
    return address;
}

bool is_readable(int fd) {
    pollfd polled = {fd, POLLIN, 0};
    return poll(&polled, 1, 1) > 0;
}

bool read_all(int fd, void *to, size_t byte_count) {
    return is_readable(fd) && recv(fd, to, byte_count, MSG_WAITALL) == (ssize_t)byte_count;
}

ncclResult_t get_version(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t get_unique_id(ncclUniqueId *id) {
    snprintf(id->internal, sizeof id->internal, "gallop-sim-%d-%u", getpid(),
             std::random_device()());
    return ncclSuccess;
}

ncclResult_t init(ncclComm_t *out, int rank_count, ncclUniqueId id, int rank,
                  ncclConfig_t *config) {
    if (sim::should_fail("ncclCommInitRankConfig")) return ncclSystemError;
    if (config->blocking != 0) sim::fail("a blocking communicator would hang on a dead peer");
    auto *comm = *out = new ncclComm{id, rank, rank_count, {}, socket(AF_UNIX, SOCK_STREAM, 0)};
    const char *host = getenv("NCCL_HOSTID");
    snprintf(comm->location.host, sizeof comm->location.host, "%s", host ? host : "");
    cudaGetDevice(&comm->location.device);
    sockaddr_un address = get_rank_address(*comm, rank);
    bool is_listening =
        !bind(comm->listener, (sockaddr *)&address, sizeof address) && !listen(comm->listener, 1);
    return is_listening ? ncclInProgress : ncclSystemError;
}

ncclResult_t connect_neighbors(ncclComm &comm) {
    if (comm.rank + 1 < comm.rank_count && comm.next_socket < 0) {
        int fd = socket(AF_UNIX, SOCK_STREAM, 0);
        if (fd < 0) return ncclSystemError;
        sockaddr_un address = get_rank_address(comm, comm.rank + 1);
        if (connect(fd, (sockaddr *)&address, sizeof address)) {
            close(fd);
            return ncclInProgress;
        }
        send(comm.next_socket = fd, &comm.location, sizeof comm.location, MSG_NOSIGNAL);
    }
    if (comm.rank == 0 || comm.previous_socket >= 0) return ncclSuccess;
    if (!is_readable(comm.listener)) return ncclInProgress;
    comm.previous_socket = accept(comm.listener, nullptr, nullptr);
    if (comm.previous_socket < 0) return ncclSystemError;
    rank_location other = {};
    recv(comm.previous_socket, &other, sizeof other, MSG_WAITALL);
    return memcmp(&other, &comm.location, sizeof other) != 0 ? ncclSuccess : ncclInvalidUsage;
}

/* The receiver sends the requested size, and the sender replies with the data. Returns false while
 * the peer is not ready. */
bool advance(const ncclComm &comm, transfer &c) {
    size_t requested_bytes = c.byte_count;
    if (c.is_send) {
        if (!read_all(comm.next_socket, &requested_bytes, sizeof requested_bytes)) return false;
        if (requested_bytes != c.byte_count) sim::fail("a send and its receive differ in size");
        return send(comm.next_socket, c.values, c.byte_count, MSG_NOSIGNAL) ==
               (ssize_t)c.byte_count;
    }
    if (!c.has_requested)
        send(comm.previous_socket, &requested_bytes, sizeof requested_bytes, MSG_NOSIGNAL);
    c.has_requested = true;
    if (!read_all(comm.previous_socket, c.values, c.byte_count)) return false;
    if (getenv("GALLOP_SIM_NCCL_DAMAGES")) ((char *)c.values)[c.byte_count / 2] ^= 1;
    return true;
}

/* Re-enqueues itself at the end of the stream while pending, so work that was enqueued too early
 * runs before it. */
void enqueue(ncclComm_t comm, const std::vector<transfer> &transfers) {
    auto run = [comm, is_aborted = comm->is_aborted, remaining = transfers]() mutable {
        if (*is_aborted) return;
        while (!remaining.empty() && advance(*comm, remaining.front()))
            remaining.erase(remaining.begin());
        if (!remaining.empty()) enqueue(comm, remaining);
    };
    if (sim::enqueue(transfers[0].stream, run) != cudaSuccess)
        sim::fail("NCCL was given an invalid stream");
}

ncclResult_t get_async_error(ncclComm_t comm, ncclResult_t *state) {
    if (comm->state == ncclInProgress && comm->transfers.empty()) {
        comm->state = connect_neighbors(*comm);
    } else if (comm->state == ncclInProgress && !comm->remaining_poll_count--) {
        enqueue(comm, comm->transfers);
        comm->transfers.clear();
        comm->state = ncclSuccess;
    }
    *state = comm->state;
    return ncclSuccess;
}

ncclResult_t abort_comm(ncclComm_t comm) {
    for (int fd : {comm->listener, comm->previous_socket, comm->next_socket}) close(fd);
    *comm->is_aborted = true;
    delete comm;
    return ncclSuccess;
}

ncclResult_t group_start() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t group_end() {
    if (--group_depth || !group_comm) return ncclSuccess;
    group_comm->state = ncclInProgress;
    group_comm->remaining_poll_count = 2;
    group_comm = nullptr;
    return ncclInProgress;
}

template <bool is_send>
ncclResult_t add_transfer(void *values, size_t n, ncclDataType_t type, int peer, ncclComm_t comm,
                          cudaStream_t stream) {
    if (comm->state != ncclSuccess || type != ncclFloat32 || peer < 0 || peer >= comm->rank_count ||
        peer != comm->rank + (is_send ? 1 : -1) || !sim::is_on_device(values, n * sizeof(float))) {
        return ncclInvalidArgument;
    }
    if (sim::should_fail(is_send ? "ncclSend" : "ncclRecv")) return ncclSystemError;
    group_start();
    comm->transfers.push_back({values, n * sizeof(float), is_send, false, stream});
    group_comm = comm;
    return group_end();
}

const char *get_error_string(ncclResult_t status) {
    return status == ncclInvalidUsage ? "two ranks are on one GPU" : "simulated NCCL error";
}

} // namespace

void *sim::find_nccl_symbol(const char *name) {
    const std::pair<const char *, void *> transfers[] = {
        {"ncclGetVersion", (void *)get_version},
        {"ncclGetUniqueId", (void *)get_unique_id},
        {"ncclCommInitRankConfig", (void *)init},
        {"ncclCommGetAsyncError", (void *)get_async_error},
        {"ncclCommAbort", (void *)abort_comm},
        {"ncclGroupStart", (void *)group_start},
        {"ncclGroupEnd", (void *)group_end},
        {"ncclSend", (void *)add_transfer<true>},
        {"ncclRecv", (void *)add_transfer<false>},
        {"ncclGetErrorString", (void *)get_error_string},
    };
    for (auto [symbol, implementation] : transfers) {
        if (strcmp(name, symbol) == 0) return implementation;
    }
    return nullptr;
}

#endif

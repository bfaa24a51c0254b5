#include "engine/distributed/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int SEND_BUFFER_BYTES = 4 << 20; /* Holds a prefill chunk's activations. */
constexpr int MIN_CHANNEL_FD =
    10; /* Above the descriptors that child_start overwrites with dup2. */

bool channel_create_pair(int *first_fd, int *second_fd, error_msg *err) {
    int fds[2], *const out[] = {first_fd, second_fd}, error_code = 0;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds)) error_code = errno;
    for (int i = 0, n = error_code ? 0 : 2; i < n; i++) {
        setsockopt(fds[i], SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
        int duplicate = fcntl(fds[i], F_DUPFD_CLOEXEC, MIN_CHANNEL_FD);
        if (duplicate < 0) error_code = errno;
        *out[i] = MAX(duplicate, 0);
        close(fds[i]);
    }
    return !error_code || error_set(err, "cannot create a socket pair: %s", strerror(error_code));
}

bool channel_send(int fd, const void *data, size_t n) {
    for (size_t offset = 0; offset < n;) {
        ssize_t sent_count = send(fd, (const char *)data + offset, n - offset, MSG_NOSIGNAL);
        if (sent_count < 0 && errno != EINTR) return false;
        offset += (size_t)MAX(sent_count, 0);
    }
    return true;
}

bool channel_receive(int fd, void *data, size_t n) {
    for (size_t offset = 0; offset < n;) {
        ssize_t read_count = recv(fd, (char *)data + offset, n - offset, MSG_WAITALL);
        if (read_count == 0 || (read_count < 0 && errno != EINTR)) return false;
        offset += (size_t)MAX(read_count, 0);
    }
    return true;
}

void channel_close(int *fd) {
    if (*fd) close(*fd);
    *fd = 0;
}

void channel_close_all(worker_channels *channels) {
    channel_close(&channels->input_fd);
    channel_close(&channels->output_fd);
    channel_close(&channels->control_fd);
}

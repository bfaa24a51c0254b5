#include "bench/serving/process.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "bench/progress.h"

constexpr int STOP_GRACE_S = 10;
constexpr double EXIT_WAIT_S =
    0.5; /* A process closes its sockets before waitid reports its exit. */
constexpr int LOG_TAIL_BYTES = 600;

void string_list_add(string_list *list, const char *string) {
    vec_push(list, mem_strdup(string));
}

void string_list_add_int_option(string_list *list, const char *option, long value) {
    string_list_add(list, option);
    vec_push(list, mem_format("%ld", value));
}

void string_list_free(string_list *list) {
    for (size_t i = 0; i < list->n; i++) free(list->items[i]);
    vec_free(list);
}

static void exec_child(const char *program, char **arguments, int log_fd, pid_t parent) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    int null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (null_fd >= 0) dup2(null_fd, STDIN_FILENO);
    dup2(log_fd, STDOUT_FILENO);
    dup2(log_fd, STDERR_FILENO);
    /* An inherited API key would make the server reject the benchmark's requests. */
    unsetenv("GALLOP_API_KEY");
    unsetenv("LLAMA_API_KEY");
    execvp(program, arguments);
    dprintf(STDERR_FILENO, "cannot run %s: %s", program, strerror(errno));
    _exit(127);
}

bool process_start(process *p, const char *program, string_list *arguments, error_msg *err) {
    int log_fd = memfd_create("server log", MFD_CLOEXEC);
    if (log_fd < 0)
        return error_set(err, "cannot create the server's log file: %s", strerror(errno));
    fcntl(log_fd, F_SETFL, O_APPEND);
    vec_reserve(arguments, arguments->n + 1);
    arguments->items[arguments->n] = nullptr;
    pid_t parent = getpid(), pid = fork();
    if (!pid) exec_child(program, arguments->items, log_fd, parent);
    if (pid < 0) {
        error_format(err, "cannot start %s: %s", program, strerror(errno));
        close(log_fd);
        return false;
    }
    *p = (process){pid, log_fd};
    return true;
}

void process_read_log(const process *p, bytes *out) {
    char buffer[1 << 14];
    ssize_t n;
    for (off_t position = 0; (n = pread(p->log_fd, buffer, sizeof buffer, position)) > 0;
         position += n)
        bytes_append(out, buffer, (size_t)n);
}

/* WNOWAIT leaves the process unreaped, so that its pid cannot be reused. */
static bool has_exited(const process *p, siginfo_t *exit_info) {
    *exit_info = (siginfo_t){};
    return waitid(P_PID, (id_t)p->pid, exit_info, WEXITED | WNOHANG | WNOWAIT) < 0 ||
           exit_info->si_pid;
}

bool process_is_running(const process *p, error_msg *err) {
    siginfo_t exit_info;
    if (!has_exited(p, &exit_info)) return true;
    bytes log = {};
    process_read_log(p, &log);
    while (log.n && log.data[log.n - 1] == '\n') bytes_truncate(&log, log.n - 1);
    const char *tail = bytes_text(&log) + (log.n > LOG_TAIL_BYTES ? log.n - LOG_TAIL_BYTES : 0);
    if (log.n > LOG_TAIL_BYTES && strchr(tail, '\n')) tail = strchr(tail, '\n') + 1;
    error_format(err, "the server exited with %s %d: %s",
                 exit_info.si_code == CLD_EXITED ? "status" : "signal", exit_info.si_status, tail);
    bytes_free(&log);
    return false;
}

static void wait_for_exit(const process *p, double timeout_s) {
    siginfo_t exit_info;
    for (double deadline_s = clock_get_seconds() + timeout_s;
         !has_exited(p, &exit_info) && clock_get_seconds() < deadline_s;)
        sleep_seconds(0.002);
}

void process_annotate_error(const process *p, error_msg *err) {
    if (!p->pid) return;
    wait_for_exit(p, EXIT_WAIT_S);
    if (!process_is_running(p, err)) return;
    bytes log = {};
    process_read_log(p, &log);
    const char *last_error = nullptr;
    for (const char *position = bytes_text(&log); (position = strstr(position, "error: "));
         position++)
        last_error = position;
    if (last_error)
        error_format(err, "%s; the server logged %.*s", err->text, (int)strcspn(last_error, "\n"),
                     last_error);
    bytes_free(&log);
}

void process_stop(process *p) {
    if (!p->pid) return;
    kill(p->pid, SIGTERM);
    wait_for_exit(p, STOP_GRACE_S);
    kill(-p->pid, SIGKILL);
    waitpid(p->pid, nullptr, 0);
    close(p->log_fd);
    *p = (process){};
}

int32_t find_free_loopback_port(error_msg *err) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    bool ok = fd >= 0 && !bind(fd, (struct sockaddr *)&address, size) &&
              !getsockname(fd, (struct sockaddr *)&address, &size);
    if (!ok) error_format(err, "cannot find a free port: %s", strerror(errno));
    if (fd >= 0) close(fd);
    return ok ? ntohs(address.sin_port) : 0;
}

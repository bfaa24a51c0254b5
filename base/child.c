#include "base/child.h"

#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

pid_t child_start(const char *const *argv, const int *fds, int fd_count, int orphan_signal,
                  error_msg *err) {
    pid_t parent = getpid(), child = fork();
    if (child > 0) return child;
    if (child < 0) {
        error_format(err, "cannot start a process: %s", strerror(errno));
        return 0;
    }
    prctl(PR_SET_PDEATHSIG, orphan_signal);
    for (int i = 0; i < fd_count; i++) dup2(fds[i], CHILD_FIRST_FD + i);
    closefrom(CHILD_FIRST_FD + fd_count);
    /* /proc/self/exe refers to the running executable even after an upgrade replaces the file. */
    if (getppid() == parent) execv("/proc/self/exe", (char *const *)argv);
    _exit(127);
}

void child_describe_exit(int status, error_msg *out) {
    if (WIFSIGNALED(status)) {
        int number = WTERMSIG(status);
        error_format(out, "was killed by signal %d (%s)", number, strsignal(number));
    } else {
        error_format(out, "exited with status %d", WEXITSTATUS(status));
    }
}

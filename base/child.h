/* child.h: child processes that run this same executable. */
#pragma once
#include <sys/types.h>

#include "base/error.h"

constexpr int CHILD_FIRST_FD = 3;

/* Runs this executable with the nullptr-terminated `argv`. The child inherits fds[i] as descriptor
 * CHILD_FIRST_FD + i; no fds[i] may already be in that range. It receives `orphan_signal` when the
 * calling thread exits. Returns the child's pid, or 0 on failure. */
pid_t child_start(const char *const *argv, const int *fds, int fd_count, int orphan_signal,
                  error_msg *err);

/* Formats a waitpid status, such as "was killed by signal 9 (Killed)". */
void child_describe_exit(int status, error_msg *out);

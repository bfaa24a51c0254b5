/* process.h: starts and stops a server as a child process. */
#pragma once
#include <sys/types.h>

#include "base/bytes.h"
#include "base/error.h"
#include "base/mem.h"

typedef VEC(char *) string_list; /* owns its strings */

void string_list_add(string_list *list, const char *string);
void string_list_add_int_option(string_list *list, const char *option, long value);
void string_list_free(string_list *list);

/* A zeroed struct means no process. */
typedef struct {
    pid_t pid;
    int log_fd; /* a memfd that receives its stdout and stderr */
} process;

/* The child gets its own process group, so Ctrl-C reaches only the benchmark, and receives SIGKILL
 * if the benchmark exits. */
bool process_start(process *p, const char *program, string_list *arguments, error_msg *err);
/* Returns false once the process has exited, with its exit status and log tail in *err. */
bool process_is_running(const process *p, error_msg *err);
/* Call after a failed request. Replaces *err with the exit status if the process has exited;
 * otherwise appends the last error in its log. */
void process_annotate_error(const process *p, error_msg *err);
void process_read_log(const process *p, bytes *out);
/* Sends SIGTERM, waits up to STOP_GRACE_S, then sends SIGKILL to the process group. */
void process_stop(process *p);

int32_t find_free_loopback_port(error_msg *err); /* 0 on failure. */

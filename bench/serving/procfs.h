/* procfs.h: process queries through /proc. */
#pragma once
#include <sys/types.h>

#include "base/mem.h"

/* Appends `root` and its descendants, breadth-first, with siblings in pid order. */
void procfs_list_process_tree(pid_t root, int_vec *pids);
/* Returns the pid that listens on local TCP `port`, or 0 if there is none or another user owns it.
 */
pid_t procfs_find_listener(int32_t port);

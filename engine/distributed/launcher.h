/* launcher.h: starts workers on this host as child processes, connected by socket pairs.
 * No network port is opened. */
#pragma once
#include "engine/distributed/channel.h"

/* Starts the workers of stages 1 and above as `PROGRAM stage INDEX`. `channels` must be zeroed
 * except for stage_count. Call launcher_stop_workers afterwards, even on failure. */
bool launcher_start_workers(executor_channels *channels, error_msg *err);
/* Gets a child worker's inherited channels. Returns false if the launcher did not start this
 * process. */
bool launcher_get_inherited_channels(worker_channels *out);

/* Waits up to timeout_s for *child to exit. If it does, sets *child to 0, fills *exit_description
 * and returns true. */
bool launcher_reap_child(pid_t *child, double timeout_s, error_msg *exit_description);
/* Waits up to grace_s for the children to exit, then kills the rest. Closes the executor's ends of
 * the channels. */
void launcher_stop_workers(executor_channels *channels, double grace_s);

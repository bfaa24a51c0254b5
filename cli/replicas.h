/* replicas.h: `gallop serve --workers N` runs N data-parallel replicas of the server on consecutive
 * ports, under one parent process. Options and log messages call them workers, as SGLang's router
 * does. */
#pragma once
#include "cli/setup.h"

/* Starts each replica with `argv` plus its port and GPU options, and returns when all have exited.
 * If one fails to start, all are stopped; if one exits later, the others keep serving. Returns
 * false if any failed. Call after setup_resolve. */
bool replicas_run(int32_t replica_count, int32_t first_port, const engine_config *options,
                  char **argv, error_msg *err);

/* If this process is a replica, sends its `url` to the parent. */
void replicas_notify_ready(const char *url);

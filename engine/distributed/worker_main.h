/* worker_main.h: the entry points of worker threads and processes. */
#pragma once
#include "engine/distributed/worker.h"

/* Runs the handshake, then processes batches until the executor requests shutdown. Reports any
 * failure on the control channel, and closes `channels`. */
void worker_main_loop(worker *w, worker_channels *channels);

/* The main function of a child process started as `PROGRAM stage INDEX`. Returns the exit status.
 */
int worker_main_child(int argc, char **argv);
/* The main function of an MPI rank above 0. The model and draft paths come from `options`, because
 * they may differ per host; every other option comes from stage 0 in the handshake. */
bool worker_main_mpi(const engine_config *options, error_msg *err);

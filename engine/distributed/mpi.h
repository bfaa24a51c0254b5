/* mpi.h: multi-host pipelines under mpirun or srun, with one stage per rank.
 * A progress thread tunnels ordinary channels over Open MPI, so no other module depends on MPI. The
 * library is loaded with dlopen, and only under one of those launchers. */
#pragma once
#include "engine/distributed/channel.h"

/* Returns this process's rank if stage_count > 1 and mpirun or srun started several ranks;
 * otherwise -1. */
int32_t mpi_get_rank(int32_t stage_count);

typedef struct mpi_tunnel mpi_tunnel;

/* Create the channels: the first function for rank 0, in place of launcher_start_workers, and the
 * second for other ranks. Both block until every rank has started. */
mpi_tunnel *mpi_connect_executor(executor_channels *channels, error_msg *err);
mpi_tunnel *mpi_connect_worker(int32_t stage_count, worker_channels *channels, error_msg *err);

/* Call after closing the channels. With is_clean, calls MPI_Finalize, which waits for the other
 * ranks. Accepts nullptr. */
void mpi_disconnect(mpi_tunnel *t, bool is_clean);

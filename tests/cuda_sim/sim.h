/* sim.h: the CUDA simulator's counters, for tests. docs/cuda.md lists its environment variables. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "kernels/portable.h"

C_LINKAGE_BEGIN

typedef struct {
    int64_t kernel_count, pdl_launch_count; /* executed, directly or from a graph */
    int64_t host_launch_count, graph_launch_count, copy_count, wait_count;
    int64_t failure_count;       /* injected by GALLOP_SIM_FAIL */
    int64_t bank_conflict_count; /* of ldmatrix */
    int64_t min_blocks_per_sm;   /* shared memory occupancy limit, in grids larger than sm_count */
} sim_counts;

/* Returns the counts since the previous call. */
sim_counts sim_read_and_reset_counts(void);

typedef struct {
    size_t byte_count, unique_read_bytes, repeated_read_bytes; /* cp.async reads only */
} sim_traffic;

/* Starts counting reads of the most recent device allocation, and returns its address. */
const void *sim_watch_last_allocation(void);
/* Returns the reads of a watched allocation since the previous call. */
sim_traffic sim_read_and_reset_traffic(const void *allocation);

C_LINKAGE_END

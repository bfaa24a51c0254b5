/* system.h: the cores and memory that the process may use. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Counts the physical cores in the affinity mask (SMT siblings count once), capped by the cgroup's
 * CPU quota. At least 1. */
int32_t system_get_core_count(void);

/* Gets the host memory, capped by the cgroup's limit. The page cache counts as free. */
bool system_get_memory(size_t *total_bytes, size_t *free_bytes, error_msg *err);

/* The lowest limits (INFINITY if none) over the cgroups listed in `membership`, a file in the
 * format of /proc/self/cgroup, and their ancestors. Supports cgroup v1 and v2. */
typedef struct {
    double cores, total_bytes, free_bytes;
} cgroup_limits;
cgroup_limits system_read_cgroup_limits(const char *membership, const char *mount);

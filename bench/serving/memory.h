/* memory.h: measures a server's memory use through /proc and NVML. */
#pragma once
#include <sys/types.h>

#include "bench/statistics.h"

typedef struct {
    pid_t pid; /* descendants are included; 0 if unknown */
    bool on_gpu;
    bool process_per_stage; /* if false, the RSS of all processes is summed */
    /* Each GPU's used memory before the server started, for drivers that list no processes. May be
     * empty. */
    real_vec baseline_mib;
} memory_monitor;

/* Call before starting the server. */
void memory_record_baseline(memory_monitor *monitor);
/* Replaces *mib with the server's VRAM on each GPU that it uses, or its RSS. Polls until two
 * consecutive readings agree within 1 MiB. *mib is empty if nothing can be read. */
void memory_read(const memory_monitor *monitor, real_vec *mib);

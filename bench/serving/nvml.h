/* nvml.h: GPU queries through NVML, which ships with the driver and is loaded on first use. Without
 * the library, the GPU count is 0. Not thread-safe. */
#pragma once
#include "base/mem.h"

constexpr int NVML_TEXT_BYTES = 96;

int32_t nvml_get_gpu_count(void);
void nvml_get_driver_version(char out[NVML_TEXT_BYTES]);
void nvml_get_gpu_name(int32_t gpu, char out[NVML_TEXT_BYTES]);
/* Returns the memory used by all processes, or NaN if the query fails. */
double nvml_get_used_mib(int32_t gpu);
/* Returns the memory used by `pids`, or 0 if the driver lists none of them, as in containers. */
double nvml_get_processes_mib(int32_t gpu, const int_vec *pids);

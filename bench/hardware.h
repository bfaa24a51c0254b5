/* hardware.h: describes the host, and measures a device's peak read bandwidth and FLOP/s. */
#pragma once
#include "base/json.h"

/* A field is NaN if it could not be measured. */
typedef struct {
    double read_bytes_per_s, flops_per_s;
} hardware_peaks;

/* Measures GPU `gpu` if `on_gpu`, otherwise `thread_count` CPU threads. Takes about half a second
 * and requires an idle machine. Returns NaNs after an interrupt. */
hardware_peaks hardware_measure_peaks(bool on_gpu, int32_t gpu, int32_t thread_count);
/* Returns a new JSON object with the CPU, memory, GPUs, operating system and `peaks`. */
cJSON *hardware_describe(const hardware_peaks *peaks);

/* kernels.h: times each backend operation of a model step, and compares it with its roofline. */
#pragma once
#include "base/json.h"
#include "engine/config.h"

/* Adds "machine", "kernels" and "notes" to `report`. Each row attends to `context_length` cached
 * tokens. options->thread_count must be set. After an interrupt, `report` has the batch shapes
 * already timed. */
bool kernels_run_benchmark(const engine_config *options, int32_t context_length, cJSON *report,
                           error_msg *err);

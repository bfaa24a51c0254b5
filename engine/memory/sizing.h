/* sizing.h: sizes the KV cache and each stage's allocations for one set of options. */
#pragma once
#include "engine/memory/types.h"

/* As memory_plan_compute, but without suggestions. */
bool sizing_compute_plan(const memory_plan_inputs *inputs, memory_plan *plan, error_msg *err);

/* The sum over all stages that use the same device as `stage`. */
stage_memory memory_plan_get_device_total(const engine_info *info, const stage_device *devices,
                                          int32_t stage);

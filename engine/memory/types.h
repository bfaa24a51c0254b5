/* types.h: the inputs and the result of memory planning. */
#pragma once
#include "engine/info.h"
#include "engine/scheduler.h"
#include "models/model.h"

typedef struct {
    /* Sizes and limits. The executor fills in the model and device names. */
    engine_info info;
    scheduler_config scheduler;
    backend_limits limits[ENGINE_MAX_STAGES];
    size_t budget_bytes[ENGINE_MAX_STAGES]; /* memory budget of each stage's device */
    int32_t max_kv_tokens;                  /* the largest KV cache that fits the budgets */
    bool fits;
    error_msg error; /* if !fits: the sizes, and each change of options that would fit */
    bool has_suggestion;
    engine_config suggestion; /* the options with the first such change; borrows their pointers */
} memory_plan;

typedef struct {
    backend_device device;
    int32_t owner; /* index of the first stage that uses this device's memory */
} stage_device;

typedef struct {
    const model_source *source;
    const engine_config *options;
    const backend_platform *platform;
    const stage_device *devices; /* one per stage */
} memory_plan_inputs;

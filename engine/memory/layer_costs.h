/* layer_costs.h: measures each layer's memory and latency to partition the model into stages. */
#pragma once
#include "engine/memory/types.h"

/* Sets ends[stage] to one past the last layer of each stage: from --pp-layers if given, otherwise
 * from the balanced partition that holds token_count tokens of KV. */
bool layer_costs_assign_stages(const memory_plan_inputs *inputs, const memory_plan *plan,
                               int32_t context_length, int64_t token_count, int32_t *ends,
                               error_msg *err);

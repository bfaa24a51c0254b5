/* footprint.h: a stage's backend limits, and its memory use apart from the weights. */
#pragma once
#include "engine/memory/types.h"

backend_limits footprint_get_backend_limits(const model_source *source,
                                            const scheduler_config *config, int32_t end_layer,
                                            int32_t max_seq_len);

/* The runtime, the workspace and the communicator; excludes recurrent state. */
size_t footprint_get_overhead_bytes(const memory_plan_inputs *inputs,
                                    const scheduler_config *config, int32_t end_layer,
                                    int32_t max_seq_len);

/* One slot of recurrent state for `layers`. */
size_t footprint_get_state_slot_bytes(const memory_plan_inputs *inputs,
                                      const scheduler_config *config, layer_range layers);

/* One token's KV, in the target and the draft model together. */
size_t footprint_get_kv_token_bytes(const model_bytes *sizes);

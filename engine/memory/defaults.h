/* defaults.h: resolves the options' defaults into a scheduler_config. */
#pragma once
#include "engine/memory/types.h"

/* False if an option is invalid for this model. Does not set page_count or state_count. */
bool defaults_init_scheduler_config(const model_source *source, const engine_config *options,
                                    const backend_defaults *defaults, scheduler_config *config,
                                    error_msg *err);

/* Sets the latency models' priors from the model's size and the device's memory bandwidth. */
void defaults_init_latency_priors(const model_source *source, const model_bytes *sizes,
                                  const backend_defaults *defaults, speculation_config *config);

/* For a hybrid (attention and recurrent) model: sets state_count, and the defaults of max_running
 * and tree_rows. Requires plan->budget_bytes. Recurrent state is large, so without --max-running it
 * gets at most a third of the memory that remains after the weights. A fifth of the slots are for
 * the prefix cache's state checkpoints. */
void defaults_init_state_slots(const memory_plan_inputs *inputs, const model_bytes *model_sizes,
                               memory_plan *plan);

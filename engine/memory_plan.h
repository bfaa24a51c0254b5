/* memory_plan.h: computes the memory that each device needs from the model's config and the
 * options. Start-up allocates exactly this amount, so serving cannot run out of device memory. */
#pragma once
#include "engine/memory/sizing.h"
#include "engine/memory/types.h"

/* Calls model_source_open with the draft model and the quantization that `options` request, and
 * checks that the model can be split into that many stages. */
bool memory_plan_open_model(model_source *source, const engine_config *options,
                            checkpoint_mode mode, error_msg *err);

/* `devices` has one entry per stage. Returns false only if the options or the checkpoint are
 * invalid; a plan that does not fit is returned with `fits` false. */
bool memory_plan_compute(const model_source *source, const engine_config *options,
                         const backend_platform *platform, const stage_device *devices,
                         memory_plan *out, error_msg *err);

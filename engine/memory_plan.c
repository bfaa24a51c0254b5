#include "engine/memory_plan.h"

#include "engine/memory/suggestions.h"

static bool check_stages(const engine_config *options, int32_t layer_count, error_msg *err) {
    int32_t stage_count = engine_config_get_stage_count(options), requested_layer_count = 0;
    for (size_t i = 0; i < options->stage_layers.n; i++)
        requested_layer_count += options->stage_layers.items[i];
    if (requested_layer_count && (int32_t)options->stage_layers.n != stage_count) {
        return error_set(err, "--pp-layers lists %zu stages, and --pp is %d",
                         options->stage_layers.n, stage_count);
    }
    if (requested_layer_count && requested_layer_count != layer_count) {
        return error_set(err, "--pp-layers adds up to %d, and the model has %d layers",
                         requested_layer_count, layer_count);
    }
    return stage_count <= MIN(layer_count, ENGINE_MAX_STAGES) ||
           error_set(err, "--pp %d is too many stages: a model of %d layers can have %d",
                     stage_count, layer_count, MIN(layer_count, ENGINE_MAX_STAGES));
}

bool memory_plan_open_model(model_source *source, const engine_config *options,
                            checkpoint_mode mode, error_msg *err) {
    static const weight_type TYPES[] = {[QUANTIZE_NONE] = WEIGHT_BF16,
                                        [QUANTIZE_Q8] = WEIGHT_Q8_0,
                                        [QUANTIZE_Q4] = WEIGHT_Q4_0,
                                        [QUANTIZE_FP8] = WEIGHT_FP8};
    const char *draft_path = options->speculate == SPECULATE_OFF ? nullptr : options->draft_path;
    if (!model_source_open(source, options->model_path, draft_path, mode, err)) return false;
    source->quantize_to = TYPES[options->quantize];
    source->quantize_draft = options->speculate != SPECULATE_CHAIN;
    source->kv_8bit = options->kv_8bit != 0;
    return check_stages(options, source->config.layer_count, err);
}

bool memory_plan_compute(const model_source *source, const engine_config *options,
                         const backend_platform *platform, const stage_device *devices,
                         memory_plan *out, error_msg *err) {
    memory_plan_inputs inputs = {source, options, platform, devices};
    if (!sizing_compute_plan(&inputs, out, err)) return false;
    if (!out->fits) suggestions_add_to_plan(&inputs, out);
    return true;
}

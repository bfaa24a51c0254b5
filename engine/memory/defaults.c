#include "engine/memory/defaults.h"

#include <assert.h>
#include <math.h>

#include "engine/memory/footprint.h"

/* The default tree size of a hybrid model. A state slot stores the inputs of every tree row, and
 * each branch recomputes the recurrence, so large trees cost both memory and time. */
constexpr int HYBRID_TREE_ROWS = 16;

bool defaults_init_scheduler_config(const model_source *source, const engine_config *options,
                                    const backend_defaults *defaults, scheduler_config *config,
                                    error_msg *err) {
    bool is_fixed_mode =
        options->speculate == SPECULATE_CHAIN || options->speculate == SPECULATE_TREE;
    if (is_fixed_mode && !source->draft.block_size) {
        return error_set(err, "--speculate chain and tree require --draft; auto works without one");
    }
    if (options->max_seq_len > source->config.max_positions) {
        return error_set(err, "--max-seq-len %d exceeds the model's context length of %d tokens",
                         options->max_seq_len, source->config.max_positions);
    }
    if (options->page_size & (options->page_size - 1)) {
        return error_set(err, "--page-size must be 16, 32, 64, 128 or 256");
    }
    int32_t stage_count = engine_config_get_stage_count(options);
    assert(stage_count >= 1 && stage_count <= ENGINE_MAX_STAGES);
    /* Pipeline parallelism uses smaller prefill chunks, so it needs less workspace. */
    int32_t default_rows = defaults->max_batch_tokens / (stage_count > 1 ? 2 : 1);
    *config = (scheduler_config){
        .page_size = get_or_default(options->page_size, 16),
        .max_batch_tokens =
            get_or_default(options->max_batch_tokens, MAX(default_rows, options->max_running)),
        .max_in_flight = stage_count,
        .fixed_cost_rows = defaults->fixed_cost_rows,
        .vocab_size = source->config.vocab_size,
        .mask_token = source->draft.placeholder_token,
        .prefix_cache = !options->no_prefix_cache,
        .speculation = {.mode = options->speculate,
                        .block_size = source->draft.block_size,
                        .tree_rows = get_or_default(options->tree_nodes, is_fixed_mode
                                                                             ? defaults->tree_rows
                                                                             : BATCH_MAX_TREE_ROWS),
                        .always_draft = options->always_draft,
                        .row_cost_fraction = defaults->row_cost_fraction},
    };
    config->max_running =
        MIN(get_or_default(options->max_running, defaults->max_running), config->max_batch_tokens);
    /* These modes verify a whole draft block for every running sequence. The draft pass has that
     * many rows in any mode, so the workspace is already large enough. */
    if (!options->max_batch_tokens &&
        (options->always_draft || options->speculate == SPECULATE_CHAIN)) {
        int32_t block_row_count = scheduler_get_max_sequences(config) *
                                  speculation_config_get_block_rows(&config->speculation);
        config->max_batch_tokens = MAX(config->max_batch_tokens, block_row_count);
    }
    return true;
}

void defaults_init_latency_priors(const model_source *source, const model_bytes *sizes,
                                  const backend_defaults *defaults, speculation_config *config) {
    double lm_head_bytes = (double)source->config.vocab_size * source->config.hidden_size * 2;
    config->verify_s = (double)sizes->read_per_step / defaults->bytes_per_s;
    config->draft_s = ((double)sizes->draft + lm_head_bytes / 2) / defaults->bytes_per_s;
    config->expert_selection_probability =
        source->config.active_expert_count / fmax(source->config.expert_count, 1);
    config->expert_cost_fraction = config->expert_selection_probability * (double)sizes->experts /
                                   (double)sizes->read_per_step;
    config->kv_token_cost_fraction = (double)sizes->kv_per_token / (double)sizes->read_per_step;
}

void defaults_init_state_slots(const memory_plan_inputs *inputs, const model_bytes *model_sizes,
                               memory_plan *plan) {
    scheduler_config *config = &plan->scheduler;
    const engine_config *options = inputs->options;
    if (!config_count_recurrent_layers(&inputs->source->config, 0,
                                       inputs->source->config.layer_count))
        return;
    if (!options->tree_nodes)
        config->speculation.tree_rows = options->speculate == SPECULATE_OFF ? 1 : HYBRID_TREE_ROWS;
    double available_bytes = -(double)(model_sizes->weights + model_sizes->draft);
    for (int32_t i = 0; i < config->max_in_flight; i++) {
        if (inputs->devices[i].owner == i) available_bytes += (double)plan->budget_bytes[i];
    }
    double slot_bytes = (double)footprint_get_state_slot_bytes(
        inputs, config, (layer_range){0, inputs->source->config.layer_count});
    double running_count =
        0.8 * fmin(available_bytes / 3, inputs->platform->defaults.state_bytes) / slot_bytes;
    if (!options->max_running)
        config->max_running = (int32_t)fmax(1, fmin(running_count, config->max_running));
    plan->info.max_running = config->max_running;
    config->state_count =
        config->max_running + (config->prefix_cache ? MAX(config->max_running / 4, 2) : 0);
}

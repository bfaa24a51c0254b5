#include "engine/memory/suggestions.h"

#include <stdio.h>

#include "engine/memory/sizing.h"

/* Unless the user set a size, a suggestion must allow at least this context length. */
constexpr int MIN_SUGGESTED_CONTEXT = 4096;

/* If the plan for `changed` fits, appends `flags`, the command-line form of the change, to
 * plan->error and returns true. */
static bool try_suggestion(const memory_plan_inputs *changed, const char *flags,
                           memory_plan *plan) {
    const engine_config *options = changed->options;
    bool has_explicit_size = options->max_seq_len || options->max_total_tokens || options->kv_bytes;
    int32_t min_context_length =
        has_explicit_size ? 1 : MIN(MIN_SUGGESTED_CONTEXT, changed->source->config.max_positions);
    memory_plan *candidate = mem_alloc(1, sizeof *candidate);
    error_msg ignored;
    bool fits = sizing_compute_plan(changed, candidate, &ignored) && candidate->fits &&
                candidate->info.max_seq_len >= min_context_length;
    free(candidate);
    if (!fits) return false;
    error_format(&plan->error, "%s%s %s", plan->error.text,
                 plan->has_suggestion ? ", or with" : "; it would fit with", flags);
    if (!plan->has_suggestion) plan->suggestion = *options;
    plan->has_suggestion = true;
    return true;
}

static void suggest_smaller_kv_cache(memory_plan_inputs inputs, memory_plan *plan) {
    engine_config options = *inputs.options;
    inputs.options = &options;
    int32_t token_count = MIN(plan->max_kv_tokens, plan->info.max_total_tokens);
    if (!token_count) return;
    bytes flags = {};
    if (plan->info.max_total_tokens > token_count) {
        bytes_printf(&flags, " --max-total-tokens %d", options.max_total_tokens = token_count);
    }
    if (options.max_seq_len > token_count)
        bytes_printf(&flags, " --max-seq-len %d", options.max_seq_len = token_count);
    if (flags.n) try_suggestion(&inputs, flags.data + 1, plan);
    bytes_free(&flags);
}

static void suggest_more_stages(memory_plan_inputs inputs, memory_plan *plan) {
    if (!inputs.platform->is_accelerator || inputs.options->stage_layers.n) return;
    engine_config options = *inputs.options;
    stage_device devices[ENGINE_MAX_STAGES] = {};
    int32_t max_stage_count = MIN(inputs.source->config.layer_count, ENGINE_MAX_STAGES);
    for (int32_t i = 0; i < max_stage_count; i++)
        devices[i] = (stage_device){inputs.devices[0].device, i};
    inputs.options = &options;
    inputs.devices = devices;
    for (options.stage_count = plan->info.stage_count + 1; options.stage_count <= max_stage_count;
         options.stage_count++) {
        char flags[32];
        snprintf(flags, sizeof flags, "--pp %d", options.stage_count);
        if (try_suggestion(&inputs, flags, plan)) return;
    }
}

static void suggest_quantization(memory_plan_inputs inputs, memory_plan *plan) {
    model_source source = *inputs.source;
    inputs.source = &source;
    engine_config options = *inputs.options;
    inputs.options = &options;
    bool is_unquantized = options.quantize == QUANTIZE_NONE;
    options.quantize = QUANTIZE_Q8;
    source.quantize_to = WEIGHT_Q8_0;
    if (is_unquantized && try_suggestion(&inputs, "--quantize q8", plan)) return;
    options.quantize = QUANTIZE_Q4;
    source.quantize_to = WEIGHT_Q4_0;
    try_suggestion(&inputs, "--quantize q4", plan);
}

void suggestions_add_to_plan(const memory_plan_inputs *inputs, memory_plan *plan) {
    suggest_smaller_kv_cache(*inputs, plan);
    suggest_more_stages(*inputs, plan);
    suggest_quantization(*inputs, plan);
}

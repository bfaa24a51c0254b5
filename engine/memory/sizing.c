#include "engine/memory/sizing.h"

#include <math.h>
#include <stdio.h>

#include "engine/memory/defaults.h"
#include "engine/memory/footprint.h"
#include "engine/memory/layer_costs.h"

#define GIB(length) ((double)(length) / (1 << 30))

static size_t get_budget_bytes(const engine_config *options, const backend_defaults *defaults,
                               const backend_device *device) {
    double fraction = options->mem_fraction > 0 ? options->mem_fraction : defaults->mem_fraction;
    if (options->max_total_tokens || options->kv_bytes) fraction = 1;
    double worker_bytes =
        fraction * (double)device->total_bytes / get_or_default(options->workers_per_gpu, 1);
    return MIN((size_t)worker_bytes, device->free_bytes);
}

/* The size of the KV cache in tokens. An explicit --max-total-tokens or kv_bytes is not limited to
 * max_kv_tokens, the most that fit the memory budget. */
static int64_t get_kv_token_count(const engine_config *options, const backend_defaults *defaults,
                                  int32_t context_length, int32_t max_running, size_t token_bytes,
                                  int64_t max_kv_tokens) {
    int64_t token_count = INT32_MAX / 2;
    if (options->max_total_tokens) token_count = MIN(token_count, options->max_total_tokens);
    if (options->kv_bytes) token_count = MIN(token_count, options->kv_bytes / (int64_t)token_bytes);
    if (options->max_total_tokens || options->kv_bytes) return token_count;
    if (options->mem_fraction == 0)
        token_count = MIN(token_count, MAX(context_length, defaults->max_kv_tokens));
    /* Enough for max_running sequences at full length, doubled for the prefix cache. */
    token_count = MIN(token_count, 2 * (int64_t)max_running * (context_length + 256));
    return MIN(token_count, max_kv_tokens);
}

stage_memory memory_plan_get_device_total(const engine_info *info, const stage_device *devices,
                                          int32_t stage) {
    stage_memory sum = {};
    for (int32_t i = 0; i < info->stage_count; i++) {
        if (devices[i].owner != devices[stage].owner) continue;
        sum.weights_bytes += info->stages[i].weights_bytes;
        sum.draft_bytes += info->stages[i].draft_bytes;
        sum.kv_bytes += info->stages[i].kv_bytes;
        sum.overhead_bytes += info->stages[i].overhead_bytes;
    }
    return sum;
}

/* Sets plan->max_kv_tokens and returns the stage that limits it. On entry, each stage's kv_bytes
 * must be its size for one token. */
static int32_t find_limiting_stage(const memory_plan_inputs *inputs, memory_plan *plan) {
    int32_t limiting_stage = 0;
    double min_token_count = INFINITY;
    for (int32_t i = 0; i < plan->info.stage_count; i++) {
        stage_memory sum = memory_plan_get_device_total(&plan->info, inputs->devices, i);
        double fixed_bytes = (double)(stage_memory_get_total_bytes(&sum) - sum.kv_bytes);
        double token_count =
            ((double)plan->budget_bytes[i] - fixed_bytes) / (double)MAX(sum.kv_bytes, 1);
        if (token_count < min_token_count) limiting_stage = i;
        min_token_count = fmin(min_token_count, token_count);
    }
    plan->max_kv_tokens = (int32_t)fmax(0, fmin(min_token_count, 1 << 30));
    plan->max_kv_tokens -= plan->max_kv_tokens % plan->info.page_size;
    return limiting_stage;
}

static void check_fit(const memory_plan_inputs *inputs, memory_plan *plan, int32_t limiting_stage) {
    stage_memory sum = memory_plan_get_device_total(&plan->info, inputs->devices, limiting_stage);
    int32_t token_count = plan->info.max_total_tokens, max_seq_len = inputs->options->max_seq_len;
    char budget_text[96];
    int length = snprintf(budget_text, sizeof budget_text, "the %.2f GiB available",
                          GIB(plan->budget_bytes[limiting_stage]));
    if (inputs->devices[plan->info.stage_count - 1].owner) {
        snprintf(budget_text + length, sizeof budget_text - (size_t)length, " to stage %d",
                 limiting_stage);
    }
    if (!plan->max_kv_tokens) {
        error_format(&plan->error,
                     "the model does not fit: weights %.2f GiB, draft %.2f GiB and overhead %.2f "
                     "GiB leave no KV cache in %s",
                     GIB(sum.weights_bytes), GIB(sum.draft_bytes), GIB(sum.overhead_bytes),
                     budget_text);
    } else if (token_count > plan->max_kv_tokens) {
        error_format(
            &plan->error,
            "a KV cache of %d tokens (%.2f GiB) does not fit beside the model's %.2f GiB in %s",
            token_count, GIB(sum.kv_bytes), GIB(stage_memory_get_total_bytes(&sum) - sum.kv_bytes),
            budget_text);
    } else if (token_count < MAX(max_seq_len, 1)) {
        error_format(
            &plan->error, "the KV cache holds %d tokens (%.2f GiB of %s), and one request needs %d",
            token_count, GIB(sum.kv_bytes), budget_text, MAX(max_seq_len, plan->info.page_size));
    } else {
        plan->fits = true;
    }
}

bool sizing_compute_plan(const memory_plan_inputs *inputs, memory_plan *plan, error_msg *err) {
    const model_source *source = inputs->source;
    const engine_config *options = inputs->options;
    const backend_defaults *defaults = &inputs->platform->defaults;
    *plan = (memory_plan){};
    scheduler_config *config = &plan->scheduler;
    model_bytes model_sizes;
    if (!defaults_init_scheduler_config(source, options, defaults, config, err) ||
        !model_measure(source, (layer_range){0, source->config.layer_count}, inputs->platform,
                       &model_sizes, err)) {
        return false;
    }
    defaults_init_latency_priors(source, &model_sizes, defaults, &config->speculation);
    engine_info *info = &plan->info;
    *info = (engine_info){.has_draft = source->draft.block_size > 0,
                          .vocab_size = config->vocab_size,
                          .max_running = config->max_running,
                          .max_batch_tokens = config->max_batch_tokens,
                          .page_size = config->page_size,
                          .step_weight_bytes = model_sizes.read_per_step,
                          .kv_bytes_per_token = footprint_get_kv_token_bytes(&model_sizes),
                          .stage_count = config->max_in_flight};
    for (int32_t i = 0; i < info->stage_count; i++) {
        plan->budget_bytes[i] =
            get_budget_bytes(options, defaults, &inputs->devices[inputs->devices[i].owner].device);
    }
    defaults_init_state_slots(inputs, &model_sizes, plan);

    /* The workspace grows slightly with the context length, so size the KV cache against the
     * workspace of the longest context. */
    int32_t context_length = get_or_default(options->max_seq_len, source->config.max_positions);
    int32_t single_sequence_tokens = ROUND_UP(context_length, config->page_size),
            ends[ENGINE_MAX_STAGES] = {};
    config->page_count = single_sequence_tokens / config->page_size + 8;
    int64_t required_token_count =
        get_kv_token_count(options, defaults, context_length, config->max_running,
                           info->kv_bytes_per_token, single_sequence_tokens);
    if (!layer_costs_assign_stages(inputs, plan, context_length,
                                   ROUND_UP(required_token_count, config->page_size), ends, err))
        return false;
    for (int32_t i = 0; i < info->stage_count; i++) {
        layer_range layers = {i ? ends[i - 1] : 0, ends[i]};
        model_bytes stage_sizes = model_sizes;
        if (info->stage_count > 1 &&
            !model_measure(source, layers, inputs->platform, &stage_sizes, err))
            return false;
        info->stages[i] =
            (stage_memory){.first_layer = layers.first,
                           .end_layer = layers.end,
                           .weights_bytes = stage_sizes.weights,
                           .draft_bytes = stage_sizes.draft,
                           .kv_bytes = footprint_get_kv_token_bytes(&stage_sizes),
                           .state_bytes = (size_t)config->state_count *
                                          footprint_get_state_slot_bytes(inputs, config, layers)};
        info->stages[i].overhead_bytes =
            footprint_get_overhead_bytes(inputs, config, layers.end, context_length) +
            info->stages[i].state_bytes;
    }
    int32_t limiting_stage = find_limiting_stage(inputs, plan);

    int64_t token_count = get_kv_token_count(options, defaults, context_length, config->max_running,
                                             info->kv_bytes_per_token, plan->max_kv_tokens);
    /* Round up to whole pages if the size is --max-total-tokens or the context length, so that the
     * cache holds at least that many tokens. */
    bool should_round_up =
        token_count == options->max_total_tokens || token_count == context_length;
    config->page_count = (int32_t)((token_count + (should_round_up ? config->page_size - 1 : 0)) /
                                   config->page_size);
    info->max_total_tokens = config->page_count * config->page_size;
    info->max_seq_len = MIN(context_length, info->max_total_tokens);
    for (int32_t i = 0; i < info->stage_count; i++) {
        plan->limits[i] = footprint_get_backend_limits(source, config, ends[i], info->max_seq_len);
        info->stages[i].kv_bytes *= (size_t)info->max_total_tokens;
        info->stages[i].overhead_bytes =
            footprint_get_overhead_bytes(inputs, config, ends[i], info->max_seq_len) +
            info->stages[i].state_bytes;
    }
    check_fit(inputs, plan, limiting_stage);
    return true;
}

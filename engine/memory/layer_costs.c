#include "engine/memory/layer_costs.h"

#include <math.h>

#include <assert.h>

#include "engine/distributed/partition.h"
#include "engine/memory/footprint.h"

/* Latency is modelled as proportional to the bytes read. Prefill rows skip the LM head and the
 * draft model. */
static bool measure_layer_costs(const memory_plan_inputs *inputs, const scheduler_config *config,
                                layer_cost *costs, error_msg *err) {
    int32_t last_layer = inputs->source->config.layer_count - 1;
    assert(last_layer >= 1); /* There are at least two stages, each with a layer. */
    model_bytes sizes = {};
    for (int32_t i = 0; i <= last_layer; i++) {
        if (!model_measure(inputs->source, (layer_range){i, i + 1}, inputs->platform, &sizes, err))
            return false;
        size_t state_bytes =
            (size_t)config->state_count *
            footprint_get_state_slot_bytes(inputs, config, (layer_range){i, i + 1});
        costs[i] =
            (layer_cost){(double)(sizes.weights + sizes.draft + state_bytes),
                         (double)footprint_get_kv_token_bytes(&sizes),
                         (double)(sizes.read_per_step + sizes.draft), (double)sizes.read_per_step};
    }
    costs[last_layer].prefill_time = costs[last_layer - 1].prefill_time;
    if (sizes.draft_shares_lm_head) {
        costs[last_layer].decode_time +=
            (double)sizes.read_per_step - costs[last_layer].prefill_time;
    }
    return true;
}

bool layer_costs_assign_stages(const memory_plan_inputs *inputs, const memory_plan *plan,
                               int32_t context_length, int64_t token_count, int32_t *ends,
                               error_msg *err) {
    int32_t layer_count = inputs->source->config.layer_count, stage_count = plan->info.stage_count;
    const int_vec *requested = &inputs->options->stage_layers;
    ends[0] = layer_count;
    for (size_t i = 0; i < requested->n; i++) ends[i] = (i ? ends[i - 1] : 0) + requested->items[i];
    if (stage_count == 1 || requested->n) return true;

    double available_bytes[ENGINE_MAX_STAGES];
    for (int32_t i = 0; i < stage_count; i++) {
        int32_t colocated_count = 0, end = i + 1 < stage_count ? 0 : layer_count;
        for (int32_t j = 0; j < stage_count; j++) {
            colocated_count += inputs->devices[j].owner == inputs->devices[i].owner;
        }
        /* If all stages share one device, every partition needs the same memory. */
        available_bytes[i] = colocated_count == stage_count
                                 ? INFINITY
                                 : (double)plan->budget_bytes[i] / colocated_count -
                                       (double)footprint_get_overhead_bytes(
                                           inputs, &plan->scheduler, end, context_length);
    }
    layer_cost costs[CONFIG_MAX_LAYERS];
    if (!measure_layer_costs(inputs, &plan->scheduler, costs, err)) return false;
    partition_layers(
        &(partition_problem){costs, layer_count, stage_count, available_bytes, (double)token_count},
        ends);
    return true;
}

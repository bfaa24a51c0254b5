#include "engine/memory/footprint.h"

backend_limits footprint_get_backend_limits(const model_source *source,
                                            const scheduler_config *config, int32_t end_layer,
                                            int32_t max_seq_len) {
    backend_limits limits = model_source_get_limits(source, end_layer);
    int32_t block_size = config->speculation.block_size;
    limits.max_sequences = scheduler_get_max_sequences(config);
    /* Every stage receives the whole batch, including its draft blocks. */
    limits.max_rows = MAX(config->max_batch_tokens, limits.max_sequences * block_size);
    limits.max_kv_length = max_seq_len + BATCH_MAX_TREE_ROWS + block_size;
    limits.max_batch_bytes = scheduler_get_max_batch_bytes(config, max_seq_len);
    limits.state_count = config->state_count;
    limits.state_tree_rows =
        MAX(config->speculation.tree_rows, speculation_config_get_block_rows(&config->speculation));
    limits.page_count = config->page_count;
    limits.page_size = config->page_size;
    return limits;
}

size_t footprint_get_overhead_bytes(const memory_plan_inputs *inputs,
                                    const scheduler_config *config, int32_t end_layer,
                                    int32_t max_seq_len) {
    backend_limits limits =
        footprint_get_backend_limits(inputs->source, config, end_layer, max_seq_len);
    return inputs->platform->runtime_bytes + inputs->platform->get_workspace_bytes(&limits) +
           (config->max_in_flight > 1 ? inputs->platform->communicator_bytes : 0);
}

size_t footprint_get_state_slot_bytes(const memory_plan_inputs *inputs,
                                      const scheduler_config *config, layer_range layers) {
    backend_limits limits = footprint_get_backend_limits(inputs->source, config, layers.end, 0);
    size_t layer_count =
        (size_t)config_count_recurrent_layers(&inputs->source->config, layers.first, layers.end);
    return layer_count ? layer_count * inputs->platform->get_state_slot_bytes(&limits) : 0;
}

size_t footprint_get_kv_token_bytes(const model_bytes *sizes) {
    return sizes->kv_per_token + sizes->draft_kv_per_token;
}

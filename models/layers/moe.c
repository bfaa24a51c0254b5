#include "models/layers/moe.h"

#include <stdio.h>

#include "base/mem.h"
#include "models/layers/mlp.h"

static bool find_sparse_layers(const cJSON *json, model_config *c, error_msg *err) {
    int32_t step = 1;
    if (!json_read_int(json, "decoder_sparse_step", 1, INT32_MAX, &step, err)) return false;
    for (int32_t i = 0; i < c->layer_count; i++) c->is_moe_layer[i] = (i + 1) % step == 0;
    const cJSON *item, *dense = json_get(json, "mlp_only_layers");
    bool ok = !dense || cJSON_IsArray(dense);
    cJSON_ArrayForEach (item, dense) {
        int64_t layer;
        ok = ok && json_as_int(item, 0, CONFIG_MAX_LAYERS - 1, &layer);
        if (ok) c->is_moe_layer[layer] = false;
    }
    if (!ok) return error_set(err, "mlp_only_layers must be a list of layer indices");
    for (int32_t i = 0; i < c->layer_count; i++) {
        if (!c->is_moe_layer[i] && !c->intermediate_size)
            return error_set(err, "intermediate_size is missing");
    }
    return true;
}

bool moe_read_config(const cJSON *json, model_config *c, error_msg *err) {
    /* transformers 5 saves num_experts as num_local_experts. */
    const char *count_key =
        json_get(json, "num_local_experts") ? "num_local_experts" : "num_experts";
    if (!config_require_int(json, count_key, BACKEND_MAX_EXPERTS, &c->expert_count, err) ||
        !config_require_int(json, "num_experts_per_tok",
                            MIN(c->expert_count, BACKEND_MAX_ACTIVE_EXPERTS),
                            &c->active_expert_count, err) ||
        !config_require_int(json, "moe_intermediate_size", 1 << 16, &c->expert_size, err) ||
        !json_read_bool(json, "norm_topk_prob", &c->renormalizes_routing_weights, err)) {
        return false;
    }
    if (c->expert_size % 32 || c->shared_expert_size % 32) {
        return error_set(err, "moe_intermediate_size and any shared_expert_intermediate_size must "
                              "be multiples of 32");
    }
    return find_sparse_layers(json, c, err);
}

/* A GGUF file may have a fused gate_up_proj together with a down_proj per expert. */
static mlp_weights load_expert(weight_loader *loader, const model_config *c, int32_t index) {
    static const char GATE_UP[] = "mlp.experts.gate_up_proj", DOWN[] = "mlp.experts.down_proj";
    int32_t size = c->expert_size, hidden = c->hidden_size, expert_count = c->expert_count;
    char module[32];
    snprintf(module, sizeof module, "mlp.experts.%d", index);
    if (!weight_loader_has_tensor(loader, GATE_UP)) return mlp_load(loader, module, size, hidden);
    mlp_weights w;
    w.gate = weight_loader_load_rows(loader, GATE_UP, expert_count * 2 * size, hidden,
                                     2 * index * size, size);
    w.up = weight_loader_load_rows(loader, GATE_UP, expert_count * 2 * size, hidden,
                                   (2 * index + 1) * size, size);
    w.down = weight_loader_has_tensor(loader, DOWN)
                 ? weight_loader_load_rows(loader, DOWN, expert_count * hidden, size,
                                           index * hidden, hidden)
                 : mlp_load_projection(loader, module, "down", hidden, size);
    return w;
}

moe_op moe_load(weight_loader *loader, const model_config *c) {
    moe_op op = {.active_expert_count = c->active_expert_count,
                 .renormalizes = c->renormalizes_routing_weights};
    op.router = weight_loader_load_matrix_min_q8(loader, "mlp.gate.weight", c->expert_count,
                                                 c->hidden_size);
    mlp_weights *experts = mem_alloc((size_t)c->expert_count, sizeof *experts);
    size_t initial_bytes = loader->byte_count;
    for (int32_t index = 0; index < c->expert_count; index++)
        experts[index] = load_expert(loader, c, index);
    loader->expert_bytes += loader->byte_count - initial_bytes;
    op.experts = weight_loader_create_experts(loader, experts, c->expert_count);
    free(experts);
    if (!c->shared_expert_size) return op;
    mlp_weights shared =
        mlp_load(loader, "mlp.shared_expert", c->shared_expert_size, c->hidden_size);
    op.shared = weight_loader_create_experts(loader, &shared, 1);
    op.shared_gate = weight_loader_load_matrix_min_q8(loader, "mlp.shared_expert_gate.weight", 1,
                                                      c->hidden_size);
    return op;
}

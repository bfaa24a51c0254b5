/* gated_delta_net.h: Gated DeltaNet, the linear attention sublayer of a hybrid model. */
#pragma once
#include "models/config.h"
#include "models/weight_loader.h"

typedef struct {
    delta_net_op op;
    const backend_matrix *output_projection;
} delta_net_layer;

/* The keys that delta_net_read_config reads, for config_read's model_keys. */
#define DELTA_NET_KEYS                                                                             \
    "layer_types full_attention_interval linear_conv_kernel_dim linear_key_head_dim "              \
    "linear_value_head_dim linear_num_key_heads linear_num_value_heads "

/* Call after config_read. */
bool delta_net_read_config(const cJSON *json, model_config *config, error_msg *err);
/* Loads one layer from under the loader's prefix. It uses layer state_layer of `states`. */
delta_net_layer delta_net_load(weight_loader *loader, const model_config *c,
                               backend_recurrent_state *states, int32_t state_layer);
void delta_net_forward(compute_backend *backend, const delta_net_layer *layer, backend_input input,
                       backend_output output);

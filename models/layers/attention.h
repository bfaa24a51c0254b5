/* attention.h: the self-attention sublayer, with grouped queries, RoPE and a paged KV cache. */
#pragma once
#include "models/config.h"
#include "models/weight_loader.h"

typedef struct {
    qkv_op qkv;
    attention_op attention;
    const backend_matrix *output_gate; /* or nullptr */
    const backend_matrix *output_projection;
    /* The target's last layer: rows without an output need only their K and V. */
    bool is_last_layer;
} attention_layer;

/* Creates the state that a stack's attention layers share: shapes, RoPE frequencies, a causal mask,
 * and a KV cache of layer_count layers. */
attention_layer attention_create_shared(weight_loader *loader, const model_config *c,
                                        int32_t layer_count);
/* Loads one layer's weights from under the loader's prefix. It uses layer kv_layer of the cache. */
attention_layer attention_load(weight_loader *loader, const model_config *c,
                               const attention_layer *shared, int32_t kv_layer);

void attention_forward(compute_backend *backend, batch_pass pass, const attention_layer *layer,
                       backend_input input, backend_output output);

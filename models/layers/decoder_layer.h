/* decoder_layer.h: the pre-norm decoder layer that targets and drafts share. */
#pragma once
#include "models/buffers.h"
#include "models/layers/attention.h"
#include "models/layers/gated_delta_net.h"

typedef struct {
    rms_norm input_norm, post_attention_norm;
    bool is_recurrent, is_moe;
    attention_layer attention; /* unless is_recurrent */
    delta_net_layer delta_net;
    mlp_weights mlp; /* unless is_moe */
    moe_op moe;
    void *family_weights; /* from model_family.load_layer, or nullptr */
} decoder_layer;

/* The state that a range of consecutive layers shares: the KV cache and the recurrent state. */
typedef struct {
    int32_t first_layer;
    attention_layer attention;
    backend_recurrent_state *states;
} layer_stack;

/* Raises `limits` to the values that layers of this config require. */
void layer_extend_limits(const model_config *c, backend_limits *limits);

layer_stack layer_create_stack(weight_loader *loader, const model_config *c, int32_t first_layer,
                               int32_t end_layer);
/* Loads layer `index` of the model from under the loader's prefix. */
decoder_layer layer_load(weight_loader *loader, const model_config *c, const layer_stack *stack,
                         int32_t index);

/* Runs the layer on BUFFER_HIDDEN. `next_norm` is the RMSNorm that reads the result. */
void layer_forward(compute_backend *backend, batch_pass pass, const decoder_layer *layer,
                   const rms_norm *next_norm);

/* The two sublayers, for families and drafts that connect them differently. */
void layer_forward_attention(compute_backend *backend, batch_pass pass, const decoder_layer *layer,
                             backend_input input, backend_output output);
void layer_forward_mlp(compute_backend *backend, batch_pass pass, const decoder_layer *layer,
                       backend_input input, backend_output output);

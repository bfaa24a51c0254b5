#include "models/layers/attention.h"

#include <math.h>

#include "models/buffers.h"
#include "models/layers/gated_attention.h"

attention_layer attention_create_shared(weight_loader *loader, const model_config *c,
                                        int32_t layer_count) {
    attention_layer shared = {.qkv = {.rope_scale = c->rope.scale}};
    shared.qkv.rope_frequencies =
        weight_loader_create_vector(loader, c->rope.frequencies, c->head_dim / 2);
    shared.qkv.kv = (backend_kv_layer){
        weight_loader_create_kv_cache(loader, layer_count, c->kv_head_count, c->head_dim),
        .head_count = c->kv_head_count, .head_dim = c->head_dim};
    shared.attention = (attention_op){shared.qkv.kv, c->head_count,
                                      .scale = 1 / sqrtf((float)c->head_dim), .is_causal = true};
    return shared;
}

static void load_queries_and_keys(weight_loader *loader, const model_config *c, qkv_op *op) {
    int32_t hidden = c->hidden_size;
    int32_t q_size = c->head_count * c->head_dim, kv_size = c->kv_head_count * c->head_dim;
    op->q = weight_loader_load_matrix(loader, "self_attn.q_proj.weight", q_size, hidden);
    op->k = weight_loader_load_matrix(loader, "self_attn.k_proj.weight", kv_size, hidden);
    if (c->has_qkv_bias) {
        op->q_bias = weight_loader_load_vector(loader, "self_attn.q_proj.bias", 1, q_size);
        op->k_bias = weight_loader_load_vector(loader, "self_attn.k_proj.bias", 1, kv_size);
    }
    if (c->has_qk_norm) {
        op->q_norm = weight_loader_load_norm(loader, "self_attn.q_norm.weight", c->head_dim,
                                             c->norm_epsilon);
        op->k_norm = weight_loader_load_norm(loader, "self_attn.k_norm.weight", c->head_dim,
                                             c->norm_epsilon);
    }
    /* Older checkpoints store inv_freq; transformers ignores it and uses the config. */
    const char *inv_freq_name = "self_attn.rotary_emb.inv_freq";
    if (weight_loader_has_tensor(loader, inv_freq_name)) {
        weight_loader_get_view(loader, inv_freq_name, 1, c->head_dim / 2, &(weight_view){});
    }
}

attention_layer attention_load(weight_loader *loader, const model_config *c,
                               const attention_layer *shared, int32_t kv_layer) {
    int32_t kv_size = c->kv_head_count * c->head_dim;
    attention_layer layer = *shared;
    layer.qkv.kv.layer = layer.attention.kv.layer = kv_layer;
    if (c->has_attention_gate) {
        layer.output_gate = gated_attention_load(loader, c, &layer.qkv);
    } else {
        load_queries_and_keys(loader, c, &layer.qkv);
    }
    layer.qkv.v =
        weight_loader_load_matrix(loader, "self_attn.v_proj.weight", kv_size, c->hidden_size);
    if (c->has_qkv_bias)
        layer.qkv.v_bias = weight_loader_load_vector(loader, "self_attn.v_proj.bias", 1, kv_size);
    layer.output_projection = weight_loader_load_matrix(
        loader, "self_attn.o_proj.weight", c->hidden_size, c->head_count * c->head_dim);
    return layer;
}

void attention_forward(compute_backend *backend, batch_pass pass, const attention_layer *layer,
                       backend_input input, backend_output output) {
    backend->qkv_rope(backend, pass, input, &layer->qkv, BUFFER_QUERY);
    if (layer->is_last_layer && backend->gather_output_rows) {
        const backend_buffer live[] = {BUFFER_QUERY, BUFFER_HIDDEN, input.buffer};
        backend->gather_output_rows(backend, live, input.buffer == BUFFER_HIDDEN ? 2 : 3);
    }
    backend->attention(backend, pass, BUFFER_QUERY, &layer->attention, BUFFER_ATTENTION_OUTPUT);
    if (layer->output_gate)
        backend->output_gate(backend, pass, input, layer->output_gate, BUFFER_ATTENTION_OUTPUT);
    backend->linear(backend, pass, (backend_input){BUFFER_ATTENTION_OUTPUT},
                    layer->output_projection, output);
}

#include "models/layers/decoder_layer.h"

#include "base/mem.h"
#include "models/layers/mlp.h"
#include "models/layers/moe.h"

void layer_forward(compute_backend *backend, batch_pass pass, const decoder_layer *layer,
                   const rms_norm *next_norm) {
    /* hidden += attention(input_norm(hidden)) */
    backend_input normed = {BUFFER_HIDDEN, layer->input_norm};
    backend_output residual = {BUFFER_HIDDEN, OUTPUT_ADD, &layer->post_attention_norm};
    layer_forward_attention(backend, pass, layer, normed, residual);

    /* hidden += mlp(post_attention_norm(hidden)) */
    normed = (backend_input){BUFFER_HIDDEN, layer->post_attention_norm};
    residual = (backend_output){BUFFER_HIDDEN, OUTPUT_ADD, next_norm};
    layer_forward_mlp(backend, pass, layer, normed, residual);
}

void layer_forward_attention(compute_backend *backend, batch_pass pass, const decoder_layer *layer,
                             backend_input input, backend_output output) {
    if (layer->is_recurrent) {
        delta_net_forward(backend, &layer->delta_net, input, output);
    } else {
        attention_forward(backend, pass, &layer->attention, input, output);
    }
}

void layer_forward_mlp(compute_backend *backend, batch_pass pass, const decoder_layer *layer,
                       backend_input input, backend_output output) {
    if (layer->is_moe) {
        backend->moe(backend, pass, input, &layer->moe, output);
    } else {
        backend->gated_mlp(backend, pass, input, &layer->mlp, output);
    }
}

layer_stack layer_create_stack(weight_loader *loader, const model_config *c, int32_t first_layer,
                               int32_t end_layer) {
    int32_t recurrent_count = config_count_recurrent_layers(c, first_layer, end_layer);
    layer_stack stack = {first_layer};
    stack.attention = attention_create_shared(loader, c, end_layer - first_layer - recurrent_count);
    stack.states = weight_loader_create_recurrent_state(loader, recurrent_count);
    return stack;
}

decoder_layer layer_load(weight_loader *loader, const model_config *c, const layer_stack *stack,
                         int32_t index) {
    int32_t hidden = c->hidden_size;
    int32_t state_layer = config_count_recurrent_layers(c, stack->first_layer, index);
    int32_t kv_layer = index - stack->first_layer - state_layer;
    decoder_layer layer = {.is_recurrent = c->is_recurrent[index],
                           .is_moe = c->is_moe_layer[index]};
    layer.input_norm =
        weight_loader_load_norm(loader, "input_layernorm.weight", hidden, c->norm_epsilon);
    if (layer.is_recurrent) {
        layer.delta_net = delta_net_load(loader, c, stack->states, state_layer);
    } else {
        layer.attention = attention_load(loader, c, &stack->attention, kv_layer);
    }
    layer.post_attention_norm =
        weight_loader_load_norm(loader, "post_attention_layernorm.weight", hidden, c->norm_epsilon);
    if (layer.is_moe) {
        layer.moe = moe_load(loader, c);
    } else {
        layer.mlp = mlp_load(loader, "mlp", c->intermediate_size, hidden);
    }
    return layer;
}

void layer_extend_limits(const model_config *c, backend_limits *limits) {
    limits->intermediate_size = MAX(limits->intermediate_size, c->intermediate_size);
    limits->expert_count = MAX(limits->expert_count, c->expert_count);
    limits->active_expert_count = MAX(limits->active_expert_count, c->active_expert_count);
    limits->expert_size = MAX(limits->expert_size, MAX(c->expert_size, c->shared_expert_size));
    limits->q_size = MAX(limits->q_size, c->head_count * c->head_dim);
    limits->q_size = MAX(limits->q_size, c->delta_value_heads * DELTA_HEAD_DIM);
    limits->kv_size = MAX(limits->kv_size, c->kv_head_count * c->head_dim);
    limits->has_output_gate |= c->has_attention_gate;
}

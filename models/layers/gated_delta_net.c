#include "models/layers/gated_delta_net.h"

#include <math.h>

#include "base/mem.h"
#include "models/buffers.h"

static bool check_supported_value(const cJSON *json, const char *key, int32_t supported,
                                  error_msg *err) {
    int32_t value = supported;
    if (!json_read_int(json, key, 1, INT32_MAX, &value, err)) return false;
    return value == supported ||
           error_set(err, "%s is %d; gallop has kernels for %d", key, value, supported);
}

static bool find_recurrent_layers(const cJSON *json, model_config *c, error_msg *err) {
    int32_t interval = 4;
    if (!json_read_int(json, "full_attention_interval", 1, INT32_MAX, &interval, err)) return false;
    const cJSON *types = json_get(json, "layer_types");
    if (types && cJSON_GetArraySize(types) != c->layer_count) {
        return error_set(err, "layer_types must list num_hidden_layers (%d) layers",
                         c->layer_count);
    }
    for (int32_t i = 0; i < c->layer_count; i++) {
        const char *type = (i + 1) % interval ? "linear_attention" : "full_attention";
        if (types) type = cJSON_GetStringValue(cJSON_GetArrayItem(types, i));
        if (!type || !config_list_contains("linear_attention full_attention ", type)) {
            return error_set(err, "layer_types[%d] must be linear_attention or full_attention", i);
        }
        c->is_recurrent[i] = strcmp(type, "linear_attention") == 0;
    }
    return true;
}

bool delta_net_read_config(const cJSON *json, model_config *c, error_msg *err) {
    if (!check_supported_value(json, "linear_conv_kernel_dim", DELTA_CONV_WIDTH, err) ||
        !check_supported_value(json, "linear_key_head_dim", DELTA_HEAD_DIM, err) ||
        !check_supported_value(json, "linear_value_head_dim", DELTA_HEAD_DIM, err) ||
        !config_require_int(json, "linear_num_key_heads", DELTA_HEAD_DIM, &c->delta_key_heads,
                            err) ||
        !config_require_int(json, "linear_num_value_heads", DELTA_HEAD_DIM, &c->delta_value_heads,
                            err)) {
        return false;
    }
    if (c->delta_value_heads % c->delta_key_heads) {
        return error_set(err, "linear_num_value_heads is not a multiple of linear_num_key_heads");
    }
    return find_recurrent_layers(json, c, err);
}

static const backend_vector *load_convolution(weight_loader *loader, int32_t channel_count) {
    int32_t weight_count = DELTA_CONV_WIDTH * channel_count;
    float *stored = weight_loader_read_floats(loader, "linear_attn.conv1d.weight", channel_count,
                                              DELTA_CONV_WIDTH);
    float *transposed = mem_alloc((size_t)weight_count, sizeof *transposed);
    for (int32_t i = 0; i < weight_count; i++)
        transposed[i % DELTA_CONV_WIDTH * channel_count + i / DELTA_CONV_WIDTH] = stored[i];
    const backend_vector *vector = weight_loader_create_vector(loader, transposed, weight_count);
    free(stored);
    free(transposed);
    return vector;
}

static const backend_vector *load_decay_rates(weight_loader *loader, const model_config *c) {
    float *rates = weight_loader_read_floats(loader, "linear_attn.A_log", 1, c->delta_value_heads);
    for (int32_t i = 0; !c->has_gguf_conventions && i < c->delta_value_heads; i++)
        rates[i] = -expf(rates[i]);
    const backend_vector *vector = weight_loader_create_vector(loader, rates, c->delta_value_heads);
    free(rates);
    return vector;
}

delta_net_layer delta_net_load(weight_loader *loader, const model_config *c,
                               backend_recurrent_state *states, int32_t state_layer) {
    int32_t hidden = c->hidden_size, head_count = c->delta_value_heads,
            value_size = head_count * DELTA_HEAD_DIM;
    int32_t channel_count = 2 * c->delta_key_heads * DELTA_HEAD_DIM + value_size;
    delta_net_op op = {.tiles_key_heads = c->has_gguf_conventions,
                       .head_norm.epsilon = c->norm_epsilon,
                       .states = states,
                       .state_layer = state_layer};
    op.qkv =
        weight_loader_load_matrix(loader, "linear_attn.in_proj_qkv.weight", channel_count, hidden);
    op.z = weight_loader_load_matrix(loader, "linear_attn.in_proj_z.weight", value_size, hidden);
    op.a = weight_loader_load_matrix_min_q8(loader, "linear_attn.in_proj_a.weight", head_count,
                                            hidden);
    op.b = weight_loader_load_matrix_min_q8(loader, "linear_attn.in_proj_b.weight", head_count,
                                            hidden);
    op.conv = load_convolution(loader, channel_count);
    op.rates = load_decay_rates(loader, c);
    op.a_bias = weight_loader_load_vector(loader, "linear_attn.dt_bias", 1, head_count);
    /* Unlike Qwen3.5's other norms, this one's weights are not zero-centered: no norm_offset. */
    op.head_norm.weight =
        weight_loader_load_vector(loader, "linear_attn.norm.weight", 1, DELTA_HEAD_DIM);
    return (delta_net_layer){
        op, weight_loader_load_matrix(loader, "linear_attn.out_proj.weight", hidden, value_size)};
}

void delta_net_forward(compute_backend *backend, const delta_net_layer *layer, backend_input input,
                       backend_output output) {
    backend->gated_delta_net(backend, input, &layer->op, BUFFER_ATTENTION_OUTPUT);
    backend->linear(backend, PASS_TARGET, (backend_input){BUFFER_ATTENTION_OUTPUT},
                    layer->output_projection, output);
}

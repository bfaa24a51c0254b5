#include "models/config.h"

#include "base/mem.h"

static const char SHARED_KEYS[] = CONFIG_METADATA_KEYS
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim v_head_dim rms_norm_eps max_position_embeddings rope_theta "
    "rope_scaling rope_parameters original_max_position_embeddings layer_types sliding_window "
    "use_sliding_window max_window_layers hidden_act=silu|swish partial_rotary_factor=1 "
    "is_causal=true use_bidirectional_attention=false final_logit_softcapping=0 "
    "num_kv_shared_layers=0 per_layer_config= attention_chunk_size= pruned_heads= ";

bool config_list_contains(const char *list, const char *word) {
    size_t count = strlen(word);
    for (const char *entry = list; *entry; entry += strcspn(entry, " ") + 1) {
        if (strncmp(entry, word, count) == 0 && entry[count] == ' ') return true;
    }
    return false;
}

static bool check_keys(const cJSON *json, const char *model_keys, model_config *config,
                       error_msg *err) {
    char *keys = mem_format("%s%s", model_keys, SHARED_KEYS);
    bool ok = config_keys_check(json, keys, &config->ignored, err);
    free(keys);
    return ok;
}

/* Fails if a layer of a target has a window that is shorter than the context. */
static bool check_sliding_window(const cJSON *json, const char *model_keys, const model_config *c,
                                 error_msg *err) {
    bool is_enabled = !config_list_contains(model_keys, "use_sliding_window");
    bool has_layer_limit = config_list_contains(model_keys, "max_window_layers");
    /* The defaults are those of transformers' Qwen classes. */
    int32_t window = 4096, first_sliding_layer = 28;
    if (config_list_contains(model_keys, "sliding_window") || json_get(json, "layer_types"))
        return true;
    if (is_enabled || cJSON_HasObjectItem(json, "sliding_window")) window = 0;
    if (!json_read_bool(json, "use_sliding_window", &is_enabled, err)) return false;
    if (!is_enabled) return true;
    if (!json_read_int(json, "sliding_window", -1, INT32_MAX, &window, err) ||
        !json_read_int(json, "max_window_layers", 0, INT32_MAX, &first_sliding_layer, err)) {
        return false;
    }
    if (window <= 0 || window >= c->max_positions) return true;
    return (has_layer_limit && first_sliding_layer >= c->layer_count) ||
           error_set(err,
                     "sliding_window is %d and use_sliding_window is not false; gallop implements "
                     "sliding-window attention only in drafts",
                     window);
}

static bool check_layer_types(const cJSON *json, const char *model_keys, error_msg *err) {
    const cJSON *item;
    const cJSON *types =
        config_list_contains(model_keys, "layer_types") ? nullptr : json_get(json, "layer_types");
    cJSON_ArrayForEach (item, types) {
        const char *type = cJSON_IsString(item) ? item->valuestring : "a non-string value";
        if (strcmp(type, "full_attention") != 0) {
            return error_set(err, "layer_types has %s; gallop implements full_attention here",
                             type);
        }
    }
    return true;
}

bool config_require_int(const cJSON *json, const char *key, int32_t max, int32_t *out,
                        error_msg *err) {
    if (!json_get(json, key)) return error_set(err, "%s is missing", key);
    return json_read_int(json, key, 1, max, out, err);
}

static bool check_shape(const cJSON *json, const model_config *c, error_msg *err) {
    int32_t value_head_dim = c->head_dim;
    if (!json_read_int(json, "v_head_dim", 1, INT32_MAX, &value_head_dim, err)) return false;
    if (value_head_dim != c->head_dim) {
        return error_set(err, "v_head_dim is %d; gallop implements only head_dim (%d)",
                         value_head_dim, c->head_dim);
    }
    if (c->head_dim != 64 && c->head_dim != 128 && c->head_dim != 256) {
        return error_set(err, "head_dim is %d; gallop has kernels for 64, 128 and 256",
                         c->head_dim);
    }
    if (c->head_count % c->kv_head_count) {
        return error_set(err,
                         "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)",
                         c->head_count, c->kv_head_count);
    }
    if (c->hidden_size % 32 || c->intermediate_size % 32) {
        return error_set(err, "hidden_size (%d) and intermediate_size (%d) must be multiples of 32",
                         c->hidden_size, c->intermediate_size);
    }
    return true;
}

bool config_read(const cJSON *json, const char *model_keys, int32_t default_head_dim,
                 model_config *out, error_msg *err) {
    *out = (model_config){.norm_epsilon = 1e-6f, .names = CONFIG_TENSOR_NAMES("model.")};
    /* A model whose layers are all MoE may omit intermediate_size. */
    bool has_mlp =
        json_get(json, "intermediate_size") || !config_list_contains(model_keys, "num_experts");
    if (!config_require_int(json, "num_hidden_layers", CONFIG_MAX_LAYERS, &out->layer_count, err) ||
        !config_require_int(json, "hidden_size", 1 << 16, &out->hidden_size, err) ||
        (has_mlp &&
         !config_require_int(json, "intermediate_size", 1 << 18, &out->intermediate_size, err)) ||
        !config_require_int(json, "vocab_size", 1 << 20, &out->vocab_size, err) ||
        !config_require_int(json, "num_attention_heads", 512, &out->head_count, err) ||
        !config_require_int(json, "max_position_embeddings", 1 << 24, &out->max_positions, err)) {
        return false;
    }
    out->kv_head_count = out->head_count;
    out->head_dim = default_head_dim == CONFIG_DERIVED_HEAD_DIM ? out->hidden_size / out->head_count
                                                                : default_head_dim;
    return json_read_int(json, "num_key_value_heads", 1, 512, &out->kv_head_count, err) &&
           json_read_int(json, "head_dim", 1, 4096, &out->head_dim, err) &&
           json_read_float(json, "rms_norm_eps", 0, 1, &out->norm_epsilon, err) &&
           json_read_bool(json, "tie_word_embeddings", &out->has_tied_lm_head, err) &&
           check_keys(json, model_keys, out, err) && check_layer_types(json, model_keys, err) &&
           check_shape(json, out, err) &&
           rope_read_config(json, out->head_dim,
                            config_list_contains(model_keys, "partial_rotary_factor"),
                            &out->max_positions, &out->ignored, &out->rope, err) &&
           check_sliding_window(json, model_keys, out, err);
}

int32_t config_count_recurrent_layers(const model_config *c, int32_t first, int32_t end) {
    int32_t count = 0;
    for (int32_t i = first; i < end; i++) count += c->is_recurrent[i];
    return count;
}

const char *config_get_architecture(const cJSON *json) {
    return cJSON_GetStringValue(cJSON_GetArrayItem(json_get(json, "architectures"), 0));
}

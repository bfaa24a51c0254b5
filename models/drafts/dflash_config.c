#include "models/drafts/dflash_config.h"

#include <math.h>

#include "base/mem.h"
#include "kernels/batch/batch.h"

/* Read from dflash_config first, then from the top level. */
#define DRAFT_KEYS                                                                                 \
    "block_size mask_token_id mask_token target_layer_ids num_target_layers "                      \
    "input_embedding_scale output_multiplier final_logit_softcapping conv_kernel_size "            \
    "conv_group_size selector_rank selector_top_k num_anchors loss_decay_gamma "                   \
    "sample_from_anchor=false shift_label=false attention_sink_bias=false "                        \
    "attention_value_scale=1 use_aux_hidden_state=true projector_type= "
#define LM_HEAD_KEYS "draft_vocab_size target_hidden_size has_embed_tokens "
#define LAYER_KEYS                                                                                 \
    "layer_types sliding_window is_causal pretraining_tp attention_bias=false mlp_bias=false "     \
    "add_swa_attention_sink_bias=false rope_is_neox_style=true is_neox_style=true logit_scale=1 "  \
    "markov_rank=0 kv_lora_rank= eagle_config= aux_hidden_state= "

/* Any other key in dflash_config is an error: variants of DFlash differ by one key, and running one
 * as plain DFlash would only lower the acceptance rate. */
static const char NESTED_KEYS[] =
    DRAFT_KEYS "causal use_swa swa_window_size attention_mode=gqa|mha ";

static const char SPECULATORS_KEYS[] = CONFIG_METADATA_KEYS LM_HEAD_KEYS
    "speculators_model_type speculators_version speculators_config transformer_layer_config "
    "block_size mask_token_id aux_hidden_state_layer_ids sliding_window_non_causal "
    "conv_kernel_size conv_group_size selector_rank selector_top_k max_anchors "
    "has_no_defaults_at_init sample_from_anchor=false ";

typedef struct {
    int32_t window;              /* of the sliding layers; 0 is the whole context */
    int32_t first_sliding_layer; /* applies if layer_types is absent */
    bool is_sliding_causal, is_full_causal;
} mask_settings;

/* Returns dflash_config if it contains `key`, and otherwise the top-level object. */
static const cJSON *find_parent_object(const cJSON *json, const char *key) {
    const cJSON *nested = json_get(json, "dflash_config");
    return json_get(nested, key) ? nested : json;
}

static bool read_aux_layers(const cJSON *list, int32_t offset, const model_config *target,
                            dflash_config *c, error_msg *err) {
    int32_t count = list ? cJSON_GetArraySize(list) : c->layers.layer_count;
    if ((list && !cJSON_IsArray(list)) || count < 1 || count > DFLASH_MAX_AUX_LAYERS) {
        return error_set(err, "the draft must list 1 to %d target layers", DFLASH_MAX_AUX_LAYERS);
    }
    c->aux_layer_count = count;
    for (int32_t i = 0; i < count; i++) {
        int64_t id = count == 1 ? target->layer_count / 2
                                : lrint(1 + (double)i * (target->layer_count - 4) / (count - 1));
        if (list && !json_as_int(cJSON_GetArrayItem(list, i), offset, INT32_MAX, &id)) {
            return error_set(err, "%s must contain layer indices of at least %d", list->string,
                             offset);
        }
        c->aux_layers[i] = (int32_t)id - (list ? offset : 0);
        if (c->aux_layers[i] < 0 || c->aux_layers[i] >= target->layer_count) {
            return error_set(err,
                             "the draft reads layer %d of a target that has %d; use the draft "
                             "made for this model",
                             c->aux_layers[i], target->layer_count);
        }
        if (c->aux_layers[i] == target->layer_count - 1) {
            return error_set(err,
                             "the draft reads the target's last layer (%d), and its config does "
                             "not say whether before or after the final norm",
                             c->aux_layers[i]);
        }
    }
    return true;
}

/* Reads sliding_window as the transformers config class does. Qwen's classes ignore it unless
 * use_sliding_window is set; the others have no such flag. */
static bool read_window(const cJSON *json, bool is_qwen_class, mask_settings *mask,
                        error_msg *err) {
    bool is_enabled = !is_qwen_class;
    mask->first_sliding_layer = CONFIG_MAX_LAYERS;
    if (is_qwen_class && !json_read_bool(json, "use_sliding_window", &is_enabled, err))
        return false;
    if (!is_enabled) return true;
    if (is_qwen_class && !cJSON_HasObjectItem(json, "sliding_window")) mask->window = 4096;
    if (!json_read_int(json, "sliding_window", 1, 1 << 24, &mask->window, err)) return false;
    if (!is_qwen_class || !mask->window) return true;
    mask->first_sliding_layer = 28;
    return json_read_int(json, "max_window_layers", 0, INT32_MAX, &mask->first_sliding_layer, err);
}

/* If `key` is set, it applies to all layers. */
static bool read_causality(const cJSON *json, const char *key, mask_settings *mask,
                           error_msg *err) {
    return json_read_bool(json, key, &mask->is_sliding_causal, err) &&
           json_read_bool(json, key, &mask->is_full_causal, err);
}

static bool set_layer_masks(const cJSON *json, const mask_settings *mask, dflash_config *c,
                            error_msg *err) {
    const cJSON *types = json_get(json, "layer_types");
    if (types && cJSON_GetArraySize(types) != c->layers.layer_count) {
        return error_set(err, "layer_types must have one entry per layer");
    }
    for (int32_t i = 0; i < c->layers.layer_count; i++) {
        const char *type = i < mask->first_sliding_layer ? "full_attention" : "sliding_attention";
        if (types) type = cJSON_GetStringValue(cJSON_GetArrayItem(types, i));
        if (!type || !config_list_contains("full_attention sliding_attention ", type)) {
            return error_set(err, "layer_types has %s, which gallop does not implement",
                             type ? type : "a non-string value");
        }
        bool is_sliding = strcmp(type, "sliding_attention") == 0;
        c->is_non_causal_layer[i] = !(is_sliding ? mask->is_sliding_causal : mask->is_full_causal);
        c->window[i] = is_sliding ? mask->window : 0;
    }
    return true;
}

/* The keys in dflash_config have vLLM's meaning. */
static bool read_native_masks(const cJSON *json, dflash_config *c, error_msg *err) {
    const cJSON *nested = json_get(json, "dflash_config");
    mask_settings mask = {.is_sliding_causal = true};
    bool forces_window = false;
    if (!read_window(json, true, &mask, err) ||
        !json_read_bool(nested, "use_swa", &forces_window, err) ||
        (forces_window && !json_read_int(json, "sliding_window", 1, 1 << 24, &mask.window, err)) ||
        !json_read_int(nested, "swa_window_size", 1, 1 << 24, &mask.window, err) ||
        !read_causality(nested, "causal", &mask, err) ||
        !read_causality(json, "is_causal", &mask, err) || !set_layer_masks(json, &mask, c, err)) {
        return false;
    }
    if (!forces_window) return true;
    if (!mask.window) return error_set(err, "use_swa needs swa_window_size or sliding_window");
    for (int32_t i = 0; i < c->layers.layer_count; i++) forces_window &= !c->window[i];
    for (int32_t i = 0; forces_window && i < c->layers.layer_count; i++) c->window[i] = mask.window;
    return true;
}

static bool read_speculators_masks(const cJSON *json, const cJSON *layers, bool is_non_causal,
                                   dflash_config *c, error_msg *err) {
    const char *model_type = json_get_text(layers, "model_type");
    bool is_qwen_class = !model_type || config_list_contains("qwen2 qwen3 qwen3_moe ", model_type);
    mask_settings mask = {};
    if (!read_window(layers, is_qwen_class, &mask, err) ||
        !json_read_bool(json, "sliding_window_non_causal", &is_non_causal, err)) {
        return false;
    }
    /* speculators treats a sliding layer without a window as a full layer. */
    mask.is_sliding_causal = mask.window && !is_non_causal;
    return read_causality(layers, "is_causal", &mask, err) &&
           set_layer_masks(layers, &mask, c, err);
}

/* A field of *c that is already set is the default for its key. */
static bool read_dflash2_keys(const cJSON *json, dflash_config *c, error_msg *err) {
    const struct {
        const char *key;
        int32_t max, *out;
    } keys[] = {{"conv_kernel_size", 8, &c->conv_kernel_size},
                {"conv_group_size", c->layers.hidden_size, &c->conv_group_size},
                {"selector_rank", 4096, &c->selector_rank},
                {"selector_top_k", BATCH_DRAFT_CANDIDATES, &c->selector_top_k}};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const char *key = keys[i].key;
        if (!json_read_int(find_parent_object(json, key), key, 1, keys[i].max, keys[i].out, err))
            return false;
        if (!*keys[i].out) return error_set(err, "%s is missing", key);
    }
    if (c->layers.hidden_size % c->conv_group_size) {
        return error_set(err, "conv_group_size must divide hidden_size");
    }
    return c->selector_rank % 16 == 0 || error_set(err, "selector_rank must be a multiple of 16");
}

static bool read_scale(const cJSON *json, const char *key, float *out, error_msg *err) {
    return json_read_float(find_parent_object(json, key), key, -1e6, 1e6, out, err);
}

static bool read_native_config(const cJSON *json, const model_config *target, dflash_config *c,
                               error_msg *err) {
    const char *architecture = config_get_architecture(json);
    if (!architecture ||
        !config_list_contains("DFlashDraftModel DFlash2DraftModel ", architecture)) {
        return error_set(err,
                         "the draft's architecture is %s; gallop runs DFlashDraftModel and "
                         "DFlash2DraftModel",
                         architecture ? architecture : "not given");
    }
    int32_t target_layer_count = target->layer_count;
    if (!config_keys_check(json_get(json, "dflash_config"), NESTED_KEYS, nullptr, err) ||
        !config_read(json, "dflash_config " DRAFT_KEYS LM_HEAD_KEYS LAYER_KEYS,
                     CONFIG_QWEN3_HEAD_DIM, &c->layers, err) ||
        !json_read_int(find_parent_object(json, "num_target_layers"), "num_target_layers", 1,
                       INT32_MAX, &target_layer_count, err)) {
        return false;
    }
    if (target_layer_count != target->layer_count) {
        return error_set(err,
                         "the draft is for a target with %d layers, and this one has %d; use the "
                         "draft made for this model",
                         target_layer_count, target->layer_count);
    }
    return read_aux_layers(
               json_get(find_parent_object(json, "target_layer_ids"), "target_layer_ids"), 0,
               target, c, err) &&
           read_native_masks(json, c, err) &&
           read_scale(json, "input_embedding_scale", &c->embedding_scale, err) &&
           read_scale(json, "output_multiplier", &c->logit_multiplier, err) &&
           read_scale(json, "final_logit_softcapping", &c->soft_cap, err) &&
           (strcmp(architecture, "DFlash2DraftModel") != 0 || read_dflash2_keys(json, c, err));
}

static bool read_speculators_config(const cJSON *json, const char *type, const model_config *target,
                                    dflash_config *c, error_msg *err) {
    bool is_dflash2 = strcmp(type, "dflash2") == 0;
    if (!is_dflash2 && strcmp(type, "dflash") != 0) {
        return error_set(err, "speculators_model_type is %s; gallop runs dflash and dflash2 drafts",
                         type);
    }
    const cJSON *layers = json_get(json, "transformer_layer_config");
    const cJSON *aux_layers = json_get(json, "aux_hidden_state_layer_ids");
    if (!cJSON_IsObject(layers) || !aux_layers) {
        return error_set(err, "transformer_layer_config or aux_hidden_state_layer_ids is missing");
    }
    const char *model_type = json_get_text(layers, "model_type");
    bool is_qwen3 = !model_type || strcmp(model_type, "qwen3") == 0;
    int32_t default_head_dim = is_qwen3 ? CONFIG_QWEN3_HEAD_DIM : CONFIG_DERIVED_HEAD_DIM;
    if (!config_read(layers, LAYER_KEYS, default_head_dim, &c->layers, err) ||
        !config_keys_check(json, SPECULATORS_KEYS, &c->layers.ignored, err) ||
        !read_aux_layers(aux_layers, 1, target, c, err) ||
        !read_speculators_masks(json, layers, is_dflash2, c, err)) {
        return false;
    }
    /* The defaults of speculators' config classes. */
    c->block_size = 8;
    c->lm_head_row_count = MIN(32000, target->vocab_size);
    if (!is_dflash2) return true;
    c->conv_kernel_size = 2;
    c->conv_group_size = 16;
    c->selector_rank = 256;
    c->selector_top_k = 16;
    return read_dflash2_keys(json, c, err);
}

static bool read_lm_head_keys(const cJSON *json, const model_config *target, dflash_config *c,
                              error_msg *err) {
    int32_t target_hidden_size = target->hidden_size;
    if (!json_read_int(json, "target_hidden_size", 1, INT32_MAX, &target_hidden_size, err) ||
        !json_read_int(json, "draft_vocab_size", BATCH_DRAFT_CANDIDATES, target->vocab_size,
                       &c->lm_head_row_count, err)) {
        return false;
    }
    if (target_hidden_size != target->hidden_size) {
        return error_set(err,
                         "target_hidden_size is %d and the target's hidden_size is %d; use the "
                         "draft made for this model",
                         target_hidden_size, target->hidden_size);
    }
    if (c->lm_head_row_count == target->vocab_size) c->lm_head_row_count = 0;
    return !c->lm_head_row_count || !c->selector_rank ||
           error_set(err, "draft_vocab_size is %d; DFlash2 needs the full vocabulary of %d",
                     c->lm_head_row_count, target->vocab_size);
}

/* speculators does not apply the window inside the block, and the attention kernels do. */
static bool check_window_covers_block(const dflash_config *c, error_msg *err) {
    for (int32_t i = 0; i < c->layers.layer_count; i++) {
        if (c->window[i] && c->window[i] < c->block_size) {
            return error_set(err, "sliding_window (%d) must be at least block_size (%d)",
                             c->window[i], c->block_size);
        }
    }
    return true;
}

bool dflash_config_is_draft(const cJSON *json) {
    const char *architecture = config_get_architecture(json);
    return json_get(json, "speculators_model_type") ||
           (architecture && strstr(architecture, "DFlash"));
}

bool dflash_config_read(const cJSON *json, const model_config *target, dflash_config *out,
                        error_msg *err) {
    *out = (dflash_config){
        .block_size = 16, .mask_token = -1, .embedding_scale = 1, .logit_multiplier = 1};
    const char *speculators_type = json_get_text(json, "speculators_model_type");
    if (!(speculators_type ? read_speculators_config(json, speculators_type, target, out, err)
                           : read_native_config(json, target, out, err))) {
        return false;
    }
    const model_config *draft = &out->layers;
    out->layers.has_qk_norm = true;
    if (draft->hidden_size != target->hidden_size || draft->vocab_size != target->vocab_size) {
        return error_set(err,
                         "the draft has hidden_size %d and vocab_size %d, the target %d and %d; "
                         "use the draft made for this model",
                         draft->hidden_size, draft->vocab_size, target->hidden_size,
                         target->vocab_size);
    }
    return read_lm_head_keys(json, target, out, err) &&
           json_read_int(find_parent_object(json, "block_size"), "block_size", 2,
                         DFLASH_MAX_BLOCK_SIZE, &out->block_size, err) &&
           json_read_int(find_parent_object(json, "mask_token_id"), "mask_token_id", 0,
                         draft->vocab_size - 1, &out->mask_token, err) &&
           (out->mask_token >= 0 || error_set(err, "mask_token_id is missing")) &&
           (!speculators_type || check_window_covers_block(out, err));
}

int32_t dflash_config_get_conv_size(const dflash_config *c) {
    return c->conv_kernel_size
               ? 2 * c->conv_kernel_size * c->layers.hidden_size / c->conv_group_size
               : 0;
}

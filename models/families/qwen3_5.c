/* Qwen3.5 to 3.8, dense and MoE: Gated DeltaNet in most layers, and gated attention with partial
 * RoPE in the others. Only the text model of a multimodal checkpoint is loaded. */
#include "models/family.h"
#include "models/layers/gated_delta_net.h"
#include "models/layers/moe.h"

/* output_gate_type is the activation in Gated DeltaNet's output norm. The recurrent state is
 * float32 regardless of mamba_ssm_dtype. */
#define KEYS                                                                                       \
    CONFIG_QWEN_KEYS DELTA_NET_KEYS                                                                \
        "partial_rotary_factor mtp_num_hidden_layers mtp_use_dedicated_embeddings "                \
        "mamba_ssm_dtype "                                                                         \
        "output_gate_type=swish|silu attn_output_gate=true attention_bias=false qkv_bias=false "   \
        "layer_scale=false "

/* The top-level keys of a config that has text_config. */
static const char MULTIMODAL_KEYS[] = CONFIG_METADATA_KEYS
    "text_config vision_config image_token_id video_token_id vision_start_token_id "
    "vision_end_token_id language_model_only encoder_only=false is_causal=true ";

static const cJSON *get_text_config(const cJSON *json) {
    return json_get(json, "text_config") ? json_get(json, "text_config") : json;
}

static bool configure(const cJSON *json, const char *keys, model_config *out, error_msg *err) {
    const cJSON *text = get_text_config(json);
    if (!config_read(text, keys, CONFIG_QWEN3_5_HEAD_DIM, out, err) ||
        !delta_net_read_config(text, out, err))
        return false;
    if (text != json && !config_keys_check(json, MULTIMODAL_KEYS, &out->ignored, err)) return false;
    out->has_qk_norm = out->has_attention_gate = true;
    if (text != json) out->names = CONFIG_TENSOR_NAMES("model.language_model.");
    return json_read_bool(json, "tie_word_embeddings", &out->has_tied_lm_head, err);
}

static bool configure_dense(const cJSON *json, model_config *out, error_msg *err) {
    return configure(json, KEYS "mlp_only_layers ", out, err);
}

static bool configure_moe(const cJSON *json, model_config *out, error_msg *err) {
    const cJSON *text = get_text_config(json);
    if (!configure(
            json,
            KEYS "norm_topk_prob=true n_shared_experts=1 shared_expert_intermediate_size " MOE_KEYS,
            out, err) ||
        !config_require_int(text, "shared_expert_intermediate_size", 1 << 16,
                            &out->shared_expert_size, err) ||
        !moe_read_config(text, out, err)) {
        return false;
    }
    out->renormalizes_routing_weights = true;
    return true;
}

static void adapt(checkpoint *files, model_config *c) {
    c->has_gguf_conventions = checkpoint_get_gguf_metadata(files);
    c->norm_offset = c->has_gguf_conventions ? 0 : 1;
    /* A text model extracted from a multimodal checkpoint may have either tensor name prefix. */
    if (checkpoint_has_tensor(files, "model.norm.weight")) c->names = CONFIG_TENSOR_NAMES("model.");
    if (checkpoint_has_tensor(files, "model.language_model.norm.weight"))
        c->names = CONFIG_TENSOR_NAMES("model.language_model.");
    checkpoint_ignore_tensors(files, "model.visual.");
    checkpoint_ignore_tensors(files, "mtp.");
}

const model_family family_qwen3_5 = {"Qwen3_5ForConditionalGeneration", "qwen3_5", configure_dense,
                                     adapt};
const model_family family_qwen3_5_text = {"Qwen3_5ForCausalLM", "qwen3_5_text", configure_dense,
                                          adapt};
const model_family family_qwen3_5_moe = {"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe",
                                         configure_moe, adapt};
const model_family family_qwen3_5_moe_text = {"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text",
                                              configure_moe, adapt};

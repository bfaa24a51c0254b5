/* Qwen2 and 2.5: the Q, K and V projections have biases, which no config key declares. */
#include "models/family.h"

static const char KEYS[] = CONFIG_QWEN_KEYS "max_window_layers qk_norm=false scale_emb=1 ";

static bool configure(const cJSON *json, model_config *out, error_msg *err) {
    if (!config_read(json, KEYS, CONFIG_DERIVED_HEAD_DIM, out, err)) return false;
    out->has_qkv_bias = true;
    return true;
}

const model_family family_qwen2 = {"Qwen2ForCausalLM", "qwen2", configure};

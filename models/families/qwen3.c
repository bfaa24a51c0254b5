/* Dense Qwen3: applies RMSNorm to each Q and K head before RoPE. */
#include "models/family.h"

static const char KEYS[] = CONFIG_QWEN_KEYS "max_window_layers attention_bias=false ";

static bool configure(const cJSON *json, model_config *out, error_msg *err) {
    if (!config_read(json, KEYS, CONFIG_QWEN3_HEAD_DIM, out, err)) return false;
    out->has_qk_norm = true;
    return true;
}

const model_family family_qwen3 = {"Qwen3ForCausalLM", "qwen3", configure};

/* Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP. */
#include "models/family.h"
#include "models/layers/moe.h"

static const char KEYS[] =
    CONFIG_QWEN_KEYS MOE_KEYS "attention_bias=false shared_expert_intermediate_size=0 ";

static bool configure(const cJSON *json, model_config *out, error_msg *err) {
    if (!config_read(json, KEYS, CONFIG_DERIVED_HEAD_DIM, out, err)) return false;
    out->has_qk_norm = true;
    return moe_read_config(json, out, err);
}

const model_family family_qwen3_moe = {"Qwen3MoeForCausalLM", "qwen3_moe", configure};

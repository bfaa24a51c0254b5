/* Llama 3.x and SmolLM2: the standard decoder layer. */
#include "models/family.h"

static bool configure(const cJSON *json, model_config *out, error_msg *err) {
    return config_read(json,
                       "pretraining_tp attention_bias=false mlp_bias=false bias=false "
                       "qkv_bias=false logit_scale=1 rope_is_neox_style=true ",
                       CONFIG_DERIVED_HEAD_DIM, out, err);
}

const model_family family_llama = {"LlamaForCausalLM", "llama", configure};

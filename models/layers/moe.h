/* moe.h: the mixture-of-experts (MoE) sublayer, which replaces a layer's dense MLP. */
#pragma once
#include "models/config.h"
#include "models/weight_loader.h"

/* The keys that moe_read_config reads, for config_read's model_keys. */
#define MOE_KEYS                                                                                   \
    "num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob "      \
    "decoder_sparse_step mlp_only_layers output_router_logits router_aux_loss_coef "               \
    "experts_implementation "

/* Call after config_read. */
bool moe_read_config(const cJSON *json, model_config *config, error_msg *err);
/* Loads the sublayer under the loader's prefix, from per-expert or fused tensors. */
moe_op moe_load(weight_loader *loader, const model_config *c);

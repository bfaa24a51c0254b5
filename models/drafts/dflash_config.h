/* dflash_config.h: reads a DFlash or DFlash2 config, in the authors' (native) format or that of the
 * speculators library. */
#pragma once
#include "models/config.h"

constexpr int DFLASH_MAX_AUX_LAYERS = 32;
constexpr int DFLASH_MAX_BLOCK_SIZE = 64;

typedef struct {
    model_config layers;
    int32_t block_size; /* includes the anchor */
    int32_t mask_token;
    int32_t aux_layer_count,
        aux_layers[DFLASH_MAX_AUX_LAYERS]; /* target layers that the draft reads */
    float embedding_scale, logit_multiplier, soft_cap;
    int32_t window[CONFIG_MAX_LAYERS]; /* 0: the whole context */
    bool is_non_causal_layer[CONFIG_MAX_LAYERS];
    int32_t lm_head_row_count; /* 0 if the draft uses the target's LM head */
    /* DFlash2; zeros otherwise. */
    int32_t conv_kernel_size, conv_group_size, selector_rank, selector_top_k;
} dflash_config;

bool dflash_config_is_draft(const cJSON *json);
/* Also checks that the draft is compatible with the shape of `target`. */
bool dflash_config_read(const cJSON *json, const model_config *target, dflash_config *out,
                        error_msg *err);

/* The output size of one sublayer's kernel_projection; 0 unless the draft is DFlash2. */
int32_t dflash_config_get_conv_size(const dflash_config *c);

/* family.h: the target architectures. Each is one file in families/, listed in family.c. */
#pragma once
#include "checkpoint/checkpoint.h"
#include "models/layers/decoder_layer.h"

typedef struct {
    const char *architecture, *model_type;
    bool (*configure)(const cJSON *json, model_config *out, error_msg *err);

    /* The following hooks are optional. */

    /* Called after `configure`: sets the fields that depend on the checkpoint's format. */
    void (*adapt)(checkpoint *files, model_config *config);
    /* Declares additional activation buffers, such as BUFFER_SUBLAYER. */
    void (*declare_buffers)(const model_config *config, backend_limits *limits);
    /* Loads a layer's additional weights under the loader's prefix. The result becomes
     * decoder_layer.family_weights, and is released with free(). */
    void *(*load_layer)(weight_loader *loader, const model_config *config);
    /* Replaces layer_forward. */
    typeof(layer_forward) *forward_layer;
} model_family;

extern const model_family family_llama, family_qwen2, family_qwen3, family_qwen3_moe;
extern const model_family family_qwen3_5, family_qwen3_5_text, family_qwen3_5_moe,
    family_qwen3_5_moe_text;

/* Adds a family that is defined outside models/. Call it before any model is opened. */
void family_register(const model_family *family);
/* The family that a config.json names; nullptr, with *err set, if it is unsupported. */
const model_family *family_find(const cJSON *json, error_msg *err);

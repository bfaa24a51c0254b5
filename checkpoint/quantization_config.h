/* quantization_config.h: which quantization scheme a config assigns to each module. Reads the
 * fp8, awq, gptq, compressed-tensors and modelopt methods. */
#pragma once
#include "base/json.h"
#include "base/mem.h"
#include "kernels/quantization/weights.h"

/* ModelOpt's config file, which applies if config.json has no quantization_config. */
#define MODELOPT_CONFIG_FILE "hf_quant_config.json"

constexpr int QUANTIZATION_WHOLE_AXIS = -1;

typedef struct {
    weight_type type;
    int32_t group_rows, group_cols; /* weights that share a scale, or QUANTIZATION_WHOLE_AXIS */
    bool has_zero_points;
    weight_zeros_format zeros_format; /* of AWQ and GPTQ */
} quantization_scheme;

typedef struct quantization_rule quantization_rule;

/* All zeros is an unquantized model. */
typedef struct {
    VEC(quantization_scheme) schemes;
    VEC(quantization_rule) rules;
} quantization_config;

/* The quantization_config member of a model's config, or nullptr. */
const cJSON *quantization_config_find(const cJSON *model_config);
/* `json` is that member, or all of MODELOPT_CONFIG_FILE. Free *out after a failure too. */
bool quantization_config_read(const cJSON *json, quantization_config *out, error_msg *err);
void quantization_config_free(quantization_config *config);

/* The scheme of the matrix `name`, which ends in .weight; nullptr if it is not quantized. */
const quantization_scheme *quantization_config_match(const quantization_config *config,
                                                     const char *name);

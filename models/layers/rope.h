/* rope.h: RoPE frequencies (default, linear, llama3, YaRN), from rope_parameters or rope_scaling.
 */
#pragma once
#include "checkpoint/config_keys.h"

constexpr int ROPE_MAX_DIM = 256;

typedef struct {
    int32_t rotary_dim; /* dimensions per head that RoPE rotates; later frequencies are 0 */
    float frequencies[ROPE_MAX_DIM / 2];
    float scale; /* YaRN's attention factor, or 1 */
} rope_config;

/* rotary_dim may be less than head_dim only if `is_partial`. YaRN also extends *max_positions.
 * Unknown keys are appended to *ignored. */
bool rope_read_config(const cJSON *json, int32_t head_dim, bool is_partial, int32_t *max_positions,
                      ignored_keys *ignored, rope_config *out, error_msg *err);

/* mlp.h: the weights of a SwiGLU MLP, dense or one expert. */
#pragma once
#include "models/weight_loader.h"

/* Loads MODULE.gate_proj.weight, up_proj and down_proj from under the loader's prefix. */
mlp_weights mlp_load(weight_loader *loader, const char *module, int32_t intermediate_size,
                     int32_t hidden_size);
/* Loads one projection: `projection` is "gate", "up" or "down". */
const backend_matrix *mlp_load_projection(weight_loader *loader, const char *module,
                                          const char *projection, int32_t row_count,
                                          int32_t column_count);

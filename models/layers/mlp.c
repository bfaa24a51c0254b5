#include "models/layers/mlp.h"

#include <stdio.h>

const backend_matrix *mlp_load_projection(weight_loader *loader, const char *module,
                                          const char *projection, int32_t row_count,
                                          int32_t column_count) {
    char name[64];
    snprintf(name, sizeof name, "%s.%s_proj.weight", module, projection);
    return weight_loader_load_matrix(loader, name, row_count, column_count);
}

mlp_weights mlp_load(weight_loader *loader, const char *module, int32_t intermediate_size,
                     int32_t hidden_size) {
    mlp_weights mlp;
    mlp.gate = mlp_load_projection(loader, module, "gate", intermediate_size, hidden_size);
    mlp.up = mlp_load_projection(loader, module, "up", intermediate_size, hidden_size);
    mlp.down = mlp_load_projection(loader, module, "down", hidden_size, intermediate_size);
    return mlp;
}

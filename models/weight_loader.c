#include "models/weight_loader.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/log.h"
#include "base/mem.h"

typedef struct {
    char text[192];
} tensor_name;

static tensor_name make_full_name(const weight_loader *loader, const char *name) {
    tensor_name full;
    snprintf(full.text, sizeof full.text, "%s%s", loader->prefix, name);
    return full;
}

void weight_loader_set_prefix(weight_loader *loader, const char *prefix_format, ...) {
    va_list args;
    va_start(args, prefix_format);
    vsnprintf(loader->prefix, sizeof loader->prefix, prefix_format, args);
    va_end(args);
}

bool weight_loader_has_tensor(const weight_loader *loader, const char *name) {
    tensor_name full = make_full_name(loader, name);
    return checkpoint_has_tensor(loader->files, full.text);
}

bool weight_loader_get_view(weight_loader *loader, const char *name, int32_t row_count,
                            int32_t column_count, weight_view *out) {
    if (loader->failed) return false;
    tensor_name full = make_full_name(loader, name);
    auto view = loader->backend ? checkpoint_get_tensor : checkpoint_get_tensor_shape;
    loader->failed = !view(loader->files, full.text, row_count, column_count, out, loader->err);
    return !loader->failed;
}

static const backend_matrix *create_matrix_as(weight_loader *loader, weight_view view,
                                              weight_type type) {
    if (loader->quantize_to != WEIGHT_BF16) view = weight_make_quantized_view(&view, type);
    size_t loaded_bytes = loader->platform->get_matrix_bytes(&view);
    loader->byte_count += loaded_bytes;
    if (!view.is_converted && weight_get_block_cols(view.type) > 1) {
        loader->by_type[view.type].stored_bytes += weight_get_stored_bytes(&view);
        loader->by_type[view.type].loaded_bytes += loaded_bytes;
    }
    if (!loader->backend || loader->failed) return nullptr;
    const backend_matrix *matrix =
        loader->backend->create_matrix(loader->backend, &view, loader->err);
    loader->failed = !matrix;
    return matrix;
}

const backend_matrix *weight_loader_create_matrix(weight_loader *loader, const weight_view *view) {
    return create_matrix_as(loader, *view, loader->quantize_to);
}

const backend_matrix *weight_loader_load_matrix_min_q8(weight_loader *loader, const char *name,
                                                       int32_t row_count, int32_t column_count) {
    weight_view view;
    return weight_loader_get_view(loader, name, row_count, column_count, &view)
               ? create_matrix_as(loader, view, WEIGHT_Q8_0)
               : nullptr;
}

const backend_matrix *weight_loader_load_matrix(weight_loader *loader, const char *name,
                                                int32_t row_count, int32_t column_count) {
    weight_view view;
    return weight_loader_get_view(loader, name, row_count, column_count, &view)
               ? weight_loader_create_matrix(loader, &view)
               : nullptr;
}

const backend_matrix *weight_loader_load_rows(weight_loader *loader, const char *name,
                                              int32_t row_count, int32_t column_count,
                                              int32_t first, int32_t count) {
    weight_view view;
    if (!weight_loader_get_view(loader, name, row_count, column_count, &view)) return nullptr;
    int32_t *rows = mem_alloc((size_t)count, sizeof *rows);
    for (int32_t i = 0; i < count; i++) rows[i] = first + i;
    view = weight_select_rows(&view, rows, count);
    const backend_matrix *matrix = weight_loader_create_matrix(loader, &view);
    free(rows);
    return matrix;
}

const backend_experts *weight_loader_create_experts(weight_loader *loader,
                                                    const mlp_weights *experts, int32_t count) {
    loader->byte_count += loader->platform->get_experts_bytes(count);
    if (!loader->backend || loader->failed) return nullptr;
    const backend_experts *expert_set =
        loader->backend->create_experts(loader->backend, experts, count, loader->err);
    loader->failed = !expert_set;
    return expert_set;
}

void weight_loader_log_expanded_types(const weight_loader *loader) {
    for (weight_type type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        double stored_mib = (double)loader->by_type[type].stored_bytes / (1 << 20);
        double loaded_mib = (double)loader->by_type[type].loaded_bytes / (1 << 20);
        if (loaded_mib > 1.15 * stored_mib)
            log_info("%s weights take %.2f MiB in %s memory, from %.2f MiB in the file",
                     weight_get_type_name(type), loaded_mib, loader->platform->name, stored_mib);
    }
}

const backend_vector *weight_loader_create_vector(weight_loader *loader, const float *values,
                                                  int32_t count) {
    loader->byte_count += loader->platform->get_vector_bytes(count);
    if (!loader->backend || loader->failed) return nullptr;
    const backend_vector *vector =
        loader->backend->create_vector(loader->backend, values, count, loader->err);
    loader->failed = !vector;
    return vector;
}

float *weight_loader_read_floats(weight_loader *loader, const char *name, int32_t row_count,
                                 int32_t column_count) {
    float *values = mem_alloc((size_t)row_count * (size_t)column_count, sizeof *values);
    weight_view view;
    bool is_read =
        weight_loader_get_view(loader, name, row_count, column_count, &view) && loader->backend;
    for (int32_t row = 0; is_read && row < row_count; row++) {
        weight_read_row(&view, row, values + (size_t)row * (size_t)column_count);
    }
    return values;
}

const backend_vector *weight_loader_load_vector(weight_loader *loader, const char *name,
                                                int32_t row_count, int32_t column_count) {
    float *values = weight_loader_read_floats(loader, name, row_count, column_count);
    const backend_vector *vector =
        weight_loader_create_vector(loader, values, row_count * column_count);
    free(values);
    return vector;
}

rms_norm weight_loader_load_norm(weight_loader *loader, const char *name, int32_t count,
                                 float epsilon) {
    float *values = weight_loader_read_floats(loader, name, 1, count);
    for (int32_t i = 0; i < count; i++) values[i] += loader->norm_offset;
    rms_norm norm = {weight_loader_create_vector(loader, values, count), epsilon};
    free(values);
    return norm;
}

backend_recurrent_state *weight_loader_create_recurrent_state(weight_loader *loader,
                                                              int32_t layer_count) {
    if (!loader->backend || loader->failed || !layer_count) return nullptr;
    backend_recurrent_state *states =
        loader->backend->create_recurrent_state(loader->backend, layer_count, loader->err);
    loader->failed = !states;
    return states;
}

backend_kv_cache *weight_loader_create_kv_cache(weight_loader *loader, int32_t layer_count,
                                                int32_t kv_head_count, int32_t head_dim) {
    size_t (*token_bytes)(int32_t, int32_t) = loader->kv_8bit
                                                  ? loader->platform->get_int8_kv_token_bytes
                                                  : loader->platform->get_kv_token_bytes;
    if (!token_bytes) {
        loader->failed =
            !error_set(loader->err, "the %s backend has no 8-bit KV cache", loader->platform->name);
        return nullptr;
    }
    loader->kv_token_bytes += (size_t)layer_count * token_bytes(kv_head_count, head_dim);
    if (!loader->backend || loader->failed || !layer_count) return nullptr;
    backend_kv_cache *kv = loader->backend->create_kv_cache(loader->backend, layer_count,
                                                            kv_head_count, head_dim, loader->err);
    loader->failed = !kv;
    return kv;
}

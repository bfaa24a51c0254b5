/* weight_loader.h: loads named tensors from a checkpoint into a backend, and counts their bytes.
 * Without a backend it only validates and counts, so memory plans and allocations use the same
 * code. After the first failure every call does nothing and returns nullptr. */
#pragma once
#include "checkpoint/checkpoint.h"
#include "kernels/backend.h"

typedef struct {
    checkpoint *files;
    const backend_platform *platform;
    compute_backend *backend; /* may be nullptr */
    error_msg *err;
    weight_type
        quantize_to; /* the type to quantize matrices to; WEIGHT_BF16 keeps the stored type */
    bool kv_8bit;
    float norm_offset; /* added to the weights by weight_loader_load_norm */
    bool failed;
    char prefix[64];     /* prepended to every tensor name */
    size_t byte_count;   /* total of the weights loaded */
    size_t expert_bytes; /* the part of byte_count in routed experts */
    size_t kv_token_bytes;
    struct {
        size_t stored_bytes, loaded_bytes;
    } by_type[WEIGHT_TYPE_COUNT]; /* of matrices that keep their stored type */
} weight_loader;

[[gnu::format(printf, 2, 3)]] void weight_loader_set_prefix(weight_loader *loader,
                                                            const char *prefix_format, ...);
bool weight_loader_has_tensor(const weight_loader *loader, const char *name);
bool weight_loader_get_view(weight_loader *loader, const char *name, int32_t row_count,
                            int32_t column_count, weight_view *out);
const backend_matrix *weight_loader_create_matrix(weight_loader *loader, const weight_view *view);
const backend_matrix *weight_loader_load_matrix(weight_loader *loader, const char *name,
                                                int32_t row_count, int32_t column_count);
/* For a matrix that is sensitive to quantization error, such as an LM head or a router: uses Q8_0
 * if quantize_to is set. */
const backend_matrix *weight_loader_load_matrix_min_q8(weight_loader *loader, const char *name,
                                                       int32_t row_count, int32_t column_count);
/* Loads rows [first, first + count) of a tensor. */
const backend_matrix *weight_loader_load_rows(weight_loader *loader, const char *name,
                                              int32_t row_count, int32_t column_count,
                                              int32_t first, int32_t count);
const backend_experts *weight_loader_create_experts(weight_loader *loader,
                                                    const mlp_weights *experts, int32_t count);

/* Logs each type whose matrices so far take over 15% more memory than their size in the file. */
void weight_loader_log_expanded_types(const weight_loader *loader);

const backend_vector *weight_loader_create_vector(weight_loader *loader, const float *values,
                                                  int32_t count);
/* Returns a tensor's values, which the caller frees; zeros without a backend or after a failure. */
float *weight_loader_read_floats(weight_loader *loader, const char *name, int32_t row_count,
                                 int32_t column_count);
/* Loads a tensor as one vector of row_count * column_count floats. */
const backend_vector *weight_loader_load_vector(weight_loader *loader, const char *name,
                                                int32_t row_count, int32_t column_count);
rms_norm weight_loader_load_norm(weight_loader *loader, const char *name, int32_t count,
                                 float epsilon);

/* Both return nullptr if layer_count is 0. */
backend_recurrent_state *weight_loader_create_recurrent_state(weight_loader *loader,
                                                              int32_t layer_count);
backend_kv_cache *weight_loader_create_kv_cache(weight_loader *loader, int32_t layer_count,
                                                int32_t kv_head_count, int32_t head_dim);

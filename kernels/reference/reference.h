/* reference.h: what the files of the reference backend share.
 *
 * The reference is the definition of backend.h: one thread, everything stored as float32, sums in
 * double and in index order, so that no row can depend on another. It asserts every limit that it
 * was given. */
#pragma once
#include <assert.h>

#include "base/mem.h"
#include "kernels/backend.h"

typedef struct {
    int32_t n;
    float values[];
} reference_vector;

typedef struct {
    int32_t layer_count, kv_head_count, head_dim;
    float values[]; /* [layer_count, slots, 2 (K, V), kv_head_count, head_dim] */
} reference_kv;

typedef struct {
    int32_t n;
    mlp_weights experts[];
} reference_experts;

typedef struct {
    int32_t layer_count;
    float *states[]; /* [layer_count, state_count, state_tree_rows] */
} reference_states;

/* Row-major rows that the holder frees with free(rows.values). */
typedef struct {
    int32_t n, width;
    float *values;
} reference_rows;

typedef struct {
    compute_backend ops;
    backend_limits limits;
    VEC(void *) allocations;
    size_t allocated_bytes;
    float *buffers[BACKEND_MAX_BUFFERS];
    batch_header *batch; /* a copy, since verify_tree changes it */
    step_result *result; /* nullptr between steps */
    double verify_end_s;
} reference;

/* For an operation: asserts that a step is running. */
static inline reference *reference_get_running(compute_backend *backend) {
    assert(((reference *)backend)->result);
    return (reference *)backend;
}

static inline const weight_view *reference_get_matrix(const backend_matrix *matrix) {
    return (const weight_view *)matrix;
}

static inline const float *reference_get_values(const backend_vector *vector, int32_t n) {
    assert(((const reference_vector *)vector)->n == n);
    return ((const reference_vector *)vector)->values;
}

static inline float *rows_get_row(reference_rows rows, int32_t row) {
    assert(row >= 0 && row < rows.n);
    return rows.values + (size_t)row * (size_t)rows.width;
}

/* backend.c */

/* A row of a buffer, of which the caller uses `width` values. */
float *reference_get_row(const reference *ref, backend_buffer buffer, int32_t row, int32_t width);
/* K at a slot, as [kv_head_count, head_dim]; V follows it. */
float *reference_get_kv(const reference *ref, backend_kv_cache *kv, int32_t layer, int32_t slot);

/* rows.c */

reference_rows rows_create(int32_t n, int32_t width);
/* The pass's rows of an input, normalized. */
reference_rows rows_load(const reference *ref, batch_pass pass, backend_input input, int32_t width);
/* Writes or adds `rows` to the output, and frees them. */
void rows_store(reference *ref, backend_output output, reference_rows rows);
/* matrix(x) + bias, for each row. The bias may be nullptr. */
reference_rows rows_multiply(reference_rows x, const backend_matrix *matrix,
                             const backend_vector *bias);
void reference_normalize(float *x, int32_t n, rms_norm norm);
double reference_sigmoid(double x);

/* Operations: layers.c, attention.c, delta_net.c, head.c */

void reference_embed(compute_backend *backend, batch_pass pass, const backend_matrix *table,
                     float scale, backend_output output);
void reference_linear(compute_backend *backend, batch_pass pass, backend_input input,
                      const backend_matrix *weight, backend_output output);
void reference_gated_mlp(compute_backend *backend, batch_pass pass, backend_input input,
                         const mlp_weights *mlp, backend_output output);
void reference_moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
                   backend_output output);
void reference_add_rmsnorm(compute_backend *backend, batch_pass pass, backend_input input,
                           backend_output output);
void reference_conv1d(compute_backend *backend, batch_pass pass, backend_input input,
                      const conv1d_op *op, backend_output output);
void reference_qkv_rope(compute_backend *backend, batch_pass pass, backend_input input,
                        const qkv_op *op, backend_buffer query);
void reference_attention(compute_backend *backend, batch_pass pass, backend_buffer query,
                         const attention_op *op, backend_buffer output);
void reference_output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                           const backend_matrix *gate, backend_buffer heads);
void reference_gated_delta_net(compute_backend *backend, backend_input input,
                               const delta_net_op *op, backend_buffer output);
void reference_copy_kv(compute_backend *backend, backend_kv_cache *kv);
void reference_sample(compute_backend *backend, backend_input input, const backend_matrix *lm_head);
void reference_verify_tree(compute_backend *backend);
void reference_build_draft_tree(compute_backend *backend, backend_input input,
                                const draft_tree_op *op);

size_t reference_state_bytes(const backend_limits *limits);

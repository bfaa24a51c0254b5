/* cpu.h: the CPU backend's state, shared by the files that implement its operations. */
#pragma once
#include <assert.h>
#include <stdatomic.h>

#include "base/mem.h"
#include "kernels/backend.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/thread_pool.h"

constexpr int MAX_LOGIT_ROWS = 32; /* rows per LM head GEMM; more outputs take several */
/* Capacity of the split-KV attention workspace, in (query, tile) pairs. */
constexpr int MAX_PARTIAL_STATES = 16384;

/* Rows of float32 in the workspace. */
typedef struct {
    float *data;
    size_t stride;
} cpu_rows;

static inline float *cpu_get_row(cpu_rows rows, int32_t row) {
    return rows.data + (size_t)row * rows.stride;
}

/* A range of one sequence's queries that share a KV head. A query's index is row *
 * heads_per_kv_head + head. */
typedef struct {
    int32_t seq, kv_head, first_query, query_count;
    int32_t first_tile, tile_count;
    int32_t first_partial; /* split-KV only: offset into partial_stats */
} cpu_query_group;

/* The routing of one row to one expert. */
typedef struct {
    int32_t expert, row;
    float routing_weight;
    /* In by_row, `index` is the position in `group`. In by_expert, it is the position in by_row. */
    int32_t group, index;
} cpu_expert_assignment;

typedef struct cpu_expert_group cpu_expert_group;

typedef struct {
    cpu_rows scores, shared_scores;
    cpu_expert_assignment *by_row, *by_expert;
    cpu_expert_group *groups;
    uint8_t *inputs; /* each group's packed GEMM inputs, for gate/up and for down */
} cpu_moe_workspace;

typedef struct {
    void *memory;
    size_t byte_count;
} cpu_region;

typedef struct {
    compute_backend ops; /* first, so that a backend pointer casts to cpu_backend */
    backend_limits limits;
    const cpu_kernels *kernels;
    thread_pool *thread_pool;

    VEC(cpu_region) regions;
    VEC(void *) descriptors;
    uint8_t *region_cursor; /* start of the free part of the last weight region */
    size_t region_free_bytes, allocated_bytes;

    /* The workspace. */
    batch_header *batch;
    cpu_rows buffers[BACKEND_MAX_BUFFERS];
    uint8_t *inputs[INPUT_FORMAT_COUNT]; /* packed GEMM input, per format */
    uint8_t *intermediate_input;         /* packed input of an MLP's down projection */
    int32_t *row_indices;                /* [max_rows] the rows that an operation selects */
    cpu_rows rope_cos_sin;               /* per row: RoPE cosines, then sines */
    cpu_softmax_stats *partial_stats;    /* [MAX_PARTIAL_STATES] */
    int32_t *partial_outputs;            /* [MAX_PARTIAL_STATES, head_dim] */
    cpu_query_group *groups;
    atomic_int *done_tile_count; /* per query group */
    cpu_rows logits, scores;
    cpu_moe_workspace experts;
    cpu_rows delta_inputs, delta_mixed, delta_z;

    /* The inputs of rope_cos_sin, which is reused across a model's layers. */
    struct {
        const backend_vector *frequencies;
        float scale;
        batch_pass pass;
    } rope_cache_key;
    const batch_header *submitted_batch; /* the source of `batch` */
    step_result *result;
    double verify_end_s;
} cpu_backend;

static inline const cpu_matrix *cpu_cast_matrix(const backend_matrix *matrix) {
    return (const cpu_matrix *)matrix;
}

static inline const float *cpu_cast_vector(const backend_vector *vector) {
    return (const float *)vector;
}

/* Upper bound on the query groups of one cpu_attention call. */
size_t cpu_get_max_query_groups(const backend_limits *limits);

size_t cpu_get_max_expert_assignments(const backend_limits *limits);
size_t cpu_get_expert_groups_bytes(const backend_limits *limits);

/* The operations. A backend_recurrent_state is an array of floats, and a backend_experts an array
 * of mlp_weights. */
void cpu_embed(compute_backend *backend, batch_pass pass, const backend_matrix *table, float scale,
               backend_output output);
void cpu_linear(compute_backend *backend, batch_pass pass, backend_input input,
                const backend_matrix *weight, backend_output output);
void cpu_gated_mlp(compute_backend *backend, batch_pass pass, backend_input input,
                   const mlp_weights *mlp, backend_output output);
void cpu_moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
             backend_output output);
void cpu_add_rmsnorm(compute_backend *backend, batch_pass pass, backend_input input,
                     backend_output output);
void cpu_conv1d(compute_backend *backend, batch_pass pass, backend_input input, const conv1d_op *op,
                backend_output output);
void cpu_qkv_rope(compute_backend *backend, batch_pass pass, backend_input input, const qkv_op *op,
                  backend_buffer query);
void cpu_attention(compute_backend *backend, batch_pass pass, backend_buffer query,
                   const attention_op *op, backend_buffer output);
void cpu_output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                     const backend_matrix *gate, backend_buffer heads);
void cpu_gated_delta_net(compute_backend *backend, backend_input input, const delta_net_op *op,
                         backend_buffer output);
void cpu_copy_kv(compute_backend *backend, backend_kv_cache *kv);
void cpu_sample(compute_backend *backend, backend_input input, const backend_matrix *lm_head);
void cpu_verify_tree(compute_backend *backend);
void cpu_build_draft_tree(compute_backend *backend, backend_input input, const draft_tree_op *op);
void cpu_gather_output_rows(compute_backend *backend, const backend_buffer *buffers,
                            int32_t buffer_count);

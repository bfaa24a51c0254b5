/* model.h: seeded weights for every operation, on one backend. Two models of one shape have the
 * same values. Matrices have unit gain. */
#pragma once
#include "base/mem.h"
#include "kernels/backend.h"
#include "kernels/check/random.h"

constexpr int CHECK_EDGE_RANK = 32;
constexpr int CHECK_CONV_KERNEL = 2;
constexpr int CHECK_CONV_GROUP = 16;

/* A check model's activation buffers. */
enum {
    CHECK_HIDDEN,
    CHECK_AUX, /* a second float32 buffer of hidden_size */
    CHECK_QUERY,
    CHECK_ATTENTION_OUTPUT,
    CHECK_CONV_DYNAMIC,
    CHECK_EDGE_FEATURES,
};

typedef struct {
    weight_type type;
    int32_t hidden_size, intermediate_size, vocab_size;
    int32_t head_count, kv_head_count, head_dim;
    int32_t expert_count, active_expert_count,
        expert_size;                            /* or zeros; at most hidden_size experts */
    int32_t delta_key_heads, delta_value_heads; /* or zeros */
    int32_t page_size;
    int32_t window; /* of VARIANT_WINDOW */
    bool has_biases, has_head_norms, kv_8bit;
    bool mixes_types; /* each matrix takes the next weight type, starting from `type` */
} check_shape;

/* Flags that select a variant of a check's forward function. */
enum {
    VARIANT_DRAFT_PASS = 1 << 0,    /* PASS_DRAFT */
    VARIANT_NO_NORM_STORE = 1 << 1, /* no input norm, and OUTPUT_STORE */
    VARIANT_LAYER_1 = 1 << 2,       /* the second layer of the KV cache */
    VARIANT_WINDOW = 1 << 3,
    VARIANT_NON_CAUSAL = 1 << 4,
    VARIANT_EDGE_SCORES = 1 << 5,
};

typedef struct check_model check_model;

/* A forward function's context. It is immutable, so a backend may replay the graph captured for it.
 */
typedef struct {
    forward_fn *forward;
    uint32_t flags;
    const check_model *model;
} check_invocation;

struct check_model {
    compute_backend *backend;
    check_shape shape;
    rms_norm attention_norm, mlp_norm, moe_norm, delta_norm, final_norm;
    const backend_matrix *table, *o, *square_matrix,
        *delta_output_projection; /* `table` is both the embedding and the LM head */
    const backend_matrix *conv_projection, *edge_projection;
    qkv_op qkv[2]; /* the two layers of one cache */
    mlp_weights mlp;
    moe_op experts;        /* The router copies its input: expert e scores column e. */
    delta_net_op delta[2]; /* two layers, with two slots for each sequence */
    conv1d_op conv;        /* its base has two kernels */
    /* BF16 regardless of the shape's type. A one-hot row selects a column of logits without
     * rounding, so every backend must select the same tokens. */
    draft_tree_op exact_head_op;
    size_t planned_bytes; /* the sum of the platform's size functions for all of the above */
    step_result result;
    VEC(check_invocation *) invocations;
};

/* Takes the limits on rows, trees, sequences, keys and pages from `config`, and sets the others. */
check_model *check_model_create(const backend_platform *platform, backend_config config,
                                const check_shape *shape, error_msg *err);
void check_model_destroy(check_model *model); /* Accepts nullptr. */

/* Runs one step. The context of `forward` is a check_invocation, and the results are in
 * model->result. */
bool check_model_run(check_model *model, const batch_header *p, forward_fn *forward, uint32_t flags,
                     error_msg *err);

/* For forward functions: the operands that the flags select. */
batch_pass invocation_get_pass(const check_invocation *invocation);
backend_input invocation_get_input(const check_invocation *invocation,
                                   rms_norm norm); /* from CHECK_HIDDEN */
backend_output invocation_get_output(const check_invocation *invocation, backend_buffer buffer);
const qkv_op *invocation_get_qkv(const check_invocation *invocation);
/* Attention from CHECK_QUERY to CHECK_ATTENTION_OUTPUT, over one of the two layers. */
void invocation_run_attention(compute_backend *backend, batch_pass pass,
                              const check_invocation *invocation, const qkv_op *qkv);

/* probe.h: wraps a backend so that a model step runs only one type of operation, and counts each
 * type's bytes and FLOPs. The model's own forward pass issues the calls, so any model family and
 * weight format can be timed. Only one backend can be probed at a time. */
#pragma once
#include "kernels/backend.h"

/* clang-format off */
#define PROBE_OPS(X) \
    X(copy_kv) X(qkv_rope) X(attention) X(output_gate) X(gated_delta_net) X(output_projection) \
    X(gated_mlp) X(moe) X(add_rmsnorm) X(sample) X(aux_projection) X(verify_tree) \
    X(draft_context_kv) X(draft_qkv_rope) X(draft_attention) X(draft_linear) X(draft_gated_mlp) \
    X(conv1d) X(build_draft_tree)
/* clang-format on */

typedef enum {
#define AS_ENUM(name) OP_##name,
    PROBE_OPS(AS_ENUM)
#undef AS_ENUM
    /* The fixed cost of a step: batch upload, token embedding and result download. */
    OP_NONE,
    OP_ALL,
    OP_SELECTION_COUNT,
} probe_op;

typedef struct {
    int32_t call_count;
    double byte_count, flop_count; /* of weights and KV cache; activations are negligible */
} op_work;

/* Call before loading the model. Call probe_detach before destroying the backend. */
void probe_attach(compute_backend *backend);
void probe_detach(void);

/* Later steps run only `op`. */
void probe_select(probe_op op);
/* Zeroes work[OP_SELECTION_COUNT]. The next step fills it, regardless of probe_select. */
void probe_start_counting(op_work *work);
const char *probe_get_op_name(probe_op op);

#include "bench/kernels/probe.h"

#include <math.h>

#include "base/mem.h"
#include "models/buffers.h"

typedef struct {
    const void *handle;              /* a matrix, or a set of experts */
    double byte_count, weight_count; /* of the matrix, or of one expert */
    int32_t expert_count;
} matrix_info;

/* A backend may replay a graph that it captured for a context pointer, so each probe_op has its own
 * closure. */
typedef struct {
    forward_fn *forward;
    void *context;
} forward_closure;

/* Static, because the backend's function table has no user data pointer. */
static struct {
    compute_backend *backend;
    compute_backend wrapped;
    VEC(matrix_info) matrices;
    VEC(forward_closure *) closure_arrays;
    forward_closure *closures; /* [OP_SELECTION_COUNT] */
    probe_op selected;
    op_work *work; /* nullptr unless counting */
    const batch_header *batch;
} probe;

static backend_matrix *create_matrix(compute_backend *backend, const weight_view *w,
                                     error_msg *err) {
    backend_matrix *m = probe.wrapped.create_matrix(backend, w, err);
    vec_push(&probe.matrices, (matrix_info){m, (double)backend->platform->get_matrix_bytes(w),
                                            (double)w->row_count * w->column_count});
    return m;
}

static matrix_info find_matrix_info(const void *handle) {
    for (size_t i = probe.matrices.n; i-- > 0;)
        if (probe.matrices.items[i].handle == handle) return probe.matrices.items[i];
    return (matrix_info){};
}

static backend_experts *create_experts(compute_backend *backend, const mlp_weights *experts,
                                       int32_t n, error_msg *err) {
    matrix_info gate = find_matrix_info(experts->gate), up = find_matrix_info(experts->up);
    matrix_info down = find_matrix_info(experts->down);
    backend_experts *set = probe.wrapped.create_experts(backend, experts, n, err);
    vec_push(&probe.matrices,
             (matrix_info){set, gate.byte_count + up.byte_count + down.byte_count,
                           gate.weight_count + up.weight_count + down.weight_count, n});
    return set;
}

static void run_closure(compute_backend *backend, const batch_header *batch, void *context) {
    const forward_closure *closure = context;
    closure->forward(backend, batch, closure->context);
}

static void submit(compute_backend *backend, const batch_header *batch, forward_fn *forward,
                   void *context, step_result *result) {
    forward_closure *closure = &probe.closures[probe.selected];
    *closure = (forward_closure){forward, context};
    probe.batch = batch;
    probe.wrapped.submit(backend, batch, run_closure, closure, result);
    probe.work = nullptr;
}

static void add_work(probe_op op, double byte_count, double flop_count) {
    if (!probe.work) return;
    probe.work[op].byte_count += byte_count;
    probe.work[op].flop_count += flop_count;
    probe.work[OP_ALL].byte_count += byte_count;
    probe.work[OP_ALL].flop_count += flop_count;
}

static void add_matmul(probe_op op, int32_t row_count, const void *handle) {
    if (!probe.work) return;
    matrix_info info = find_matrix_info(handle);
    add_work(op, info.byte_count, 2.0 * row_count * info.weight_count);
}

/* Counts the call, and returns whether `op` is selected to run. */
static bool record_call(probe_op op) {
    if (probe.work) probe.work[op].call_count++;
    return probe.selected == op || probe.selected == OP_ALL;
}

static int32_t get_row_count(batch_pass pass) {
    return probe.batch->passes[pass].row_count;
}

#define OP_FOR_PASS(name) (pass == PASS_TARGET ? OP_##name : OP_draft_##name)

static void copy_kv(compute_backend *backend, backend_kv_cache *kv) {
    if (record_call(OP_copy_kv)) probe.wrapped.copy_kv(backend, kv);
}

static void qkv_rope(compute_backend *backend, batch_pass pass, backend_input input,
                     const qkv_op *op, backend_buffer query) {
    probe_op kind = op->uses_draft_kv_slots ? OP_draft_context_kv : OP_FOR_PASS(qkv_rope);
    add_matmul(kind, get_row_count(pass), op->q);
    add_matmul(kind, get_row_count(pass), op->k);
    add_matmul(kind, get_row_count(pass), op->v);
    if (record_call(kind)) probe.wrapped.qkv_rope(backend, pass, input, op, query);
}

static void attention(compute_backend *backend, batch_pass pass, backend_buffer query,
                      const attention_op *op, backend_buffer output) {
    const batch_sequence *sequences = batch_get_sequences(probe.batch, pass);
    for (int32_t i = 0; probe.work && i < probe.batch->passes[pass].sequence_count; i++) {
        double context_length =
            op->window ? MIN(op->window, sequences[i].context_length) : sequences[i].context_length;
        double row_count = sequences[i].row_count;
        add_work(OP_FOR_PASS(attention),
                 (context_length + row_count) * (double)backend->platform->get_kv_token_bytes(
                                                    op->kv.head_count, op->kv.head_dim),
                 4 * row_count * (context_length + (row_count + 1) / 2) * op->head_count *
                     op->kv.head_dim);
    }
    if (record_call(OP_FOR_PASS(attention)))
        probe.wrapped.attention(backend, pass, query, op, output);
}

static void output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                        const backend_matrix *gate, backend_buffer heads) {
    add_matmul(OP_output_gate, get_row_count(pass), gate);
    if (record_call(OP_output_gate)) probe.wrapped.output_gate(backend, pass, input, gate, heads);
}

/* Only the matmuls are counted, so the recurrence lowers the fraction of the roofline. */
static void gated_delta_net(compute_backend *backend, backend_input input, const delta_net_op *op,
                            backend_buffer output) {
    const backend_matrix *matrices[] = {op->qkv, op->z, op->a, op->b};
    for (size_t i = 0; i < COUNT_OF(matrices); i++)
        add_matmul(OP_gated_delta_net, get_row_count(PASS_TARGET), matrices[i]);
    if (record_call(OP_gated_delta_net)) probe.wrapped.gated_delta_net(backend, input, op, output);
}

static void linear(compute_backend *backend, batch_pass pass, backend_input input,
                   const backend_matrix *weight, backend_output output) {
    probe_op kind = output.buffer == BUFFER_AUX_HIDDEN ? OP_aux_projection : OP_output_projection;
    if (pass == PASS_DRAFT) kind = OP_draft_linear;
    add_matmul(kind, get_row_count(pass), weight);
    if (record_call(kind)) probe.wrapped.linear(backend, pass, input, weight, output);
}

static void gated_mlp(compute_backend *backend, batch_pass pass, backend_input input,
                      const mlp_weights *mlp, backend_output output) {
    add_matmul(OP_FOR_PASS(gated_mlp), get_row_count(pass), mlp->gate);
    add_matmul(OP_FOR_PASS(gated_mlp), get_row_count(pass), mlp->up);
    add_matmul(OP_FOR_PASS(gated_mlp), get_row_count(pass), mlp->down);
    if (record_call(OP_FOR_PASS(gated_mlp)))
        probe.wrapped.gated_mlp(backend, pass, input, mlp, output);
}

static void moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
                backend_output output) {
    int32_t row_count = get_row_count(pass);
    add_matmul(OP_moe, row_count, op->router);
    add_matmul(OP_moe, row_count, op->shared);
    if (probe.work) {
        /* Routing results stay on the device, so use the expected count of distinct experts under
         * uniform routing. */
        matrix_info expert = find_matrix_info(op->experts);
        double unselected_probability =
            pow(1 - (double)op->active_expert_count / expert.expert_count, row_count);
        add_work(OP_moe, expert.expert_count * (1 - unselected_probability) * expert.byte_count,
                 2.0 * row_count * op->active_expert_count * expert.weight_count);
    }
    if (record_call(OP_moe)) probe.wrapped.moe(backend, pass, input, op, output);
}

static void add_rmsnorm(compute_backend *backend, batch_pass pass, backend_input input,
                        backend_output output) {
    if (record_call(OP_add_rmsnorm)) probe.wrapped.add_rmsnorm(backend, pass, input, output);
}

static void conv1d(compute_backend *backend, batch_pass pass, backend_input input,
                   const conv1d_op *op, backend_output output) {
    if (record_call(OP_conv1d)) probe.wrapped.conv1d(backend, pass, input, op, output);
}

static void sample(compute_backend *backend, backend_input input, const backend_matrix *lm_head) {
    add_matmul(OP_sample, probe.batch->output_count, lm_head);
    if (record_call(OP_sample)) probe.wrapped.sample(backend, input, lm_head);
}

static void verify_tree(compute_backend *backend) {
    if (record_call(OP_verify_tree)) probe.wrapped.verify_tree(backend);
}

static void build_draft_tree(compute_backend *backend, backend_input input,
                             const draft_tree_op *op) {
    add_matmul(OP_build_draft_tree, get_row_count(PASS_DRAFT) - batch_get_draft_count(probe.batch),
               op->lm_head);
    if (record_call(OP_build_draft_tree)) probe.wrapped.build_draft_tree(backend, input, op);
}

static void allocate_closures(void) {
    probe.closures = mem_alloc(OP_SELECTION_COUNT, sizeof *probe.closures);
    vec_push(&probe.closure_arrays, probe.closures);
}

void probe_attach(compute_backend *backend) {
    probe.backend = backend;
    probe.wrapped = *backend;
    probe.selected = OP_ALL;
    allocate_closures();
    backend->create_matrix = create_matrix;
    backend->create_experts = create_experts;
    backend->gather_output_rows = nullptr; /* Every layer is timed on all rows. */
    backend->submit = submit;
    backend->linear = linear;
    backend->gated_mlp = gated_mlp;
    backend->moe = moe;
    backend->add_rmsnorm = add_rmsnorm;
    backend->conv1d = conv1d;
    backend->qkv_rope = qkv_rope;
    backend->attention = attention;
    backend->output_gate = output_gate;
    backend->gated_delta_net = gated_delta_net;
    backend->copy_kv = copy_kv;
    backend->sample = sample;
    backend->verify_tree = verify_tree;
    backend->build_draft_tree = build_draft_tree;
}

void probe_detach(void) {
    *probe.backend = probe.wrapped;
    for (size_t i = 0; i < probe.closure_arrays.n; i++) free(probe.closure_arrays.items[i]);
    vec_free(&probe.closure_arrays);
    vec_free(&probe.matrices);
}

void probe_select(probe_op op) {
    probe.selected = op;
}

void probe_start_counting(op_work *work) {
    memset(work, 0, OP_SELECTION_COUNT * sizeof *work);
    work[OP_NONE].call_count = work[OP_ALL].call_count = 1;
    probe.work = work;
    allocate_closures(); /* A replayed graph would bypass the wrappers. */
}

const char *probe_get_op_name(probe_op op) {
#define AS_STRING(name) #name,
    static const char *const NAMES[] = {PROBE_OPS(AS_STRING) "empty step", "whole step"};
#undef AS_STRING
    return NAMES[op];
}

/* layers.c: checks for the operations that use neither the KV cache nor logits. */
#include <math.h>

#include "kernels/check/checker.h"

constexpr float ABOVE_FLOAT16_MAX = 1e5f;

/* Roundings in a matrix product: its input, its weights and its result. */
constexpr int MATMUL_ROUNDINGS = 3;

static void run_embed(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    backend->embed(backend, invocation_get_pass(invocation), invocation->model->table, 1.7f,
                   invocation_get_output(invocation, CHECK_HIDDEN));
}

static void run_linear_from_heads(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    backend->linear(backend, invocation_get_pass(invocation),
                    (backend_input){CHECK_ATTENTION_OUTPUT}, invocation->model->o,
                    invocation_get_output(invocation, CHECK_HIDDEN));
}

/* The hint names the operand that the operation itself reads, which a backend must not overwrite.
 */
static backend_output get_hinted_output(const check_invocation *invocation,
                                        const backend_input *input) {
    backend_output output = invocation_get_output(invocation, CHECK_AUX);
    output.next_norm = &input->norm;
    return output;
}

static void run_linear_from_float32(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    backend_input input = invocation_get_input(invocation, invocation->model->final_norm);
    backend->linear(backend, invocation_get_pass(invocation), input,
                    invocation->model->square_matrix, get_hinted_output(invocation, &input));
}

static void run_gated_mlp(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    const check_model *m = invocation->model;
    backend->gated_mlp(backend, invocation_get_pass(invocation),
                       invocation_get_input(invocation, m->mlp_norm), &m->mlp,
                       invocation_get_output(invocation, CHECK_HIDDEN));
}

/* VARIANT_NO_NORM_STORE: no shared expert, and routing weights that are not renormalized. */
static void run_moe(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    moe_op op = invocation->model->experts;
    op.renormalizes = !(invocation->flags & VARIANT_NO_NORM_STORE);
    if (invocation->flags & VARIANT_NO_NORM_STORE) {
        op.shared = nullptr;
        op.shared_gate = nullptr;
    }
    backend->moe(backend, invocation_get_pass(invocation),
                 (backend_input){CHECK_HIDDEN, invocation->model->moe_norm}, &op,
                 invocation_get_output(invocation, CHECK_HIDDEN));
}

static void run_add_rmsnorm(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    backend_input input = invocation_get_input(invocation, invocation->model->final_norm);
    backend->add_rmsnorm(backend, invocation_get_pass(invocation), input,
                         get_hinted_output(invocation, &input));
}

static void run_conv1d(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    const check_model *m = invocation->model;
    backend->linear(backend, invocation_get_pass(invocation),
                    (backend_input){CHECK_HIDDEN, m->final_norm}, m->conv_projection,
                    (backend_output){CHECK_CONV_DYNAMIC, OUTPUT_STORE});
    conv1d_op op = m->conv;
    op.first_tap = invocation->flags & VARIANT_NO_NORM_STORE ? 0 : op.kernel_size;
    backend_input input = invocation_get_input(invocation, m->final_norm);
    backend->conv1d(backend, invocation_get_pass(invocation), input, &op,
                    get_hinted_output(invocation, &input));
}

typedef struct {
    forward_fn *forward;
    uint32_t flags;
    backend_buffer input, output; /* the output is hidden_size wide */
    float size;                   /* magnitude of both buffers' initial contents */
    int32_t rounding_count;
} layer_check;

static bool compare_layer(kernel_checker *checker, layer_check c) {
    const batch_header *p = checker_build_batch(checker);
    int32_t row_count =
        p->passes[c.flags & VARIANT_DRAFT_PASS ? PASS_DRAFT : PASS_TARGET].row_count;
    int32_t hidden = checker->shape->hidden_size,
            q_size = checker->shape->head_count * checker->shape->head_dim;
    float *before = checker_create_random_rows(checker, row_count, hidden, c.size);
    bool ok = checker_write_random(checker, c.input, row_count,
                                   c.input == CHECK_ATTENTION_OUTPUT ? q_size : hidden, c.size) &&
              checker_write(checker, c.output, row_count, hidden, before) &&
              checker_run_step(checker, p, c.forward, c.flags) &&
              checker_compare_buffer(checker, c.output, row_count, hidden,
                                     c.flags & VARIANT_NO_NORM_STORE ? nullptr : before,
                                     c.rounding_count);
    free(before);
    return ok ||
           error_prefix(checker->err, "%s pass", c.flags & VARIANT_DRAFT_PASS ? "draft" : "target");
}

/* Runs the check as given, then with `flags` and inputs of magnitude `size`. */
static bool compare_both(kernel_checker *checker, layer_check c, uint32_t flags, float size) {
    if (!compare_layer(checker, c)) return false;
    c.flags = flags;
    c.size = size;
    return compare_layer(checker, c);
}

bool check_embed(kernel_checker *checker) {
    layer_check c = {run_embed, VARIANT_NO_NORM_STORE, CHECK_HIDDEN, CHECK_HIDDEN, 1, 1};
    return compare_both(checker, c, VARIANT_DRAFT_PASS | VARIANT_NO_NORM_STORE, 1);
}

bool check_linear_from_heads(kernel_checker *checker) {
    layer_check c = {run_linear_from_heads, 0, CHECK_ATTENTION_OUTPUT,
                     CHECK_HIDDEN,          1, MATMUL_ROUNDINGS};
    return compare_both(checker, c, VARIANT_DRAFT_PASS | VARIANT_NO_NORM_STORE, ABOVE_FLOAT16_MAX);
}

bool check_gated_mlp(kernel_checker *checker) {
    /* Three products, and silu(gate) * up doubles the effect of an error in their input. */
    layer_check c = {run_gated_mlp, 0, CHECK_HIDDEN, CHECK_HIDDEN, 1, 4 * MATMUL_ROUNDINGS};
    return compare_both(checker, c, VARIANT_DRAFT_PASS | VARIANT_NO_NORM_STORE,
                        ABOVE_FLOAT16_MAX / 100);
}

/* Rounding must not change the routing, so only the selected experts score above zero. The last
 * expert is selected by most rows, so that it gets more rows than one GEMM tile holds. */
static void choose_experts(kernel_checker *checker, float *row) {
    const check_shape *s = checker->shape;
    for (int32_t e = 0; e < s->expert_count; e++) row[e] = -fabsf(row[e]);
    for (int32_t n = 0; n < s->active_expert_count;) {
        bool takes_hot_expert = !n && check_random_below(&checker->random, 4);
        int32_t e = takes_hot_expert ? s->expert_count - 1
                                     : check_random_below(&checker->random, s->expert_count);
        if (row[e] > 0) continue;
        row[e] = 1e-4f - row[e];
        n++;
    }
}

bool check_moe(kernel_checker *checker) {
    if (!checker->subject->experts.router) return true;
    const batch_header *p = checker_build_batch(checker);
    int32_t width = checker->shape->hidden_size;
    bool ok = true;
    for (batch_pass pass = PASS_TARGET; ok && pass <= PASS_DRAFT; pass++) {
        int32_t row_count = p->passes[pass].row_count;
        float *rows = checker_create_random_rows(checker, row_count, width, 1);
        for (int32_t row = 0; row < row_count; row++) choose_experts(checker, rows + row * width);
        /* As the MLP, and the routing weights are exponentials of scores that reach 3. */
        ok =
            checker_write(checker, CHECK_HIDDEN, row_count, width, rows) &&
            checker_run_step(checker, p, run_moe,
                             pass == PASS_DRAFT ? VARIANT_DRAFT_PASS | VARIANT_NO_NORM_STORE : 0) &&
            checker_compare_buffer(checker, CHECK_HIDDEN, row_count, width,
                                   pass == PASS_DRAFT ? nullptr : rows,
                                   4 * MATMUL_ROUNDINGS + 3 * 3);
        free(rows);
    }
    return ok;
}

bool check_linear_from_float32(kernel_checker *checker) {
    layer_check c = {run_linear_from_float32, 0, CHECK_HIDDEN, CHECK_AUX, 1, MATMUL_ROUNDINGS};
    return compare_both(checker, c, VARIANT_NO_NORM_STORE, ABOVE_FLOAT16_MAX);
}

bool check_add_rmsnorm(kernel_checker *checker) {
    layer_check c = {run_add_rmsnorm, 0, CHECK_HIDDEN, CHECK_AUX, 1, 1};
    return compare_both(checker, c, VARIANT_DRAFT_PASS | VARIANT_NO_NORM_STORE, ABOVE_FLOAT16_MAX);
}

/* A convolution sums so few terms that its errors do not average out: count each twice. */
bool check_conv1d(kernel_checker *checker) {
    layer_check c = {run_conv1d, VARIANT_DRAFT_PASS,  CHECK_HIDDEN, CHECK_AUX,
                     1,          4 * MATMUL_ROUNDINGS};
    return compare_both(checker, c, VARIANT_NO_NORM_STORE, 1);
}

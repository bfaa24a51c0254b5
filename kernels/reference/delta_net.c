/* delta_net.c: the reference gated delta net. Instead of replaying rows, it stores the whole state
 * after each row of a tree and continues from the accepted one. */
#include <math.h>

#include "kernels/reference/reference.h"

constexpr int DIM = DELTA_HEAD_DIM;

static int32_t count_channels(const backend_limits *l) {
    return (2 * l->delta_key_heads + l->delta_value_heads) * DIM;
}

/* A state is the last inputs of the convolution, oldest first, then S[value head][k][v]. */
static size_t count_floats(const backend_limits *l) {
    return (size_t)count_channels(l) * DELTA_CONV_WIDTH + (size_t)l->delta_value_heads * DIM * DIM;
}

size_t reference_state_bytes(const backend_limits *limits) {
    return (size_t)limits->state_tree_rows * count_floats(limits) * sizeof(float);
}

/* The state after a row of the slot's last tree. It is made when first needed, as NaN. */
static float *get_state(reference *ref, const delta_net_op *op, int32_t slot, int32_t row) {
    const backend_limits *l = &ref->limits;
    reference_states *all = (reference_states *)op->states;
    assert(op->state_layer < all->layer_count && slot >= 0 && slot < l->state_count);
    assert(row < l->state_tree_rows);
    float **state =
        &all->states[(op->state_layer * l->state_count + slot) * l->state_tree_rows + row];
    if (!*state) {
        size_t byte_count = count_floats(l) * sizeof(float);
        *state = memset(mem_alloc(byte_count, 1), 0xff, byte_count);
        vec_push(&ref->allocations, *state);
    }
    return *state;
}

/* Appends a row to the convolution history, and computes q, k and v. */
static void convolve(const backend_limits *l, const delta_net_op *op, const float *input,
                     float *window, float *out) {
    int32_t n = count_channels(l);
    const float *weights = reference_get_values(op->conv, DELTA_CONV_WIDTH * n);
    memmove(window, window + n, (size_t)((DELTA_CONV_WIDTH - 1) * n) * sizeof *window);
    memcpy(window + (DELTA_CONV_WIDTH - 1) * n, input, (size_t)n * sizeof *window);
    for (int32_t c = 0; c < n; c++) {
        double sum = 0;
        for (int32_t t = 0; t < DELTA_CONV_WIDTH; t++)
            sum += (double)weights[t * n + c] * window[t * n + c];
        out[c] = (float)(sum * reference_sigmoid(sum));
    }
    for (int32_t head = 0; head < 2 * l->delta_key_heads; head++, out += DIM) {
        double squares = 1e-6;
        for (int32_t i = 0; i < DIM; i++) squares += (double)out[i] * out[i];
        double length = sqrt(squares) * (head < l->delta_key_heads ? sqrt(DIM) : 1);
        for (int32_t i = 0; i < DIM; i++) out[i] = (float)(out[i] / length);
    }
}

static void apply_delta_rule(float (*s)[DIM], const float *q, const float *k, const float *v,
                             double decay, double beta, float *out) {
    double recalled[DIM] = {}, read[DIM] = {};
    for (int32_t i = 0; i < DIM; i++) {
        for (int32_t j = 0; j < DIM; j++) recalled[j] += decay * s[i][j] * k[i];
    }
    for (int32_t i = 0; i < DIM; i++) {
        for (int32_t j = 0; j < DIM; j++) {
            s[i][j] = (float)(decay * s[i][j] + k[i] * beta * (v[j] - recalled[j]));
            read[j] += (double)s[i][j] * q[i];
        }
    }
    for (int32_t j = 0; j < DIM; j++) out[j] = (float)read[j];
}

typedef struct {
    reference_rows qkv, z, a, b;
    backend_buffer output;
} projections;

static void advance(const reference *ref, const delta_net_op *op, const projections *x, int32_t row,
                    float *state) {
    const backend_limits *l = &ref->limits;
    int32_t key_count = l->delta_key_heads, value_count = l->delta_value_heads;
    float *mixed = mem_alloc((size_t)count_channels(l), sizeof *mixed);
    convolve(l, op, rows_get_row(x->qkv, row), state, mixed);
    float (*matrices)[DIM][DIM] = (void *)(state + DELTA_CONV_WIDTH * count_channels(l));
    for (int32_t head = 0; head < value_count; head++) {
        int32_t key = op->tiles_key_heads ? head % key_count : head / (value_count / key_count);
        double a =
            rows_get_row(x->a, row)[head] + reference_get_values(op->a_bias, value_count)[head];
        double softplus = fmax(a, 0) + log1p(exp(-fabs(a)));
        float *out = reference_get_row(ref, x->output, row, value_count * DIM) + head * DIM;
        apply_delta_rule(matrices[head], mixed + key * DIM, mixed + (key_count + key) * DIM,
                         mixed + (2 * key_count + head) * DIM,
                         exp(reference_get_values(op->rates, value_count)[head] * softplus),
                         reference_sigmoid(rows_get_row(x->b, row)[head]), out);
        reference_normalize(out, DIM, op->head_norm);
        const float *z = rows_get_row(x->z, row) + head * DIM;
        for (int32_t j = 0; j < DIM; j++) out[j] *= (float)(z[j] * reference_sigmoid(z[j]));
    }
    free(mixed);
}

static void run_seq(reference *ref, const delta_net_op *op, const projections *x,
                    const batch_sequence *seq) {
    const batch_state *s = &seq->state;
    size_t byte_count = count_floats(&ref->limits) * sizeof(float);
    float *state = get_state(ref, op, s->slot, 0);
    float *saved = s->save_slot < 0 ? nullptr : get_state(ref, op, s->save_slot, 0);
    int32_t until_save_count = s->save_after_count;
    assert(!(s->accepted_row_mask & 1) && (!s->accepted_row_mask || s->source_slot == s->slot));
    if (s->source_slot < 0) memset(state, 0, byte_count);
    if (s->source_slot >= 0) memmove(state, get_state(ref, op, s->source_slot, 0), byte_count);
    if (saved && until_save_count == 0) memcpy(saved, state, byte_count);
    for (int32_t row = 1; row < BATCH_MAX_TREE_ROWS; row++) {
        if (!(s->accepted_row_mask >> row & 1)) continue;
        memcpy(state, get_state(ref, op, s->slot, row), byte_count);
        if (--until_save_count == 0 && saved) memcpy(saved, state, byte_count);
    }
    for (int32_t i = 0, row = seq->first_row; i < seq->row_count; i++, row++) {
        if (seq->kind == SEQ_DECODE && i > 0) {
            int32_t parent = batch_get_rows(ref->batch, PASS_TARGET)[row].parent;
            float *own = get_state(ref, op, s->slot, i);
            advance(ref, op, x, row, memcpy(own, get_state(ref, op, s->slot, parent), byte_count));
            continue;
        }
        advance(ref, op, x, row, state);
        if (--until_save_count == 0 && saved) memcpy(saved, state, byte_count);
    }
    assert(!saved || until_save_count <= 0);
}

void reference_gated_delta_net(compute_backend *backend, backend_input input,
                               const delta_net_op *op, backend_buffer output) {
    reference *ref = reference_get_running(backend);
    int32_t width = reference_get_matrix(op->qkv)->column_count;
    reference_rows normed = rows_load(ref, PASS_TARGET, input, width);
    projections x = {rows_multiply(normed, op->qkv, nullptr), rows_multiply(normed, op->z, nullptr),
                     rows_multiply(normed, op->a, nullptr), rows_multiply(normed, op->b, nullptr),
                     output};
    assert(x.qkv.width == count_channels(&ref->limits) && x.z.width == x.a.width * DIM);
    for (int32_t i = 0; i < ref->batch->passes[PASS_TARGET].sequence_count; i++) {
        run_seq(ref, op, &x, &batch_get_sequences(ref->batch, PASS_TARGET)[i]);
    }
    free(normed.values);
    free(x.qkv.values);
    free(x.z.values);
    free(x.a.values);
    free(x.b.values);
}

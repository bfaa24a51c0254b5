/* layers.c: the reference operations that touch neither KV nor logits. */
#include <math.h>

#include "kernels/reference/reference.h"

void reference_embed(compute_backend *backend, batch_pass pass, const backend_matrix *table,
                     float scale, backend_output output) {
    assert(output.mode == OUTPUT_STORE);
    reference *ref = reference_get_running(backend);
    const weight_view *w = reference_get_matrix(table);
    for (int32_t row = 0; row < ref->batch->passes[pass].row_count; row++) {
        int32_t token = batch_get_rows(ref->batch, pass)[row].token;
        assert(token >= 0 && token < w->row_count);
        float *hidden = reference_get_row(ref, output.buffer, row, w->column_count);
        weight_read_row(w, token, hidden);
        for (int32_t i = 0; i < w->column_count; i++) hidden[i] *= scale;
    }
}

void reference_linear(compute_backend *backend, batch_pass pass, backend_input input,
                      const backend_matrix *weight, backend_output output) {
    reference *ref = reference_get_running(backend);
    reference_rows x = rows_load(ref, pass, input, reference_get_matrix(weight)->column_count);
    rows_store(ref, output, rows_multiply(x, weight, nullptr));
    free(x.values);
}

void reference_add_rmsnorm(compute_backend *backend, batch_pass pass, backend_input input,
                           backend_output output) {
    reference *ref = reference_get_running(backend);
    rows_store(ref, output, rows_load(ref, pass, input, ref->limits.hidden_size));
}

void reference_output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                           const backend_matrix *gate, backend_buffer heads) {
    reference *ref = reference_get_running(backend);
    assert(ref->limits.has_output_gate);
    reference_rows x = rows_load(ref, pass, input, reference_get_matrix(gate)->column_count);
    reference_rows y = rows_multiply(x, gate, nullptr);
    for (int32_t row = 0; row < y.n; row++) {
        float *attended = reference_get_row(ref, heads, row, y.width);
        for (int32_t i = 0; i < y.width; i++)
            attended[i] *= (float)reference_sigmoid(rows_get_row(y, row)[i]);
    }
    free(x.values);
    free(y.values);
}

static reference_rows gated_mlp(reference_rows x, mlp_weights w) {
    reference_rows gate = rows_multiply(x, w.gate, nullptr), up = rows_multiply(x, w.up, nullptr);
    assert(up.width == gate.width);
    for (int32_t i = 0; i < up.n * up.width; i++) {
        up.values[i] *= (float)(gate.values[i] * reference_sigmoid(gate.values[i]));
    }
    reference_rows down = rows_multiply(up, w.down, nullptr);
    free(gate.values);
    free(up.values);
    return down;
}

void reference_gated_mlp(compute_backend *backend, batch_pass pass, backend_input input,
                         const mlp_weights *mlp, backend_output output) {
    reference *ref = reference_get_running(backend);
    const weight_view *shape = reference_get_matrix(mlp->gate);
    assert(shape->row_count <= ref->limits.intermediate_size);
    reference_rows x = rows_load(ref, pass, input, shape->column_count);
    rows_store(ref, output, gated_mlp(x, *mlp));
    free(x.values);
}

static void add_expert(reference_rows x, mlp_weights w, double routing_weight, float *sum) {
    reference_rows y = gated_mlp(x, w);
    for (int32_t i = 0; i < y.width; i++) sum[i] += (float)(routing_weight * y.values[i]);
    free(y.values);
}

/* How many experts come before this one. */
static int32_t get_expert_rank(reference_rows logits, int32_t expert) {
    int32_t rank = 0;
    for (int32_t e = 0; e < logits.width; e++) {
        float other = logits.values[e], own = logits.values[expert];
        rank += other > own || (other == own && e < expert);
    }
    return rank;
}

/* `x` is one row. */
static void run_moe_row(reference_rows x, const moe_op *op, float *sum) {
    const reference_experts *set = (const reference_experts *)op->experts;
    reference_rows logits = rows_multiply(x, op->router, nullptr);
    assert(logits.width == set->n);
    double best = -INFINITY, total = 0;
    for (int32_t e = 0; e < set->n; e++) best = fmax(best, logits.values[e]);
    for (int32_t e = 0; e < set->n; e++) {
        bool counts = !op->renormalizes || get_expert_rank(logits, e) < op->active_expert_count;
        if (counts) total += exp(logits.values[e] - best);
    }
    for (int32_t e = 0; e < set->n; e++) {
        if (get_expert_rank(logits, e) >= op->active_expert_count) continue;
        add_expert(x, set->experts[e], exp(logits.values[e] - best) / total, sum);
    }
    free(logits.values);
    if (!op->shared) return;
    reference_rows gate = rows_multiply(x, op->shared_gate, nullptr);
    add_expert(x, ((const reference_experts *)op->shared)->experts[0],
               reference_sigmoid(gate.values[0]), sum);
    free(gate.values);
}

void reference_moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
                   backend_output output) {
    assert(input.norm.weight);
    reference *ref = reference_get_running(backend);
    assert(op->active_expert_count <=
           MIN(ref->limits.active_expert_count, BACKEND_MAX_ACTIVE_EXPERTS));
    int32_t width = reference_get_matrix(op->router)->column_count;
    reference_rows x = rows_load(ref, pass, input, width);
    reference_rows y = rows_create(x.n, width);
    for (int32_t row = 0; row < x.n; row++) {
        run_moe_row((reference_rows){1, width, rows_get_row(x, row)}, op, rows_get_row(y, row));
    }
    rows_store(ref, output, y);
    free(x.values);
}

void reference_conv1d(compute_backend *backend, batch_pass pass, backend_input input,
                      const conv1d_op *op, backend_output output) {
    reference *ref = reference_get_running(backend);
    int32_t width = op->width, group_count = width / op->group_size;
    int32_t tap_end = op->first_tap + op->kernel_size;
    const reference_vector *base = (const reference_vector *)op->base;
    assert(input.buffer != output.buffer && tap_end * width <= base->n);
    reference_rows x = rows_load(ref, pass, input, width), y = rows_create(x.n, width);
    for (int32_t row = 0; row < x.n; row++) {
        int32_t t =
            row - batch_get_sequences(ref->batch, pass)[batch_get_rows(ref->batch, pass)[row].seq]
                      .first_row;
        const float *dynamic = reference_get_row(ref, op->dynamic, row, tap_end * group_count);
        for (int32_t c = 0; c < width; c++) {
            double sum = 0;
            for (int32_t o = 0; o <= t && o < op->kernel_size; o++) {
                int32_t tap = op->first_tap + o;
                double weight = base->values[tap * width + c];
                weight += dynamic[tap * group_count + c / op->group_size];
                sum += weight * rows_get_row(x, row - o)[c];
            }
            rows_get_row(y, row)[c] = (float)sum;
        }
    }
    rows_store(ref, output, y);
    free(x.values);
}

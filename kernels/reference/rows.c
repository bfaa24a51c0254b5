/* rows.c: the norm and the matrix product that every reference operation is made of. */
#include <math.h>

#include "kernels/reference/reference.h"

reference_rows rows_create(int32_t n, int32_t width) {
    return (reference_rows){n, width, mem_alloc((size_t)n * (size_t)width, sizeof(float))};
}

void reference_normalize(float *x, int32_t n, rms_norm norm) {
    if (!norm.weight) return;
    const float *weight = reference_get_values(norm.weight, n);
    double squares = 0;
    for (int32_t i = 0; i < n; i++) squares += (double)x[i] * x[i];
    double root = sqrt(squares / n + norm.epsilon);
    for (int32_t i = 0; i < n; i++) x[i] = (float)(x[i] / root * weight[i]);
}

double reference_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

reference_rows rows_load(const reference *ref, batch_pass pass, backend_input input,
                         int32_t width) {
    bool is_float32 = ref->limits.buffers[input.buffer].type == BUFFER_TYPE_FLOAT32;
    assert(is_float32 ? width <= ref->limits.hidden_size : !input.norm.weight);
    reference_rows x = rows_create(ref->batch->passes[pass].row_count, width);
    for (int32_t row = 0; row < x.n; row++) {
        const float *from = reference_get_row(ref, input.buffer, row, width);
        memcpy(rows_get_row(x, row), from, (size_t)width * sizeof *from);
        reference_normalize(rows_get_row(x, row), width, input.norm);
    }
    return x;
}

void rows_store(reference *ref, backend_output output, reference_rows rows) {
    for (int32_t row = 0; row < rows.n; row++) {
        const float *from = rows_get_row(rows, row);
        float *to = reference_get_row(ref, output.buffer, row, rows.width);
        for (int32_t i = 0; i < rows.width; i++)
            to[i] = output.mode == OUTPUT_ADD ? to[i] + from[i] : from[i];
    }
    free(rows.values);
}

reference_rows rows_multiply(reference_rows x, const backend_matrix *matrix,
                             const backend_vector *bias) {
    const weight_view *w = reference_get_matrix(matrix);
    assert(w->column_count == x.width);
    reference_rows y = rows_create(x.n, w->row_count);
    float *weights = mem_alloc((size_t)w->column_count, sizeof *weights);
    for (int32_t out = 0; out < w->row_count; out++) {
        weight_read_row(w, out, weights);
        for (int32_t row = 0; row < x.n; row++) {
            const float *inputs = rows_get_row(x, row);
            double sum = bias ? reference_get_values(bias, w->row_count)[out] : 0;
            for (int32_t i = 0; i < w->column_count; i++) sum += (double)weights[i] * inputs[i];
            rows_get_row(y, row)[out] = (float)sum;
        }
    }
    free(weights);
    return y;
}

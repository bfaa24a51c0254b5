/* matmul.h: multithreaded GEMM of activation rows and weight matrices.
 *
 * Rows are packed once into a cpu_input, in chunks small enough to stay in a core's cache. A task
 * multiplies one chunk by one or a few panels, and applies the epilogue itself. */
#pragma once
#include "kernels/cpu/cpu.h"

constexpr int MAX_CHUNK_ROWS = 128;

typedef struct {
    const cpu_kernels *kernels;
    int32_t row_count, block_count, chunk_rows, chunk_count;
    uint8_t *data[INPUT_FORMAT_COUNT]; /* nullptr for a format that no matrix requires */
} cpu_input;

/* One panel's outputs for one chunk of rows. */
typedef struct {
    alignas(64) float rows[MAX_CHUNK_ROWS][PANEL_ROWS];
} cpu_panel_output;

/* A GEMM's input rows: norm(from[row_indices[i]]), or norm(from[i]) if row_indices is nullptr. */
typedef struct {
    cpu_rows from;
    int32_t row_count;
    const int32_t *row_indices;
    rms_norm norm;
} cpu_source;

/* The source that covers every row of `pass` in `input`. */
static inline cpu_source cpu_get_source(const cpu_backend *cpu, batch_pass pass,
                                        backend_input input) {
    return (cpu_source){cpu->buffers[input.buffer], cpu->batch->passes[pass].row_count, nullptr,
                        input.norm};
}

/* Returns a row of `source`. If there is a norm, the result is in `scratch`, which holds `width`
 * floats. */
const float *cpu_load_row(const cpu_kernels *kernels, const cpu_source *source, int32_t row,
                          int32_t width, float *scratch);

/* Packs the rows in every format that `matrices` require; all must have the same column_count. The
 * result is valid until the next call. */
cpu_input cpu_input_load(cpu_backend *cpu, cpu_source source, const cpu_matrix *const *matrices,
                         int32_t matrix_count);
/* An unfilled input for m, backed by `data`. Tasks fill it with cpu_input_store_block or
 * cpu_input_store_row. */
cpu_input cpu_input_make(const cpu_backend *cpu, int32_t row_count, const cpu_matrix *m,
                         uint8_t *data);
/* Packs one block of columns for every row of a chunk. */
void cpu_input_store_block(const cpu_input *x, int32_t chunk, int32_t block,
                           const cpu_panel_output *values);
void cpu_input_store_row(const cpu_input *x, int32_t row, const float *values);

static inline int32_t cpu_get_chunk_rows(const cpu_input *x, int32_t chunk) {
    return MIN(x->chunk_rows, x->row_count - chunk * x->chunk_rows);
}

void cpu_multiply_panel(const cpu_input *x, int32_t chunk, const cpu_matrix *m, int32_t panel,
                        cpu_panel_output *out);
/* The `cycles` argument for thread_pool_run. */
int64_t cpu_estimate_multiply_cycles(const cpu_input *x, int32_t output_count);
/* to = m(x), or to += m(x) unless `overwrites`. Whole panels are written, so to.stride must include
 * the padding. */
void cpu_multiply(cpu_backend *cpu, const cpu_input *x, const cpu_matrix *m, cpu_rows to,
                  bool overwrites);
/* cpu_input_load followed by cpu_multiply, for one matrix. */
void cpu_multiply_rows(cpu_backend *cpu, cpu_source source, const backend_matrix *matrix,
                       cpu_rows to, bool overwrites);

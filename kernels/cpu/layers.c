/* layers.c: embedding, linear, gated MLP, RMSNorm and convolution operations. */
#include "kernels/cpu/matmul.h"

typedef struct {
    const batch_row *rows;
    const cpu_matrix *table;
    float scale;
    cpu_rows to;
} embed_job;

static void run_embed_task(void *context, int32_t row) {
    const embed_job *job = context;
    float *hidden = cpu_get_row(job->to, row);
    assert(job->rows[row].token >= 0 && job->rows[row].token < job->table->row_count);
    cpu_matrix_read_row(job->table, job->rows[row].token, hidden);
    for (int32_t i = 0; i < job->table->column_count; i++) hidden[i] *= job->scale;
}

void cpu_embed(compute_backend *backend, batch_pass pass, const backend_matrix *table, float scale,
               backend_output output) {
    assert(output.mode == OUTPUT_STORE);
    cpu_backend *cpu = (cpu_backend *)backend;
    embed_job job = {batch_get_rows(cpu->batch, pass), cpu_cast_matrix(table), scale,
                     cpu->buffers[output.buffer]};
    int32_t row_count = cpu->batch->passes[pass].row_count;
    thread_pool_run(cpu->thread_pool, row_count, 4LL * row_count * job.table->column_count,
                    run_embed_task, &job);
}

void cpu_linear(compute_backend *backend, batch_pass pass, backend_input input,
                const backend_matrix *weight, backend_output output) {
    cpu_backend *cpu = (cpu_backend *)backend;
    cpu_multiply_rows(cpu, cpu_get_source(cpu, pass, input), weight, cpu->buffers[output.buffer],
                      output.mode == OUTPUT_STORE);
}

typedef struct {
    const cpu_matrix *gate, *up;
    cpu_input x, intermediate;
} gate_up_job;

/* One panel each of the gate and up projections yields one block of the down projection's input. */
static void run_gate_up_task(void *context, int32_t index) {
    const gate_up_job *job = context;
    int32_t chunk = index / job->gate->panel_count, panel = index % job->gate->panel_count;
    cpu_panel_output gate, up;
    cpu_multiply_panel(&job->x, chunk, job->gate, panel, &gate);
    cpu_multiply_panel(&job->x, chunk, job->up, panel, &up);
    job->x.kernels->apply_swiglu(*gate.rows, *up.rows,
                                 cpu_get_chunk_rows(&job->x, chunk) * PANEL_ROWS);
    cpu_input_store_block(&job->intermediate, chunk, panel, &gate);
}

void cpu_gated_mlp(compute_backend *backend, batch_pass pass, backend_input input,
                   const mlp_weights *mlp, backend_output output) {
    cpu_backend *cpu = (cpu_backend *)backend;
    const cpu_matrix *gate = cpu_cast_matrix(mlp->gate), *up = cpu_cast_matrix(mlp->up);
    const cpu_matrix *down = cpu_cast_matrix(mlp->down);
    cpu_source source = cpu_get_source(cpu, pass, input);
    gate_up_job job = {gate, up, cpu_input_load(cpu, source, (const cpu_matrix *[]){gate, up}, 2),
                       cpu_input_make(cpu, source.row_count, down, cpu->intermediate_input)};
    thread_pool_run(cpu->thread_pool, job.x.chunk_count * gate->panel_count,
                    cpu_estimate_multiply_cycles(&job.x, 2 * gate->row_count), run_gate_up_task,
                    &job);
    cpu_multiply(cpu, &job.intermediate, down, cpu->buffers[output.buffer],
                 output.mode == OUTPUT_STORE);
}

/* A row-wise operation on float32 rows, with no GEMM. */
typedef struct {
    const cpu_backend *cpu;
    batch_pass pass;
    cpu_source source;
    backend_output output;
    const conv1d_op *conv;
} row_job;

static void run_add_rmsnorm_task(void *context, int32_t row) {
    const row_job *job = context;
    int32_t width = job->cpu->limits.hidden_size;
    alignas(64) float scratch[width];
    const float *x = cpu_load_row(job->cpu->kernels, &job->source, row, width, scratch);
    float *out = cpu_get_row(job->cpu->buffers[job->output.buffer], row);
    for (int32_t i = 0; i < width; i++)
        out[i] = job->output.mode == OUTPUT_ADD ? out[i] + x[i] : x[i];
}

void cpu_add_rmsnorm(compute_backend *backend, batch_pass pass, backend_input input,
                     backend_output output) {
    cpu_backend *cpu = (cpu_backend *)backend;
    row_job job = {cpu, pass, cpu_get_source(cpu, pass, input), output};
    thread_pool_run(cpu->thread_pool, job.source.row_count,
                    (int64_t)job.source.row_count * cpu->limits.hidden_size, run_add_rmsnorm_task,
                    &job);
}

static void run_conv1d_task(void *context, int32_t row) {
    const row_job *job = context;
    const cpu_backend *cpu = job->cpu;
    const conv1d_op *op = job->conv;
    int32_t width = op->width, group_count = width / op->group_size;
    int32_t seq = batch_get_rows(cpu->batch, job->pass)[row].seq;
    int32_t t = row - batch_get_sequences(cpu->batch, job->pass)[seq].first_row;
    alignas(64) float scratch[width];
    float *out = cpu_get_row(cpu->buffers[job->output.buffer], row);
    if (job->output.mode == OUTPUT_STORE) memset(out, 0, sizeof scratch);
    for (int32_t lag = 0; lag <= MIN(t, op->kernel_size - 1); lag++) {
        int32_t tap = op->first_tap + lag;
        const float *base = cpu_cast_vector(op->base) + tap * width;
        const float *dynamic = cpu_get_row(cpu->buffers[op->dynamic], row) + tap * group_count;
        const float *x = cpu_load_row(cpu->kernels, &job->source, row - lag, width, scratch);
        for (int32_t group = 0, i = 0; group < group_count; group++) {
            for (; i < (group + 1) * op->group_size; i++)
                out[i] += (base[i] + dynamic[group]) * x[i];
        }
    }
}

void cpu_conv1d(compute_backend *backend, batch_pass pass, backend_input input, const conv1d_op *op,
                backend_output output) {
    cpu_backend *cpu = (cpu_backend *)backend;
    assert(input.buffer != output.buffer);
    row_job job = {cpu, pass, cpu_get_source(cpu, pass, input), output, op};
    thread_pool_run(cpu->thread_pool, job.source.row_count, 4LL * job.source.row_count * op->width,
                    run_conv1d_task, &job);
}

#include "kernels/cpu/matmul.h"

constexpr int LOAD_TASK_ROWS = 4;

/* The part size when n is divided evenly into the fewest parts of at most `limit`. */
static int32_t get_balanced_size(int32_t n, int32_t limit) {
    return n <= limit ? n : CEIL_DIV(n, CEIL_DIV(n, limit));
}

static cpu_tiles get_tiles(const cpu_input *x, cpu_input_format format, int32_t chunk) {
    int32_t row_count = cpu_get_chunk_rows(x, chunk);
    size_t row_bytes = (size_t)x->block_count * cpu_get_input_block_bytes(format);
    return (cpu_tiles){x->data[format] + (size_t)(chunk * x->chunk_rows) * row_bytes, row_count,
                       format >= INPUT_INT8
                           ? row_count
                           : get_balanced_size(row_count, x->kernels->float_tile_rows)};
}

cpu_input cpu_input_make(const cpu_backend *cpu, int32_t row_count, const cpu_matrix *m,
                         uint8_t *data) {
    assert(m->column_count % BLOCK_COLS == 0);
    cpu_input x = {cpu->kernels, row_count, m->block_count,
                   get_balanced_size(row_count, MAX_CHUNK_ROWS),
                   CEIL_DIV(row_count, MAX_CHUNK_ROWS)};
    x.data[cpu_select_input_format(cpu->kernels, m)] = data;
    return x;
}

void cpu_input_store_block(const cpu_input *x, int32_t chunk, int32_t block,
                           const cpu_panel_output *values) {
    for (cpu_input_format format = 0; format < INPUT_FORMAT_COUNT; format++) {
        if (!x->data[format]) continue;
        cpu_tiles tiles = get_tiles(x, format, chunk);
        size_t block_bytes = cpu_get_input_block_bytes(format);
        for (int32_t first = 0; first < tiles.row_count; first += tiles.tile_rows) {
            int32_t n = MIN(tiles.tile_rows, tiles.row_count - first);
            uint8_t *to = tiles.data + (size_t)(first * x->block_count + block * n) * block_bytes;
            x->kernels->pack_input(format, values->rows[first], n, to, block_bytes);
        }
    }
}

void cpu_input_store_row(const cpu_input *x, int32_t row, const float *values) {
    for (cpu_input_format format = 0; format < INPUT_FORMAT_COUNT; format++) {
        if (!x->data[format]) continue;
        cpu_tiles tiles = get_tiles(x, format, row / x->chunk_rows);
        size_t block_bytes = cpu_get_input_block_bytes(format);
        int32_t row_in_tile = row % x->chunk_rows % tiles.tile_rows,
                first = row % x->chunk_rows - row_in_tile;
        uint8_t *to = tiles.data + (size_t)(first * x->block_count + row_in_tile) * block_bytes;
        size_t stride = (size_t)MIN(tiles.tile_rows, tiles.row_count - first) * block_bytes;
        x->kernels->pack_input(format, values, x->block_count, to, stride);
    }
}

const float *cpu_load_row(const cpu_kernels *kernels, const cpu_source *source, int32_t row,
                          int32_t width, float *scratch) {
    const float *values =
        cpu_get_row(source->from, source->row_indices ? source->row_indices[row] : row);
    if (!source->norm.weight) return values;
    kernels->apply_rmsnorm(values, width, cpu_cast_vector(source->norm.weight),
                           source->norm.epsilon, scratch);
    return scratch;
}

typedef struct {
    cpu_source source;
    cpu_input x;
} load_job;

static void run_load_task(void *context, int32_t index) {
    const load_job *job = context;
    const cpu_source *source = &job->source;
    int32_t width = job->x.block_count * BLOCK_COLS, first = index * LOAD_TASK_ROWS;
    alignas(64) float normed[width];
    for (int32_t row = first; row < MIN(first + LOAD_TASK_ROWS, source->row_count); row++) {
        cpu_input_store_row(&job->x, row, cpu_load_row(job->x.kernels, source, row, width, normed));
    }
}

cpu_input cpu_input_load(cpu_backend *cpu, cpu_source source, const cpu_matrix *const *matrices,
                         int32_t matrix_count) {
    load_job job = {source, cpu_input_make(cpu, source.row_count, matrices[0], nullptr)};
    for (int32_t i = 0; i < matrix_count; i++) {
        cpu_input_format format = cpu_select_input_format(cpu->kernels, matrices[i]);
        job.x.data[format] = cpu->inputs[format];
    }
    thread_pool_run(cpu->thread_pool, CEIL_DIV(source.row_count, LOAD_TASK_ROWS),
                    (int64_t)source.row_count * matrices[0]->column_count, run_load_task, &job);
    return job.x;
}

void cpu_multiply_panel(const cpu_input *x, int32_t chunk, const cpu_matrix *m, int32_t panel,
                        cpu_panel_output *out) {
    assert(m->block_count == x->block_count);
    thread_pool_record_streams(cpu_matrix_get_block(m, panel, 0), m->stream_bytes, m->stream_count);
    cpu_tiles tiles = get_tiles(x, cpu_select_input_format(x->kernels, m), chunk);
    if (cpu_matrix_has_codes(m)) {
        x->kernels->multiply_codes(m, panel, tiles, *out->rows);
    } else {
        x->kernels->multiply_floats(m, panel, tiles, *out->rows);
    }
}

int64_t cpu_estimate_multiply_cycles(const cpu_input *x, int32_t output_count) {
    return (int64_t)output_count * x->block_count * (x->row_count + 2);
}

typedef struct {
    const cpu_input *x;
    const cpu_matrix *m;
    cpu_rows to;
    bool overwrites;
} multiply_job;

static void run_multiply_task(void *context, int32_t index) {
    const multiply_job *job = context;
    const cpu_input *x = job->x;
    int32_t chunk = index / job->m->panel_count, panel = index % job->m->panel_count;
    cpu_panel_output out;
    cpu_multiply_panel(x, chunk, job->m, panel, &out);
    x->kernels->store_output(*out.rows, cpu_get_chunk_rows(x, chunk),
                             cpu_get_row(job->to, chunk * x->chunk_rows) + panel * PANEL_ROWS,
                             job->to.stride, job->overwrites);
}

void cpu_multiply(cpu_backend *cpu, const cpu_input *x, const cpu_matrix *m, cpu_rows to,
                  bool overwrites) {
    assert((size_t)m->panel_count * PANEL_ROWS <= to.stride);
    thread_pool_run(cpu->thread_pool, x->chunk_count * m->panel_count,
                    cpu_estimate_multiply_cycles(x, m->row_count), run_multiply_task,
                    &(multiply_job){x, m, to, overwrites});
}

void cpu_multiply_rows(cpu_backend *cpu, cpu_source source, const backend_matrix *matrix,
                       cpu_rows to, bool overwrites) {
    const cpu_matrix *m = cpu_cast_matrix(matrix);
    cpu_input x = cpu_input_load(cpu, source, &m, 1);
    cpu_multiply(cpu, &x, m, to, overwrites);
}

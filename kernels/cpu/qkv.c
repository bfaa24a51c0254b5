/* qkv.c: the operations that write the KV cache: QKV projection with RoPE, and KV copies. */
#include <math.h>

#include "kernels/cpu/matmul.h"

typedef struct {
    const cpu_backend *cpu;
    const qkv_op *op;
    const batch_row *rows;
    const int32_t *row_indices; /* the accepted rows, with uses_draft_kv_slots */
    cpu_input x;
    int32_t query_head_count;
    backend_buffer query;
} qkv_job;

static void run_rope_table_task(void *context, int32_t row) {
    const qkv_job *job = context;
    const float *frequencies = cpu_cast_vector(job->op->rope_frequencies);
    float *rope_cos_sin = cpu_get_row(job->cpu->rope_cos_sin, row), sine, cosine;
    for (int32_t i = 0, half = job->op->kv.head_dim / 2; i < half; i++) {
        sincosf((float)job->rows[row].rope_position * frequencies[i], &sine, &cosine);
        rope_cos_sin[i] = cosine * job->op->rope_scale;
        rope_cos_sin[half + i] = sine * job->op->rope_scale;
    }
}

static void update_rope_table(cpu_backend *cpu, batch_pass pass, qkv_job *job) {
    const qkv_op *op = job->op;
    if (cpu->rope_cache_key.frequencies == op->rope_frequencies &&
        cpu->rope_cache_key.scale == op->rope_scale && cpu->rope_cache_key.pass == pass) {
        return;
    }
    cpu->rope_cache_key.frequencies = op->rope_frequencies;
    cpu->rope_cache_key.scale = op->rope_scale;
    cpu->rope_cache_key.pass = pass;
    int32_t row_count = cpu->batch->passes[pass].row_count;
    thread_pool_run(cpu->thread_pool, row_count, 20LL * row_count * op->kv.head_dim,
                    run_rope_table_task, job);
}

typedef enum { PROJECTION_QUERY, PROJECTION_KEY, PROJECTION_VALUE } projection_kind;

static void apply_qkv_epilogue(const qkv_job *job, projection_kind kind, int32_t head, int32_t row,
                               float *x) {
    const qkv_op *op = job->op;
    const cpu_kernels *kernels = job->cpu->kernels;
    int32_t n = op->kv.head_dim;
    const float *bias =
        cpu_cast_vector((const backend_vector *[]){op->q_bias, op->k_bias, op->v_bias}[kind]);
    for (int32_t i = 0; bias && i < n; i++) x[i] += bias[head * n + i];
    if (kind != PROJECTION_VALUE) {
        rms_norm norm = kind == PROJECTION_KEY ? op->k_norm : op->q_norm;
        if (norm.weight)
            kernels->apply_rmsnorm(x, n, cpu_cast_vector(norm.weight), norm.epsilon, x);
        kernels->apply_rope(x, n, cpu_get_row(job->cpu->rope_cos_sin, row));
    }
    if (kind == PROJECTION_QUERY) {
        memcpy(cpu_get_row(job->cpu->buffers[job->query], row) + head * n, x,
               (size_t)n * sizeof *x);
        return;
    }
    const cpu_kv *kv = (const cpu_kv *)op->kv.cache;
    int32_t slot = job->row_indices ? job->rows[row].draft_kv_slot : job->rows[row].slot;
    uint8_t *subtile = cpu_kv_get_keys(kv, op->kv.layer, head, slot);
    if (kind == PROJECTION_VALUE) subtile += cpu_kv_get_values_offset(kv);
    kernels->store_kv_head(kv, subtile, slot, kind == PROJECTION_KEY, x);
}

/* Computes one head of Q, K or V for one chunk of rows. */
static void run_projection_task(void *context, int32_t index) {
    const qkv_job *job = context;
    const qkv_op *op = job->op;
    int32_t head_count = job->query_head_count + 2 * op->kv.head_count;
    int32_t chunk = index / head_count, head = index % head_count,
            panel_count = op->kv.head_dim / PANEL_ROWS;
    projection_kind kind = PROJECTION_QUERY;
    if (head >= job->query_head_count) {
        head -= job->query_head_count;
        kind = head < op->kv.head_count ? PROJECTION_KEY : PROJECTION_VALUE;
        head %= op->kv.head_count;
    }
    const cpu_matrix *m = cpu_cast_matrix((const backend_matrix *[]){op->q, op->k, op->v}[kind]);
    cpu_panel_output out[panel_count];
    for (int32_t i = 0; i < panel_count; i++) {
        cpu_multiply_panel(&job->x, chunk, m, head * panel_count + i, &out[i]);
    }
    for (int32_t i = 0; i < cpu_get_chunk_rows(&job->x, chunk); i++) {
        alignas(64) float x[MAX_HEAD_DIM];
        for (int32_t panel = 0; panel < panel_count; panel++) {
            job->cpu->kernels->store_output(out[panel].rows[i], 1, x + panel * PANEL_ROWS, 0, true);
        }
        int32_t row = chunk * job->x.chunk_rows + i;
        apply_qkv_epilogue(job, kind, head, job->row_indices ? job->row_indices[row] : row, x);
    }
}

void cpu_qkv_rope(compute_backend *backend, batch_pass pass, backend_input input, const qkv_op *op,
                  backend_buffer query) {
    cpu_backend *cpu = (cpu_backend *)backend;
    const batch_row *rows = batch_get_rows(cpu->batch, pass);
    cpu_source source = cpu_get_source(cpu, pass, input);
    if (op->uses_draft_kv_slots) {
        source.row_indices = cpu->row_indices;
        source.row_count = 0;
        for (int32_t row = 0; row < cpu->batch->passes[pass].row_count; row++) {
            if (rows[row].draft_kv_slot >= 0) cpu->row_indices[source.row_count++] = row;
        }
    }
    const cpu_matrix *q = cpu_cast_matrix(op->q);
    const cpu_matrix *matrices[] = {cpu_cast_matrix(op->k), cpu_cast_matrix(op->v), q};
    qkv_job job = {cpu,
                   op,
                   rows,
                   source.row_indices,
                   cpu_input_load(cpu, source, matrices, q ? 3 : 2),
                   q ? q->row_count / op->kv.head_dim : 0,
                   query};
    update_rope_table(cpu, pass, &job);
    int32_t head_count = job.query_head_count + 2 * op->kv.head_count;
    thread_pool_run(cpu->thread_pool, job.x.chunk_count * head_count,
                    cpu_estimate_multiply_cycles(&job.x, head_count * op->kv.head_dim),
                    run_projection_task, &job);
}

typedef struct {
    const batch_header *batch;
    const cpu_kv *kv;
} kv_copy_job;

static inline void copy_slot(const cpu_kv *kv, size_t element_bytes, kv_copy copy,
                             const uint8_t *from, uint8_t *to) {
    for (int is_key = 1; is_key >= 0; is_key--) {
        for (int32_t i = 0; i < kv->head_dim; i++) {
            memmove(to + element_bytes * cpu_kv_get_element_index(is_key, copy.destination_slot, i),
                    from + element_bytes * cpu_kv_get_element_index(is_key, copy.source_slot, i),
                    element_bytes);
        }
        cpu_kv_get_scales(kv, to)[copy.destination_slot % SUBTILE_SLOTS] =
            cpu_kv_get_scales(kv, from)[copy.source_slot % SUBTILE_SLOTS];
        from += cpu_kv_get_values_offset(kv);
        to += cpu_kv_get_values_offset(kv);
    }
}

/* Applies every KV copy, in order, to one head of one layer. */
static void run_kv_copy_task(void *context, int32_t index) {
    const kv_copy_job *job = context;
    cpu_kv kv = *job->kv;
    int32_t layer = index / kv.head_count, head = index % kv.head_count;
    for (int32_t i = 0; i < job->batch->kv_copy_count; i++) {
        kv_copy copy = batch_get_kv_copies(job->batch)[i];
        const uint8_t *from = cpu_kv_get_keys(&kv, layer, head, copy.source_slot);
        uint8_t *to = cpu_kv_get_keys(&kv, layer, head, copy.destination_slot);
        if (kv.is_8bit) {
            copy_slot(&kv, 1, copy, from, to);
        } else {
            copy_slot(&kv, 2, copy, from, to);
        }
    }
}

void cpu_copy_kv(compute_backend *backend, backend_kv_cache *kv) {
    cpu_backend *cpu = (cpu_backend *)backend;
    kv_copy_job job = {cpu->batch, (const cpu_kv *)kv};
    int32_t task_count = job.kv->layer_count * job.kv->head_count;
    thread_pool_run(cpu->thread_pool, task_count,
                    4LL * task_count * cpu->batch->kv_copy_count * job.kv->head_dim,
                    run_kv_copy_task, &job);
}

/* memory.c: allocates and uploads weights, allocates the KV cache, and copies activation rows
 * between host and device. */
#include <assert.h>
#include <pthread.h>

#include "kernels/cuda/device.h"
#include "kernels/quantization/half.h"

constexpr size_t STAGING_BYTES = 32 << 20;
constexpr size_t MAX_POOLED_BYTES = 128 << 20;
constexpr int MAX_PACK_THREADS = 32;
constexpr int MIN_WEIGHTS_PER_THREAD = 1 << 19; /* Amortizes thread creation. */

bool cuda_set_device(cuda_backend *cb) {
    return CUDA_TRY(&cb->stream, cudaSetDevice(cb->config.device_index));
}

void *cuda_allocate(cuda_backend *cb, size_t byte_count) {
    void *allocation = nullptr;
    if (!byte_count || !cuda_set_device(cb)) return nullptr;
    /* cudaMalloc rounds up to 2 MiB, which would waste too much memory on thousands of small
     * matrices. */
    bool is_pooled = cb->stream.has_memory_pool && byte_count < MAX_POOLED_BYTES;
    if (!cuda_stream_check_status(&cb->stream,
                                  is_pooled
                                      ? cudaMallocAsync(&allocation, byte_count, cb->stream.handle)
                                      : cudaMalloc(&allocation, byte_count),
                                  "allocation")) {
        error_prepend(&cb->stream.failure,
                      "GPU %d cannot allocate %zu MiB with %zu MiB already allocated",
                      cb->config.device_index, byte_count >> 20, cb->allocated_bytes >> 20);
        return nullptr;
    }
    vec_push(&cb->device_allocations, allocation);
    cb->allocated_bytes += byte_count;
    return allocation;
}

void *cuda_copy_to_host_heap(cuda_backend *cb, const void *source, size_t byte_count,
                             error_msg *err) {
    if (!cuda_stream_report_error(&cb->stream, err)) return nullptr;
    void *copy = mem_copy(source, 1, byte_count);
    vec_push(&cb->host_allocations, copy);
    return copy;
}

typedef struct {
    const weight_view *w;
    const cuda_matrix *m;
    int32_t first, end; /* N fragments */
    uint8_t *out;
    bool is_lossless, has_thread;
    pthread_t thread;
} pack_task;

static void *run_pack_task(void *context) {
    pack_task *p = context;
    p->is_lossless = true;
    for (int32_t n_frag = p->first; p->is_lossless && n_frag < p->end; n_frag++) {
        uint8_t *out = p->out + (size_t)(n_frag - p->first) * cuda_get_n_frag_bytes(p->m);
        p->is_lossless = cuda_pack_n_frag(p->w, p->m, n_frag, out);
    }
    return nullptr;
}

static bool pack_in_parallel(pack_task whole_task, int32_t thread_count) {
    pack_task tasks[MAX_PACK_THREADS];
    int32_t n_frag_count = whole_task.end - whole_task.first;
    int64_t useful_thread_count =
        (int64_t)n_frag_count * N_FRAG_ROWS * whole_task.m->column_count / MIN_WEIGHTS_PER_THREAD;
    int32_t task_count =
        (int32_t)MAX(1, MIN(MIN(thread_count, MAX_PACK_THREADS), useful_thread_count));
    for (int32_t i = task_count - 1; i >= 0; i--) {
        pack_task *p = &tasks[i];
        *p = whole_task;
        p->first = whole_task.first + n_frag_count * i / task_count;
        p->end = whole_task.first + n_frag_count * (i + 1) / task_count;
        p->out += (size_t)(p->first - whole_task.first) * cuda_get_n_frag_bytes(whole_task.m);
        p->has_thread = i > 0 && pthread_create(&p->thread, nullptr, run_pack_task, p) == 0;
        if (!p->has_thread) run_pack_task(p);
    }
    bool is_lossless = true;
    for (int32_t i = 0; i < task_count; i++) {
        if (tasks[i].has_thread) pthread_join(tasks[i].thread, nullptr);
        is_lossless &= tasks[i].is_lossless;
    }
    return is_lossless;
}

/* Pinning memory is slow, so the staging buffers grow on demand. */
static cuda_staging_buffer *acquire_staging_buffer(cuda_backend *cb, size_t byte_count) {
    cuda_stream *stream = &cb->stream;
    cuda_staging_buffer *buffer = &cb->staging_buffers[cb->next_staging_buffer];
    cb->next_staging_buffer ^= 1;
    if (!buffer->copy_done) {
        CUDA_TRY(stream, cudaEventCreateWithFlags(&buffer->copy_done, cudaEventDisableTiming));
    }
    if (stream->has_failed || !CUDA_TRY(stream, cudaEventSynchronize(buffer->copy_done)))
        return nullptr;
    if (buffer->capacity >= byte_count) return buffer;
    cudaFreeHost(buffer->bytes);
    buffer->bytes = nullptr;
    buffer->capacity = MIN(MAX(2 * byte_count, (size_t)1 << 20), STAGING_BYTES);
    return CUDA_TRY(stream, cudaMallocHost((void **)&buffer->bytes, buffer->capacity)) ? buffer
                                                                                       : nullptr;
}

/* Double-buffered: packs into one staging buffer while the other is being copied. Returns false if
 * conversion to m->format would change a value. */
static bool upload_matrix(cuda_backend *cb, const weight_view *w, const cuda_matrix *m) {
    cuda_stream *stream = &cb->stream;
    size_t n_frag_bytes = cuda_get_n_frag_bytes(m), byte_count = cuda_get_matrix_bytes(w);
    int32_t n_frag_count = CEIL_DIV(m->row_count, N_FRAG_ROWS);
    int32_t tiles_per_copy = (int32_t)(STAGING_BYTES / n_frag_bytes);
    assert(tiles_per_copy > 0);
    for (int32_t first = 0; first < n_frag_count && !stream->has_failed; first += tiles_per_copy) {
        size_t offset = first * n_frag_bytes,
               copy_bytes = MIN(tiles_per_copy * n_frag_bytes, byte_count - offset);
        cuda_staging_buffer *buffer = acquire_staging_buffer(cb, copy_bytes);
        if (!buffer) break;
        pack_task whole_task = {w, m, first, MIN(first + tiles_per_copy, n_frag_count),
                                buffer->bytes};
        if (!pack_in_parallel(whole_task, cb->config.thread_count)) return false;
        cuda_stream_memcpy(stream, (uint8_t *)m->data + offset, buffer->bytes, copy_bytes,
                           cudaMemcpyHostToDevice);
        cuda_stream_record_event(stream, buffer->copy_done, false);
    }
    return true;
}

static backend_matrix *create_matrix(compute_backend *backend, const weight_view *w,
                                     error_msg *err) {
    cuda_backend *cb = as_cuda_backend(backend);
    cuda_matrix m = cuda_get_matrix_layout(w);
    m.data = cuda_allocate(cb, cuda_get_matrix_bytes(w));
    /* Many FP16 checkpoints were converted from BF16, which has the faster kernel, so try BF16
     * first. */
    if (m.format == CUDA_F16) m.format = CUDA_BF16;
    if (!upload_matrix(cb, w, &m)) {
        m.format = CUDA_F16;
        upload_matrix(cb, w, &m);
    }
    return cuda_copy_to_host_heap(cb, &m, sizeof m, err);
}

static backend_vector *create_vector(compute_backend *backend, const float *values, int32_t count,
                                     error_msg *err) {
    cuda_backend *cb = as_cuda_backend(backend);
    void *vector = cuda_allocate(cb, cuda_get_vector_bytes(count));
    cuda_stream_memcpy(&cb->stream, vector, values, cuda_get_vector_bytes(count),
                       cudaMemcpyHostToDevice);
    cuda_stream_synchronize(&cb->stream);
    return cuda_stream_report_error(&cb->stream, err) ? vector : nullptr;
}

static backend_kv_cache *create_kv_cache(compute_backend *backend, int32_t layer_count,
                                         int32_t kv_head_count, int32_t head_dim, error_msg *err) {
    cuda_backend *cb = as_cuda_backend(backend);
    const backend_limits *limits = &cb->config.limits;
    if (head_dim != 64 && head_dim != 128 && head_dim != 256) {
        error_format(err, "head_dim is %d; the CUDA backend has kernels for 64, 128 and 256",
                     head_dim);
        return nullptr;
    }
    size_t vector_count =
        (size_t)layer_count * 2 * kv_head_count * limits->page_count * limits->page_size;
    cuda_kv kv = {.layer_count = layer_count, .head_count = kv_head_count, .head_dim = head_dim};
    kv.values = cuda_allocate(cb, vector_count * head_dim * (limits->kv_8bit ? 1 : 2));
    kv.scales = cuda_allocate(cb, limits->kv_8bit ? vector_count * sizeof(float) : 0);
    return cuda_copy_to_host_heap(cb, &kv, sizeof kv, err);
}

static size_t get_allocated_bytes(const compute_backend *backend) {
    return ((const cuda_backend *)backend)->allocated_bytes;
}

typedef struct {
    void *values;
    bool is_bf16;
    size_t stride, byte_count;
} row_buffer;

static row_buffer get_row_buffer(cuda_backend *cb, backend_buffer buffer, int32_t row_count) {
    cuda_buffer device_buffer = cb->buffers[buffer];
    row_buffer b = {device_buffer.values, device_buffer.is_bf16, (size_t)device_buffer.stride};
    assert(b.values && row_count <= cb->config.limits.max_rows);
    b.byte_count = row_count * b.stride * (b.is_bf16 ? 2 : 4);
    return b;
}

static bool copy_and_synchronize(cuda_backend *cb, void *to, const void *from, size_t byte_count,
                                 enum cudaMemcpyKind kind, error_msg *err) {
    cuda_set_device(cb);
    cuda_stream_memcpy(&cb->stream, to, from, byte_count, kind);
    cuda_stream_synchronize(&cb->stream);
    return cuda_stream_report_error(&cb->stream, err);
}

static bool read_rows(compute_backend *backend, backend_buffer buffer, int32_t row_count,
                      int32_t width, float *out, error_msg *err) {
    row_buffer b = get_row_buffer(as_cuda_backend(backend), buffer, row_count);
    bool has_host_layout = !b.is_bf16 && b.stride == (size_t)width;
    void *copy = has_host_layout ? out : mem_alloc(b.byte_count, 1);
    bool ok = copy_and_synchronize(as_cuda_backend(backend), copy, b.values, b.byte_count,
                                   cudaMemcpyDeviceToHost, err);
    if (has_host_layout) return ok;
    for (size_t i = 0; i < (size_t)row_count * width; i++) {
        size_t offset = i / width * b.stride + i % width;
        out[i] = b.is_bf16 ? bf16_to_float(((uint16_t *)copy)[offset]) : ((float *)copy)[offset];
    }
    free(copy);
    return ok;
}

static bool write_rows(compute_backend *backend, backend_buffer buffer, int32_t row_count,
                       int32_t width, const float *values, error_msg *err) {
    row_buffer b = get_row_buffer(as_cuda_backend(backend), buffer, row_count);
    void *copy = b.is_bf16 || b.stride != (size_t)width ? mem_alloc(b.byte_count, 1) : nullptr;
    for (size_t i = 0; copy && i < (size_t)row_count * width; i++) {
        size_t offset = i / width * b.stride + i % width;
        if (b.is_bf16) ((uint16_t *)copy)[offset] = bf16_from_float(values[i]);
        if (!b.is_bf16) ((float *)copy)[offset] = values[i];
    }
    bool ok = copy_and_synchronize(as_cuda_backend(backend), b.values, copy ? copy : values,
                                   b.byte_count, cudaMemcpyHostToDevice, err);
    free(copy);
    return ok;
}

void cuda_set_memory_operations(compute_backend *backend) {
    backend->create_matrix = create_matrix;
    backend->create_vector = create_vector;
    backend->create_kv_cache = create_kv_cache;
    backend->create_experts = cuda_create_experts;
    backend->create_recurrent_state = cuda_create_recurrent_state;
    backend->get_allocated_bytes = get_allocated_bytes;
    backend->read = read_rows;
    backend->write = write_rows;
}

/* backend.c: the reference's memory, its step, and its table of operations. */
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "kernels/reference/reference.h"

static size_t buffer_bytes(const backend_limits *limits, backend_buffer buffer) {
    return (size_t)limits->max_rows * (size_t)limits->buffers[buffer].width * sizeof(float);
}

static size_t workspace_bytes(const backend_limits *limits) {
    size_t total = (size_t)limits->max_batch_bytes;
    for (int i = 0; i < BACKEND_MAX_BUFFERS; i++) total += buffer_bytes(limits, i);
    return total;
}

static size_t vector_bytes(int32_t n) {
    return (size_t)n * sizeof(float);
}

static size_t matrix_bytes(const weight_view *w) {
    return (size_t)w->row_count * vector_bytes(w->column_count);
}

static size_t experts_bytes(int32_t n) {
    return (size_t)n * sizeof(mlp_weights);
}

static size_t kv_token_bytes(int32_t kv_head_count, int32_t head_dim) {
    return 2 * vector_bytes(kv_head_count * head_dim);
}

/* Initialized to NaN, so that reading uninitialized memory shows in the result. */
static void *allocate(reference *ref, size_t header_bytes, size_t byte_count, error_msg *err) {
    void *memory = malloc(MAX(header_bytes + byte_count, 1));
    if (!memory) {
        error_format(err, "out of memory for %zu bytes", byte_count);
        return nullptr;
    }
    vec_push(&ref->allocations, memory);
    ref->allocated_bytes += byte_count;
    return memset(memory, 0xff, header_bytes + byte_count);
}

static size_t allocated_bytes(const compute_backend *backend) {
    return ((const reference *)backend)->allocated_bytes;
}

static void destroy(compute_backend *backend) {
    reference *ref = (reference *)backend;
    for (size_t i = 0; i < ref->allocations.n; i++) free(ref->allocations.items[i]);
    vec_free(&ref->allocations);
    free(ref);
}

static backend_matrix *create_matrix(compute_backend *backend, const weight_view *w,
                                     error_msg *err) {
    assert(w->row_count > 0 && w->column_count > 0 && w->column_count % 16 == 0);
    weight_view *copy = allocate((reference *)backend, sizeof *copy, matrix_bytes(w), err);
    if (!copy) return nullptr;
    float *values = (float *)(copy + 1);
    *copy = (weight_view){WEIGHT_F32, w->row_count, w->column_count, vector_bytes(w->column_count),
                          (uint8_t *)values};
    for (int32_t row = 0; row < w->row_count; row++, values += w->column_count)
        weight_read_row(w, row, values);
    return (backend_matrix *)copy;
}

static backend_vector *create_vector(compute_backend *backend, const float *values, int32_t n,
                                     error_msg *err) {
    reference_vector *vector = allocate((reference *)backend, sizeof *vector, vector_bytes(n), err);
    if (!vector) return nullptr;
    vector->n = n;
    memcpy(vector->values, values, vector_bytes(n));
    return (backend_vector *)vector;
}

static backend_experts *create_experts(compute_backend *backend, const mlp_weights *experts,
                                       int32_t n, error_msg *err) {
    reference *ref = (reference *)backend;
    assert(n <= ref->limits.expert_count && n <= BACKEND_MAX_EXPERTS);
    assert(reference_get_matrix(experts->gate)->row_count <= ref->limits.expert_size);
    reference_experts *set = allocate(ref, sizeof *set, experts_bytes(n), err);
    if (!set) return nullptr;
    set->n = n;
    memcpy(set->experts, experts, experts_bytes(n));
    return (backend_experts *)set;
}

static size_t count_slots(const reference *ref) {
    return (size_t)ref->limits.page_count * (size_t)ref->limits.page_size;
}

static backend_kv_cache *create_kv_cache(compute_backend *backend, int32_t layer_count,
                                         int32_t kv_head_count, int32_t head_dim, error_msg *err) {
    reference *ref = (reference *)backend;
    assert(head_dim == 64 || head_dim == 128 || head_dim == 256);
    assert(kv_head_count * head_dim <= ref->limits.kv_size);
    size_t byte_count =
        (size_t)layer_count * count_slots(ref) * kv_token_bytes(kv_head_count, head_dim);
    reference_kv *kv = allocate(ref, sizeof *kv, byte_count, err);
    if (kv) *kv = (reference_kv){layer_count, kv_head_count, head_dim};
    return (backend_kv_cache *)kv;
}

static backend_recurrent_state *create_recurrent_state(compute_backend *backend,
                                                       int32_t layer_count, error_msg *) {
    reference *ref = (reference *)backend;
    size_t slot_count = (size_t)layer_count * (size_t)ref->limits.state_count;
    size_t pointer_count = slot_count * (size_t)ref->limits.state_tree_rows;
    reference_states *states = mem_alloc(1, sizeof *states + pointer_count * sizeof(float *));
    states->layer_count = layer_count;
    vec_push(&ref->allocations, states);
    ref->allocated_bytes += slot_count * reference_state_bytes(&ref->limits);
    return (backend_recurrent_state *)states;
}

float *reference_get_kv(const reference *ref, backend_kv_cache *kv, int32_t layer, int32_t slot) {
    reference_kv *cache = (reference_kv *)kv;
    assert(layer >= 0 && layer < cache->layer_count && slot >= 0 &&
           (size_t)slot < count_slots(ref));
    size_t index = (size_t)layer * count_slots(ref) + (size_t)slot;
    return cache->values + index * 2 * (size_t)(cache->kv_head_count * cache->head_dim);
}

float *reference_get_row(const reference *ref, backend_buffer buffer, int32_t row, int32_t width) {
    int32_t stride = ref->limits.buffers[buffer].width;
    assert(row >= 0 && row < ref->limits.max_rows && width <= stride);
    return ref->buffers[buffer] + (size_t)row * (size_t)stride;
}

static void assert_within_limits(const backend_limits *limits, const batch_header *p) {
    assert(p->byte_count <= limits->max_batch_bytes && p->page_size == limits->page_size);
    assert(p->max_kv_length <= limits->max_kv_length && p->output_count <= limits->max_rows);
    for (batch_pass pass = PASS_TARGET; pass <= PASS_DRAFT; pass++) {
        assert(p->passes[pass].row_count <= limits->max_rows);
        assert(p->passes[pass].sequence_count <= limits->max_sequences);
    }
}

static void submit(compute_backend *backend, const batch_header *p, forward_fn *forward,
                   void *context, step_result *result) {
    reference *ref = (reference *)backend;
    assert(!ref->result);
    assert_within_limits(&ref->limits, p);
    memcpy(ref->batch, p, (size_t)p->byte_count);
    ref->result = result;
    ref->verify_end_s = INFINITY;
    double start_s = clock_get_seconds();
    forward(backend, p, context);
    double end_s = clock_get_seconds(), middle_s = fmin(ref->verify_end_s, end_s);
    result->verify_s = middle_s - start_s;
    result->draft_s = end_s - middle_s;
    ref->result = nullptr;
}

/* `submit` has run the whole step, which cannot fail. */
static bool wait_for_step(compute_backend *, error_msg *) {
    return true;
}

static bool read_rows(compute_backend *backend, backend_buffer buffer, int32_t row_count,
                      int32_t width, float *out, error_msg *) {
    reference *ref = (reference *)backend;
    assert(!ref->result);
    for (int32_t row = 0; row < row_count; row++, out += width) {
        memcpy(out, reference_get_row(ref, buffer, row, width), vector_bytes(width));
    }
    return true;
}

static bool write_rows(compute_backend *backend, backend_buffer buffer, int32_t row_count,
                       int32_t width, const float *values, error_msg *) {
    reference *ref = (reference *)backend;
    assert(!ref->result);
    for (int32_t row = 0; row < row_count; row++, values += width) {
        memcpy(reference_get_row(ref, buffer, row, width), values, vector_bytes(width));
    }
    return true;
}

static const compute_backend operations = {
    .platform = &backend_reference,
    .destroy = destroy,
    .create_matrix = create_matrix,
    .create_vector = create_vector,
    .create_kv_cache = create_kv_cache,
    .create_experts = create_experts,
    .create_recurrent_state = create_recurrent_state,
    .get_allocated_bytes = allocated_bytes,
    .submit = submit,
    .wait = wait_for_step,
    .read = read_rows,
    .write = write_rows,
    .embed = reference_embed,
    .linear = reference_linear,
    .gated_mlp = reference_gated_mlp,
    .moe = reference_moe,
    .add_rmsnorm = reference_add_rmsnorm,
    .conv1d = reference_conv1d,
    .qkv_rope = reference_qkv_rope,
    .attention = reference_attention,
    .output_gate = reference_output_gate,
    .gated_delta_net = reference_gated_delta_net,
    .copy_kv = reference_copy_kv,
    .sample = reference_sample,
    .verify_tree = reference_verify_tree,
    .build_draft_tree = reference_build_draft_tree,
};

static compute_backend *create(const backend_config *config, error_msg *err) {
    const backend_limits *limits = &config->limits;
    assert(limits->hidden_size % 32 == 0 && limits->intermediate_size % 32 == 0);
    assert(limits->page_size >= 16 && 256 % limits->page_size == 0);
    reference *ref = mem_alloc(1, sizeof *ref);
    ref->ops = operations;
    ref->limits = *limits;
    ref->batch = allocate(ref, 0, (size_t)limits->max_batch_bytes, err);
    bool ok = ref->batch;
    for (int i = 0; ok && i < BACKEND_MAX_BUFFERS; i++) {
        ref->buffers[i] = allocate(ref, 0, buffer_bytes(limits, i), err);
        ok = ref->buffers[i];
    }
    if (ok) return &ref->ops;
    destroy(&ref->ops);
    return nullptr;
}

static int32_t get_device_count(error_msg *) {
    return 1;
}

static bool describe(int32_t device_index, backend_device *out, error_msg *err) {
    if (device_index != 0) return error_set(err, "the reference has no device %d", device_index);
    snprintf(out->name, sizeof out->name, "plain loops");
    out->total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    out->free_bytes = out->total_bytes;
    return true;
}

const backend_platform backend_reference = {
    .name = "reference",
    .defaults = BACKEND_HOST_DEFAULTS,
    .get_device_count = get_device_count,
    .describe = describe,
    .create = create,
    .get_workspace_bytes = workspace_bytes,
    .get_matrix_bytes = matrix_bytes,
    .get_vector_bytes = vector_bytes,
    .get_experts_bytes = experts_bytes,
    .get_state_slot_bytes = reference_state_bytes,
    .get_kv_token_bytes = kv_token_bytes,
    .get_int8_kv_token_bytes = kv_token_bytes, /* The reference keeps float32. */
};

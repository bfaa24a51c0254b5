/* backend.c: the CPU backend's memory management, step execution and operation table. */
#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/system.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/memory.h"
#include "kernels/delta_net.h"

constexpr int CACHE_LINE_BYTES = 64;
constexpr size_t WEIGHT_REGION_BYTES = 256 << 20; /* Small matrices share huge pages. */

/* A bump allocator for the workspace. If `memory` is nullptr, it only computes byte_count. */
typedef struct {
    uint8_t *memory;
    size_t byte_count;
} arena;

static void *arena_allocate(arena *a, size_t count, size_t element_bytes) {
    size_t offset = a->byte_count;
    a->byte_count += ROUND_UP(count * element_bytes, CACHE_LINE_BYTES);
    return a->memory ? a->memory + offset : nullptr;
}

/* The stride is padded by a cache line, so that one column of many rows does not map to a single
 * cache set. */
static cpu_rows arena_allocate_rows(arena *a, size_t row_count, int32_t width) {
    size_t stride =
        width ? (size_t)ROUND_UP(width, PANEL_ROWS) + CACHE_LINE_BYTES / sizeof(float) : 0;
    return (cpu_rows){arena_allocate(a, row_count * stride, sizeof(float)), stride};
}

static cpu_moe_workspace allocate_moe_workspace(arena *a, const backend_limits *l) {
    size_t row_count = l->expert_count ? (size_t)l->max_rows : 0,
           assignment_count = cpu_get_max_expert_assignments(l);
    /* Gate and up may require different input formats, at most one of them float32. Each of the
     * three inputs is aligned to a cache line. */
    size_t assignment_bytes = 6 * (size_t)l->hidden_size + 4 * (size_t)l->expert_size + 3 * 64;
    cpu_moe_workspace workspace = {.scores = arena_allocate_rows(a, row_count, l->expert_count)};
    workspace.shared_scores = arena_allocate_rows(a, row_count, 1);
    workspace.by_row = arena_allocate(a, assignment_count, sizeof *workspace.by_row);
    workspace.by_expert = arena_allocate(a, assignment_count, sizeof *workspace.by_expert);
    workspace.groups = arena_allocate(a, cpu_get_expert_groups_bytes(l), 1);
    workspace.inputs = arena_allocate(a, assignment_count, assignment_bytes);
    return workspace;
}

static size_t partition_workspace(cpu_backend *cpu, void *memory) {
    const backend_limits *l = &cpu->limits;
    arena a = {memory};
    size_t row_count = (size_t)l->max_rows, group_count = cpu_get_max_query_groups(l);
    cpu->batch = arena_allocate(&a, (size_t)l->max_batch_bytes, 1);
    cpu->row_indices = arena_allocate(&a, row_count, sizeof *cpu->row_indices);
    cpu->groups = arena_allocate(&a, group_count, sizeof *cpu->groups);
    cpu->done_tile_count = arena_allocate(&a, group_count, sizeof *cpu->done_tile_count);
    cpu->rope_cos_sin = arena_allocate_rows(&a, row_count, MAX_HEAD_DIM);
    for (backend_buffer buffer = 0; buffer < BACKEND_MAX_BUFFERS; buffer++) {
        cpu->buffers[buffer] = arena_allocate_rows(&a, row_count, l->buffers[buffer].width);
    }
    size_t block_count = row_count * (size_t)MAX(l->hidden_size, l->q_size) / BLOCK_COLS;
    for (cpu_input_format format = 0; format < INPUT_FORMAT_COUNT; format++) {
        cpu->inputs[format] = arena_allocate(&a, block_count, cpu_get_input_block_bytes(format));
    }
    cpu->intermediate_input =
        arena_allocate(&a, row_count * (size_t)l->intermediate_size, sizeof(float));
    cpu->partial_stats = arena_allocate(&a, MAX_PARTIAL_STATES, sizeof *cpu->partial_stats);
    cpu->partial_outputs =
        arena_allocate(&a, MAX_PARTIAL_STATES, MAX_HEAD_DIM * sizeof *cpu->partial_outputs);
    size_t logit_row_count = l->has_lm_head ? MIN(row_count, MAX_LOGIT_ROWS) : 0;
    cpu->logits = arena_allocate_rows(&a, logit_row_count, l->vocab_size);
    cpu->scores = arena_allocate_rows(&a, logit_row_count, l->vocab_size);
    cpu->delta_z = arena_allocate_rows(&a, row_count, l->delta_value_heads * DELTA_HEAD_DIM);
    int32_t delta_width = delta_get_row_floats(l->delta_key_heads, l->delta_value_heads);
    cpu->delta_inputs = arena_allocate_rows(&a, row_count, delta_width);
    cpu->delta_mixed =
        /* The extra row is only prefetched. */
        arena_allocate_rows(&a, delta_get_activated_row_count(l) + 1, delta_width);
    cpu->experts = allocate_moe_workspace(&a, l);
    return a.byte_count;
}

static size_t get_workspace_bytes(const backend_limits *limits) {
    return partition_workspace(&(cpu_backend){.limits = *limits}, nullptr);
}

static size_t get_matrix_bytes(const weight_view *w) {
    return cpu_matrix_compute_layout(w).byte_count;
}

static size_t get_vector_bytes(int32_t n) {
    return ROUND_UP((size_t)n * sizeof(float), CACHE_LINE_BYTES);
}

static size_t get_token_bytes(const cpu_kv *kv) {
    return 2 * (size_t)kv->head_count * cpu_kv_get_subtile_bytes(kv) / SUBTILE_SLOTS;
}

static size_t get_experts_bytes(int32_t n) {
    return (size_t)n * sizeof(mlp_weights);
}

static size_t get_kv_token_bytes(int32_t kv_head_count, int32_t head_dim) {
    return get_token_bytes(&(cpu_kv){.head_count = kv_head_count, .head_dim = head_dim});
}

static size_t get_int8_kv_token_bytes(int32_t kv_head_count, int32_t head_dim) {
    return get_token_bytes(
        &(cpu_kv){.head_count = kv_head_count, .head_dim = head_dim, .is_8bit = true});
}

static size_t get_allocated_bytes(const compute_backend *backend) {
    return ((const cpu_backend *)backend)->allocated_bytes;
}

static void *map_region(cpu_backend *cpu, size_t byte_count, error_msg *err) {
    cpu_region region = {cpu_map_memory(MAX(byte_count, 1), err), MAX(byte_count, 1)};
    if (region.memory) vec_push(&cpu->regions, region);
    return region.memory;
}

static void *allocate_bytes(cpu_backend *cpu, size_t byte_count, error_msg *err) {
    cpu->allocated_bytes += byte_count;
    if (byte_count > WEIGHT_REGION_BYTES / 8) return map_region(cpu, byte_count, err);
    if (!cpu->region_cursor || byte_count > cpu->region_free_bytes) {
        cpu->region_cursor = map_region(cpu, WEIGHT_REGION_BYTES, err);
        cpu->region_free_bytes = WEIGHT_REGION_BYTES;
        if (!cpu->region_cursor) return nullptr;
    }
    void *memory = cpu->region_cursor;
    cpu->region_cursor += ROUND_UP(byte_count, CACHE_LINE_BYTES);
    cpu->region_free_bytes -= ROUND_UP(byte_count, CACHE_LINE_BYTES);
    return memory;
}

static void *copy_descriptor(cpu_backend *cpu, const void *descriptor, size_t byte_count) {
    void *copy = mem_copy(descriptor, 1, byte_count);
    vec_push(&cpu->descriptors, copy);
    return copy;
}

typedef struct {
    cpu_matrix m;
    const weight_view *w;
} pack_job;

static void run_pack_task(void *context, int32_t panel) {
    const pack_job *job = context;
    cpu_matrix_pack(&job->m, job->w, panel);
}

static backend_matrix *create_matrix(compute_backend *backend, const weight_view *w,
                                     error_msg *err) {
    cpu_backend *cpu = (cpu_backend *)backend;
    pack_job job = {cpu_matrix_compute_layout(w), w};
    job.m.data = allocate_bytes(cpu, get_matrix_bytes(w), err);
    if (!job.m.data) return nullptr;
    thread_pool_run(cpu->thread_pool, job.m.panel_count,
                    (int64_t)w->row_count * w->column_count / 8, run_pack_task, &job);
    return copy_descriptor(cpu, &job.m, sizeof job.m);
}

static backend_vector *create_vector(compute_backend *backend, const float *values, int32_t n,
                                     error_msg *err) {
    void *copy = allocate_bytes((cpu_backend *)backend, get_vector_bytes(n), err);
    return copy ? memcpy(copy, values, (size_t)n * sizeof *values) : nullptr;
}

static backend_experts *create_experts(compute_backend *backend, const mlp_weights *experts,
                                       int32_t n, error_msg *err) {
    void *copy = allocate_bytes((cpu_backend *)backend, get_experts_bytes(n), err);
    return copy ? memcpy(copy, experts, get_experts_bytes(n)) : nullptr;
}

static backend_kv_cache *create_kv_cache(compute_backend *backend, int32_t layer_count,
                                         int32_t kv_head_count, int32_t head_dim, error_msg *err) {
    cpu_backend *cpu = (cpu_backend *)backend;
    assert(head_dim == 64 || head_dim == 128 || head_dim == MAX_HEAD_DIM);
    size_t slot_count = (size_t)cpu->limits.page_count * (size_t)cpu->limits.page_size;
    cpu_kv kv = {layer_count, kv_head_count, head_dim, cpu->limits.kv_8bit};
    size_t slot_bytes = (size_t)layer_count * get_token_bytes(&kv);
    cpu->allocated_bytes += slot_count * slot_bytes;
    kv.data = map_region(cpu, ROUND_UP(slot_count, EXTENT_SLOTS) * slot_bytes, err);
    return kv.data ? copy_descriptor(cpu, &kv, sizeof kv) : nullptr;
}

static backend_recurrent_state *create_recurrent_state(compute_backend *backend,
                                                       int32_t layer_count, error_msg *err) {
    cpu_backend *cpu = (cpu_backend *)backend;
    size_t slot_count = (size_t)layer_count * (size_t)cpu->limits.state_count;
    return allocate_bytes(cpu, slot_count * delta_get_slot_bytes(&cpu->limits), err);
}

static void destroy_backend(compute_backend *backend) {
    cpu_backend *cpu = (cpu_backend *)backend;
    thread_pool_destroy(cpu->thread_pool);
    for (size_t i = 0; i < cpu->regions.n; i++) {
        cpu_unmap_memory(cpu->regions.items[i].memory, cpu->regions.items[i].byte_count);
    }
    for (size_t i = 0; i < cpu->descriptors.n; i++) free(cpu->descriptors.items[i]);
    vec_free(&cpu->regions);
    vec_free(&cpu->descriptors);
    free(cpu);
}

static void submit_step(compute_backend *backend, const batch_header *p, forward_fn *program,
                        void *context, step_result *result) {
    cpu_backend *cpu = (cpu_backend *)backend;
    assert(p->byte_count <= cpu->limits.max_batch_bytes && p->page_size == cpu->limits.page_size);
    assert(p->output_count <= cpu->limits.max_rows);
    for (batch_pass pass = PASS_TARGET; pass <= PASS_DRAFT; pass++) {
        assert(p->passes[pass].row_count <= cpu->limits.max_rows);
        assert(p->passes[pass].sequence_count <= cpu->limits.max_sequences);
    }
    memcpy(cpu->batch, p, (size_t)p->byte_count);
    cpu->submitted_batch = p;
    cpu->result = result;
    cpu->rope_cache_key.frequencies = nullptr;
    cpu->verify_end_s = INFINITY;
    double start_s = clock_get_seconds();
    program(backend, p, context);
    double end_s = clock_get_seconds();
    result->draft_s = fmax(0, end_s - cpu->verify_end_s);
    result->verify_s = end_s - start_s - result->draft_s;
}

/* submit_step has run the whole step, which cannot fail. */
static bool wait_for_step(compute_backend *, error_msg *) {
    return true;
}

static bool read_rows(compute_backend *backend, backend_buffer buffer, int32_t row_count,
                      int32_t width, float *out, error_msg *) {
    cpu_rows rows = ((cpu_backend *)backend)->buffers[buffer];
    for (int32_t row = 0; row < row_count; row++, out += width) {
        memcpy(out, cpu_get_row(rows, row), (size_t)width * sizeof *out);
    }
    return true;
}

static bool write_rows(compute_backend *backend, backend_buffer buffer, int32_t row_count,
                       int32_t width, const float *values, error_msg *) {
    cpu_rows rows = ((cpu_backend *)backend)->buffers[buffer];
    for (int32_t row = 0; row < row_count; row++, values += width) {
        memcpy(cpu_get_row(rows, row), values, (size_t)width * sizeof *values);
    }
    return true;
}

static const compute_backend operations = {
    .platform = &backend_cpu,
    .destroy = destroy_backend,
    .create_matrix = create_matrix,
    .create_vector = create_vector,
    .create_kv_cache = create_kv_cache,
    .create_experts = create_experts,
    .create_recurrent_state = create_recurrent_state,
    .get_allocated_bytes = get_allocated_bytes,
    .submit = submit_step,
    .wait = wait_for_step,
    .read = read_rows,
    .write = write_rows,
    .embed = cpu_embed,
    .linear = cpu_linear,
    .gated_mlp = cpu_gated_mlp,
    .moe = cpu_moe,
    .add_rmsnorm = cpu_add_rmsnorm,
    .conv1d = cpu_conv1d,
    .qkv_rope = cpu_qkv_rope,
    .attention = cpu_attention,
    .output_gate = cpu_output_gate,
    .gated_delta_net = cpu_gated_delta_net,
    .copy_kv = cpu_copy_kv,
    .sample = cpu_sample,
    .verify_tree = cpu_verify_tree,
    .build_draft_tree = cpu_build_draft_tree,
    .gather_output_rows = cpu_gather_output_rows,
};

static bool select_supported_isa(cpu_isa *isa, error_msg *err) {
    if (!cpu_isa_select(isa, err)) return false;
    return isa->kernels ||
           error_set(err,
                     "GALLOP_CPU is %s, an instruction set that this processor does not support",
                     isa->name);
}

static compute_backend *create_backend(const backend_config *config, error_msg *err) {
    cpu_isa isa;
    if (!select_supported_isa(&isa, err)) return nullptr;
    cpu_backend *cpu = mem_alloc(1, sizeof *cpu);
    *cpu = (cpu_backend){operations, config->limits, isa.kernels,
                         thread_pool_create(MAX(1, config->thread_count), err)};
    void *workspace =
        cpu->thread_pool ? allocate_bytes(cpu, get_workspace_bytes(&cpu->limits), err) : nullptr;
    if (!workspace) {
        destroy_backend(&cpu->ops);
        return nullptr;
    }
    partition_workspace(cpu, workspace);
    return &cpu->ops;
}

static int32_t get_device_count(error_msg *err) {
    cpu_isa isa;
    return cpu_isa_select(&isa, err) ? select_supported_isa(&isa, err) : -1;
}

/* The device index is ignored, because all stages on one host share the CPU. */
static bool describe_device(int32_t, backend_device *out, error_msg *err) {
    cpu_isa isa;
    if (!select_supported_isa(&isa, err)) return false;
    snprintf(out->name, sizeof out->name, "CPU (%s)", isa.name);
    return system_get_memory(&out->total_bytes, &out->free_bytes, err);
}

const backend_platform backend_cpu = {
    .name = "cpu",
    .defaults = BACKEND_HOST_DEFAULTS,
    .get_device_count = get_device_count,
    .describe = describe_device,
    .create = create_backend,
    .get_workspace_bytes = get_workspace_bytes,
    .get_matrix_bytes = get_matrix_bytes,
    .get_vector_bytes = get_vector_bytes,
    .get_experts_bytes = get_experts_bytes,
    .get_state_slot_bytes = delta_get_slot_bytes,
    .get_kv_token_bytes = get_kv_token_bytes,
    .get_int8_kv_token_bytes = get_int8_kv_token_bytes,
};

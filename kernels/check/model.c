#include "kernels/check/model.h"

#include <math.h>

/* After the first failure it creates nothing, so that callers need check only once. */
typedef struct {
    check_model *model;
    uint64_t random;
    weight_type type; /* of the next matrix */
    bool ok;
    error_msg *err;
} builder;

/* Columns range from nearly uniform, with many ties, to sharply peaked. */
static float logit(uint64_t *random, int32_t column, int32_t) {
    float value = check_random_unit(random) * (0.5f + (float)(column % 5));
    return column % 3 ? value : roundf(value * 4) / 4;
}

/* Products with these need no rounding. */
static float power_of_two(uint64_t *random, int32_t, int32_t) {
    static const float values[] = {-1, -0.5f, 0, 0.5f, 1};
    return values[check_random_below(random, COUNT_OF(values))];
}

/* Frees the weights. */
static const backend_matrix *add_weights(builder *b, check_weights w) {
    compute_backend *backend = b->model->backend;
    const backend_matrix *matrix =
        b->ok ? backend->create_matrix(backend, &w.view, b->err) : nullptr;
    b->model->planned_bytes += backend->platform->get_matrix_bytes(&w.view);
    b->ok = matrix;
    free(w.memory);
    return matrix;
}

static const backend_matrix *add_matrix(builder *b, int32_t row_count, int32_t column_count) {
    check_weights w = check_unit_weights(&b->random, b->type, row_count, column_count);
    if (b->model->shape.mixes_types) b->type = (b->type + 1) % WEIGHT_TYPE_COUNT;
    return add_weights(b, w);
}

static const backend_matrix *add_bf16(builder *b, int32_t row_count, int32_t column_count,
                                      check_weight_fn *weight) {
    return add_weights(
        b, check_float_weights(&b->random, WEIGHT_BF16, row_count, column_count, weight));
}

/* Frees `values`. */
static const backend_vector *add_vector(builder *b, float *values, int32_t n) {
    compute_backend *backend = b->model->backend;
    const backend_vector *vector =
        b->ok ? backend->create_vector(backend, values, n, b->err) : nullptr;
    b->model->planned_bytes += backend->platform->get_vector_bytes(n);
    b->ok = vector;
    free(values);
    return vector;
}

static const backend_vector *add_random_vector(builder *b, int32_t n, float mean, float stddev) {
    float *values = mem_alloc((size_t)n, sizeof *values);
    for (int32_t i = 0; i < n; i++) values[i] = mean + stddev * check_random_unit(&b->random);
    return add_vector(b, values, n);
}

static rms_norm add_norm(builder *b, int32_t n) {
    return (rms_norm){add_random_vector(b, n, 1, 0.3f), 1e-5f};
}

/* RoPE frequencies far above a real model's, so that short sequences reach the angles of very long
 * ones. */
static const backend_vector *add_frequencies(builder *b, int32_t n) {
    float *values = mem_alloc((size_t)n, sizeof *values);
    for (int32_t i = 0; i < n; i++) values[i] = 137.0f * powf(1e-4f, (float)i / (float)n);
    return add_vector(b, values, n);
}

static const backend_vector *add_row_tokens(builder *b, int32_t n) {
    float *values = mem_alloc((size_t)n, sizeof *values);
    for (int32_t i = 0; i < n; i++) values[i] = (float)((i + n / 3) % n);
    return add_vector(b, values, n);
}

static void add_attention(builder *b, const backend_limits *limits) {
    check_model *m = b->model;
    const check_shape *s = &m->shape;
    int32_t q_size = s->head_count * s->head_dim;
    qkv_op op = {.rope_scale = 1.125f,
                 .kv = {.head_count = s->kv_head_count, .head_dim = s->head_dim}};
    m->attention_norm = add_norm(b, s->hidden_size);
    op.q = add_matrix(b, q_size, s->hidden_size);
    op.k = add_matrix(b, limits->kv_size, s->hidden_size);
    op.v = add_matrix(b, limits->kv_size, s->hidden_size);
    op.rope_frequencies = add_frequencies(b, s->head_dim / 2);
    if (s->has_biases) {
        op.q_bias = add_random_vector(b, q_size, 0, 0.5f);
        op.k_bias = add_random_vector(b, limits->kv_size, 0, 0.5f);
        op.v_bias = add_random_vector(b, limits->kv_size, 0, 0.5f);
    }
    if (s->has_head_norms) {
        op.q_norm = add_norm(b, s->head_dim);
        op.k_norm = add_norm(b, s->head_dim);
    }
    if (b->ok)
        op.kv.cache =
            m->backend->create_kv_cache(m->backend, 2, s->kv_head_count, s->head_dim, b->err);
    b->ok = op.kv.cache;
    size_t slot_count = (size_t)limits->page_count * (size_t)limits->page_size;
    const backend_platform *platform = m->backend->platform;
    size_t (*token_bytes)(int32_t, int32_t) =
        limits->kv_8bit ? platform->get_int8_kv_token_bytes : platform->get_kv_token_bytes;
    m->planned_bytes += 2 * slot_count * token_bytes(s->kv_head_count, s->head_dim);
    m->qkv[0] = m->qkv[1] = op;
    m->qkv[1].k = op.v;
    m->qkv[1].v = op.k;
    m->qkv[1].kv.layer = 1;
    m->o = add_matrix(b, s->hidden_size, q_size);
}

static const backend_experts *add_expert_set(builder *b, int32_t n, int32_t size) {
    compute_backend *backend = b->model->backend;
    int32_t hidden = b->model->shape.hidden_size;
    mlp_weights *experts = mem_alloc((size_t)n, sizeof *experts);
    weight_type first_type = b->type;
    for (int32_t e = 0; e < n; e++) {
        b->type = first_type;
        experts[e].gate = add_matrix(b, size, hidden);
        experts[e].up = add_matrix(b, size, hidden);
        experts[e].down = add_matrix(b, hidden, size);
    }
    const backend_experts *set =
        b->ok ? backend->create_experts(backend, experts, n, b->err) : nullptr;
    b->model->planned_bytes += backend->platform->get_experts_bytes(n);
    b->ok = set;
    free(experts);
    return set;
}

/* The identity matrix; *state is the index of the element. */
static float identity(uint64_t *state, int32_t column, int32_t column_count) {
    return (*state)++ / (uint64_t)column_count == (uint64_t)column;
}

static void add_experts(builder *b) {
    const check_shape *s = &b->model->shape;
    moe_op *op = &b->model->experts;
    op->active_expert_count = s->active_expert_count;
    b->model->moe_norm = add_norm(b, s->hidden_size);
    op->router = add_weights(b, check_float_weights(&(uint64_t){}, WEIGHT_F32, s->expert_count,
                                                    s->hidden_size, identity));
    op->experts = add_expert_set(b, s->expert_count, s->expert_size);
    op->shared = add_expert_set(b, 1, MAX(s->expert_size - 32, 32));
    op->shared_gate =
        add_weights(b, check_unit_weights(&b->random, WEIGHT_BF16, 1, s->hidden_size));
}

static void add_delta_net(builder *b, const backend_limits *limits) {
    check_model *m = b->model;
    int32_t hidden = limits->hidden_size, head_count = limits->delta_value_heads;
    int32_t channel_count = (2 * limits->delta_key_heads + head_count) * DELTA_HEAD_DIM;
    delta_net_op op = {};
    m->delta_norm = add_norm(b, hidden);
    op.qkv = add_matrix(b, channel_count, hidden);
    op.z = add_matrix(b, head_count * DELTA_HEAD_DIM, hidden);
    op.a = add_matrix(b, head_count, hidden);
    op.b = add_matrix(b, head_count, hidden);
    op.conv = add_random_vector(b, DELTA_CONV_WIDTH * channel_count, 0, 0.5f);
    op.rates = add_random_vector(b, head_count, -0.1f, 0.03f);
    op.a_bias = add_random_vector(b, head_count, 0, 1);
    op.head_norm = add_norm(b, DELTA_HEAD_DIM);
    if (b->ok) op.states = m->backend->create_recurrent_state(m->backend, 2, b->err);
    b->ok = op.states;
    m->planned_bytes +=
        2 * (size_t)limits->state_count * m->backend->platform->get_state_slot_bytes(limits);
    m->delta[0] = m->delta[1] = op;
    m->delta[1].a = op.b;
    m->delta[1].b = op.a;
    m->delta[1].tiles_key_heads = true;
    m->delta[1].state_layer = 1;
    m->delta_output_projection = add_matrix(b, hidden, head_count * DELTA_HEAD_DIM);
}

static void add_all_weights(builder *b, const backend_limits *limits) {
    check_model *m = b->model;
    int32_t hidden = limits->hidden_size, vocab = limits->vocab_size, rank = CHECK_EDGE_RANK;
    add_attention(b, limits);
    m->final_norm = add_norm(b, hidden);
    m->table = add_matrix(b, vocab, hidden);
    m->square_matrix = add_matrix(b, hidden, hidden);
    m->mlp_norm = add_norm(b, hidden);
    m->mlp.gate = add_matrix(b, limits->intermediate_size, hidden);
    m->mlp.up = add_matrix(b, limits->intermediate_size, hidden);
    m->mlp.down = add_matrix(b, hidden, limits->intermediate_size);
    m->conv = (conv1d_op){.dynamic = CHECK_CONV_DYNAMIC,
                          .width = hidden,
                          .kernel_size = CHECK_CONV_KERNEL,
                          .group_size = CHECK_CONV_GROUP};
    m->conv_projection = add_matrix(b, limits->buffers[CHECK_CONV_DYNAMIC].width, hidden);
    m->conv.base = add_random_vector(b, 2 * CHECK_CONV_KERNEL * hidden, 0, 1);
    m->exact_head_op = (draft_tree_op){.multiplier = 1,
                                       .candidate_count = BATCH_DRAFT_CANDIDATES,
                                       .edge_features = CHECK_EDGE_FEATURES};
    m->exact_head_op.lm_head = add_bf16(b, vocab, hidden, logit);
    m->edge_projection = add_weights(b, check_unit_weights(&b->random, WEIGHT_BF16, rank, hidden));
    m->exact_head_op.predecessors = add_bf16(b, vocab, rank, power_of_two);
    m->exact_head_op.successors = add_bf16(b, vocab, rank, power_of_two);
    m->exact_head_op.row_tokens = add_row_tokens(b, vocab);
    if (limits->expert_count) add_experts(b);
    if (limits->delta_value_heads) add_delta_net(b, limits);
}

check_model *check_model_create(const backend_platform *platform, backend_config config,
                                const check_shape *shape, error_msg *err) {
    backend_limits *limits = &config.limits;
    limits->hidden_size = shape->hidden_size;
    limits->intermediate_size = shape->intermediate_size;
    limits->vocab_size = shape->vocab_size;
    limits->q_size =
        MAX(shape->head_count * shape->head_dim, shape->delta_value_heads * DELTA_HEAD_DIM);
    limits->delta_key_heads = shape->delta_key_heads;
    limits->delta_value_heads = shape->delta_value_heads;
    limits->state_count = 2 * limits->max_sequences;
    limits->kv_size = shape->kv_head_count * shape->head_dim;
    limits->buffers[CHECK_HIDDEN].width = limits->buffers[CHECK_AUX].width = shape->hidden_size;
    limits->buffers[CHECK_QUERY] = limits->buffers[CHECK_ATTENTION_OUTPUT] =
        (backend_buffer_shape){limits->q_size, BUFFER_TYPE_HEADS};
    limits->buffers[CHECK_CONV_DYNAMIC].width =
        2 * CHECK_CONV_KERNEL * shape->hidden_size / CHECK_CONV_GROUP;
    limits->buffers[CHECK_EDGE_FEATURES].width = CHECK_EDGE_RANK;
    limits->expert_count = shape->expert_count;
    limits->active_expert_count = shape->active_expert_count;
    limits->expert_size = shape->expert_size;
    limits->page_size = shape->page_size;
    limits->kv_8bit = shape->kv_8bit;
    limits->has_lm_head = limits->has_edge_scores = limits->has_output_gate = true;
    /* Capacity for a mask on every row, and a bias entry for every token of every sequence. */
    limits->max_batch_bytes =
        4096 + limits->page_count * (int32_t)sizeof(int32_t) +
        limits->max_rows * (256 + shape->vocab_size / 8) +
        limits->max_sequences * shape->vocab_size * (int32_t)sizeof(logit_bias_entry);
    check_model *model = mem_alloc(1, sizeof *model);
    model->shape = *shape;
    model->planned_bytes = platform->get_workspace_bytes(limits);
    model->result.outputs = mem_alloc((size_t)limits->max_rows, sizeof(sample_output));
    model->result.proposals = mem_alloc((size_t)limits->max_sequences, sizeof(proposal));
    model->backend = platform->create(&config, err);
    builder b = {.model = model, .type = shape->type, .ok = model->backend, .err = err};
    if (b.ok) add_all_weights(&b, limits);
    if (b.ok) return model;
    check_model_destroy(model);
    return nullptr;
}

void check_model_destroy(check_model *model) {
    if (!model) return;
    if (model->backend) model->backend->destroy(model->backend);
    for (size_t i = 0; i < model->invocations.n; i++) free(model->invocations.items[i]);
    vec_free(&model->invocations);
    free(model->result.outputs);
    free(model->result.proposals);
    free(model);
}

static check_invocation *find_invocation(check_model *model, forward_fn *forward, uint32_t flags) {
    for (size_t i = 0; i < model->invocations.n; i++) {
        check_invocation *invocation = model->invocations.items[i];
        if (invocation->forward == forward && invocation->flags == flags) return invocation;
    }
    check_invocation *invocation =
        mem_copy(&(check_invocation){forward, flags, model}, 1, sizeof *invocation);
    vec_push(&model->invocations, invocation);
    return invocation;
}

bool check_model_run(check_model *model, const batch_header *p, forward_fn *forward, uint32_t flags,
                     error_msg *err) {
    check_invocation *invocation = find_invocation(model, forward, flags);
    return backend_run_step(model->backend, p, forward, invocation, &model->result, err);
}

batch_pass invocation_get_pass(const check_invocation *invocation) {
    return invocation->flags & VARIANT_DRAFT_PASS ? PASS_DRAFT : PASS_TARGET;
}

backend_input invocation_get_input(const check_invocation *invocation, rms_norm norm) {
    return (backend_input){CHECK_HIDDEN,
                           invocation->flags & VARIANT_NO_NORM_STORE ? (rms_norm){} : norm};
}

backend_output invocation_get_output(const check_invocation *invocation, backend_buffer buffer) {
    return (backend_output){buffer,
                            invocation->flags & VARIANT_NO_NORM_STORE ? OUTPUT_STORE : OUTPUT_ADD};
}

const qkv_op *invocation_get_qkv(const check_invocation *invocation) {
    return &invocation->model->qkv[invocation->flags & VARIANT_LAYER_1 ? 1 : 0];
}

void invocation_run_attention(compute_backend *backend, batch_pass pass,
                              const check_invocation *invocation, const qkv_op *qkv) {
    const check_shape *shape = &invocation->model->shape;
    attention_op op = {
        .kv = qkv->kv,
        .head_count = shape->head_count,
        .scale =
            0.875f /
            sqrtf((float)shape->head_dim), /* detects a backend that assumes 1 / sqrt(head_dim) */
        .window = invocation->flags & VARIANT_WINDOW ? shape->window : 0,
        .is_causal = !(invocation->flags & VARIANT_NON_CAUSAL)};
    backend->attention(backend, pass, CHECK_QUERY, &op, CHECK_ATTENTION_OUTPUT);
}

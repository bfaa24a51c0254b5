#include "tests/support/schedules.h"

#include <assert.h>

#include "kernels/batch/builder.h"
#include "tests/support/testing.h"

check_model *schedules_create_model(const backend_platform *platform, const check_shape *shape,
                                    backend_config config, int32_t max_kv_length) {
    int32_t seq_pages = CEIL_DIV(max_kv_length, shape->page_size);
    config.limits = (backend_limits){.max_rows = 160,
                                     .max_sequences = 4,
                                     .max_kv_length = seq_pages * shape->page_size,
                                     .page_count = 4 * seq_pages,
                                     .state_tree_rows = BATCH_MAX_TREE_ROWS};
    error_msg err;
    check_model *model = check_model_create(platform, config, shape, &err);
    assert_ok(model, &err);
    return model;
}

/* Adds to CHECK_HIDDEN, with the fusion hint that the flags select. */
static backend_output get_residual(const check_invocation *invocation, const rms_norm *next_norm) {
    if (invocation->flags & VARIANT_WRONG_HINTS) next_norm = &invocation->model->final_norm;
    return (backend_output){CHECK_HIDDEN, OUTPUT_ADD,
                            invocation->flags & VARIANT_NO_HINTS ? nullptr : next_norm};
}

static void run_forward(compute_backend *backend, const batch_header *p, void *context) {
    const check_invocation *invocation = context;
    const check_model *m = invocation->model;
    const backend_input heads = {CHECK_ATTENTION_OUTPUT},
                        normed = {CHECK_HIDDEN, m->attention_norm};
    if (p->kv_copy_count) backend->copy_kv(backend, m->qkv[0].kv.cache);
    backend_output embedded = get_residual(invocation, &m->attention_norm);
    embedded.mode = OUTPUT_STORE;
    backend->embed(backend, PASS_TARGET, m->table, 8, embedded);
    for (int layer = 0; layer < 2; layer++) {
        backend_output residual =
            get_residual(invocation, layer ? &m->final_norm : &m->attention_norm);
        backend->qkv_rope(backend, PASS_TARGET, normed, &m->qkv[layer], CHECK_QUERY);
        invocation_run_attention(backend, PASS_TARGET, invocation, &m->qkv[layer]);
        if (m->delta_output_projection) {
            backend->output_gate(backend, PASS_TARGET, normed, m->qkv[layer].q, heads.buffer);
            backend->linear(backend, PASS_TARGET, heads, m->o,
                            get_residual(invocation, &m->delta_norm));
            backend->gated_delta_net(backend, (backend_input){CHECK_HIDDEN, m->delta_norm},
                                     &m->delta[layer], heads.buffer);
        }
        backend->linear(backend, PASS_TARGET, heads,
                        m->delta_output_projection ? m->delta_output_projection : m->o,
                        get_residual(invocation, &m->mlp_norm));
        backend->gated_mlp(backend, PASS_TARGET, (backend_input){CHECK_HIDDEN, m->mlp_norm},
                           &m->mlp, residual);
        if (m->experts.router)
            backend->moe(backend, PASS_TARGET, (backend_input){CHECK_HIDDEN, m->moe_norm},
                         &m->experts, residual);
        backend->linear(backend, PASS_TARGET, (backend_input){CHECK_HIDDEN}, m->square_matrix,
                        (backend_output){CHECK_AUX, layer ? OUTPUT_ADD : OUTPUT_STORE});
        backend->add_rmsnorm(backend, PASS_TARGET, (backend_input){CHECK_AUX, m->mlp_norm},
                             residual);
    }
    backend->sample(backend, (backend_input){CHECK_HIDDEN, m->final_norm}, m->table);
}

/* The progress of one token sequence through a model. */
typedef struct {
    check_model *model;
    schedule schedule_options;
    int32_t token_count, done_count;
    uint64_t random;
    int_vec pages;
    VEC(kv_copy) kv_copies;
    uint64_t accepted_row_mask;
    batch_builder builder;
    uint64_t *digests; /* of everything computed for each token */
} sequence_run;

static int32_t get_sequence_token(const sequence_run *t, int32_t position) {
    return (int32_t)(sampling_splitmix64((uint64_t)position) %
                     (uint64_t)t->model->shape.vocab_size);
}

static uint64_t update_digest(uint64_t sum, const void *data, size_t n) {
    for (size_t i = 0; i < n; i++) sum = sampling_splitmix64(sum + ((const uint8_t *)data)[i]);
    return sum;
}

static void add_seq(sequence_run *t, int32_t owner, batch_sequence_input input) {
    input.page_count = (int32_t)t->pages.n / 4;
    input.pages = t->pages.items + owner * input.page_count;
    input.sampler = (sampling_params){.seed = 5,
                                      .temperature = 1,
                                      .top_p = 0.9f,
                                      .repetition_penalty = 1,
                                      .top_logprob_count = 3};
    bool continues = owner == 0 && input.context_length > 0;
    input.state =
        (batch_state){continues ? t->accepted_row_mask : 0, owner, continues ? owner : -1, -1};
    batch_builder_add_sequence(&t->builder, &input);
    for (int32_t row = 0; row < input.row_count; row++)
        batch_builder_add_output(&t->builder, row, -1, nullptr, 0);
}

/* Its context was never written to the KV cache, so its rows may be NaN. */
static void add_other_sequence(sequence_run *t, int32_t owner, batch_sequence_kind seq_kind,
                               int32_t context_length) {
    static const int32_t tokens[BATCH_MAX_TREE_DEPTH] = {3, 1, 4, 1, 5, 9, 2, 6};
    int32_t row_count = 1 + random_below(&t->random, BATCH_MAX_TREE_DEPTH);
    add_seq(t, owner, (batch_sequence_input){seq_kind, context_length, row_count, tokens});
}

/* Generates the next step's rows, and lists in `own` those on the sequence's true path. */
static batch_sequence_input generate_rows(sequence_run *t, int32_t *tokens, int32_t *parents,
                                          int_vec *own) {
    bool is_tree = t->done_count >= t->schedule_options.prompt_token_count;
    int32_t row_count = is_tree ? t->schedule_options.tree_rows
                                : MIN(t->schedule_options.chunk_rows,
                                      t->schedule_options.prompt_token_count - t->done_count);
    int32_t depths[160] = {};
    for (int32_t row = 0; row < row_count; row++) {
        int32_t own_count = (int32_t)own->n;
        bool can_extend =
            own_count <= BATCH_MAX_TREE_DEPTH && t->done_count + own_count < t->token_count;
        if (!is_tree || !row || (can_extend && random_below(&t->random, 2))) {
            tokens[row] = get_sequence_token(t, t->done_count + own_count);
            parents[row] = row ? own->items[own_count - 1] : -1;
            vec_push(own, row);
        } else {
            tokens[row] = random_below(&t->random, t->model->shape.vocab_size);
            parents[row] = random_below(&t->random, row);
            if (depths[parents[row]] == BATCH_MAX_TREE_DEPTH) parents[row] = 0;
        }
        depths[row] = row ? depths[parents[row]] + 1 : 0;
    }
    return (batch_sequence_input){is_tree ? SEQ_DECODE : SEQ_PREFILL, t->done_count, row_count,
                                  tokens, parents};
}

static void record_rows(sequence_run *t, const batch_header *p, const batch_sequence *seq,
                        const int_vec *own) {
    compute_backend *backend = t->model->backend;
    int32_t row_count = p->passes[PASS_TARGET].row_count, width = t->model->shape.hidden_size;
    float *rows = mem_alloc((size_t)row_count * (size_t)width, sizeof *rows);
    error_msg err;
    for (backend_buffer buffer = CHECK_HIDDEN; buffer <= CHECK_AUX; buffer++) {
        assert_ok(backend->read(backend, buffer, row_count, width, rows, &err), &err);
        for (size_t i = 0; i < own->n; i++) {
            const float *row = rows + (seq->first_row + own->items[i]) * width;
            const sample_output *out = &t->model->result.outputs[seq->first_output + own->items[i]];
            assert_true(isfinite(row[0]) && out->chosen.token >= 0);
            uint64_t *sum = &t->digests[(size_t)t->done_count + i];
            *sum = update_digest(*sum, row, (size_t)width * sizeof *row);
            *sum = update_digest(*sum, out,
                                 4 * sizeof(token_logprob)); /* chosen, and three alternatives */
        }
    }
    free(rows);
}

static void run_step(sequence_run *t) {
    int32_t tokens[160], parents[160];
    int_vec own = {};
    batch_builder_begin(&t->builder, t->schedule_options.page_size);
    for (size_t i = 0; i < t->kv_copies.n; i++)
        batch_builder_add_kv_copy(&t->builder, t->kv_copies.items[i]);
    batch_sequence_input input = generate_rows(t, tokens, parents, &own);
    if (t->schedule_options.has_other_sequences) {
        add_other_sequence(t, 1, SEQ_DECODE, t->token_count + 200);
        add_other_sequence(t, 2, SEQ_DECODE, 0);
    }
    add_seq(t, 0, input);
    if (t->schedule_options.has_other_sequences && random_below(&t->random, 2))
        add_other_sequence(t, 3, SEQ_PREFILL, 0);
    const batch_header *p = batch_builder_end(&t->builder);
    const batch_sequence *seq =
        &batch_get_sequences(p, PASS_TARGET)[t->schedule_options.has_other_sequences ? 2 : 0];
    error_msg err;
    assert_ok(check_model_run(t->model, p, run_forward, t->schedule_options.flags, &err), &err);
    record_rows(t, p, seq, &own);
    assert(own.n);
    t->kv_copies.n = 0;
    t->accepted_row_mask =
        batch_get_rows(p, PASS_TARGET)[seq->first_row + own.items[own.n - 1]].ancestors & ~1ULL;
    for (int32_t i = 0; i < (int32_t)own.n; i++) {
        kv_copy copy = {batch_get_slot(p, seq, t->done_count + own.items[i]),
                        batch_get_slot(p, seq, t->done_count + i)};
        if (copy.source_slot != copy.destination_slot) vec_push(&t->kv_copies, copy);
    }
    t->done_count += (int32_t)own.n;
    vec_free(&own);
}

static uint64_t *run_sequence(const backend_platform *platform, check_shape shape,
                              int32_t token_count, schedule schedule_options) {
    sequence_run t = {.schedule_options = schedule_options,
                      .token_count = token_count,
                      .random = (uint64_t)schedule_options.tree_rows << 32};
    shape.page_size = schedule_options.page_size;
    int32_t max_kv_length = token_count + 200 + BATCH_MAX_TREE_DEPTH;
    t.model = schedules_create_model(platform, &shape, schedule_options.config, max_kv_length);
    t.digests = mem_alloc((size_t)token_count, sizeof *t.digests);
    for (int32_t page = 4 * CEIL_DIV(max_kv_length, schedule_options.page_size); page--;)
        vec_push(&t.pages, page);
    while (t.done_count < token_count) run_step(&t);
    check_model_destroy(t.model);
    vec_free(&t.pages);
    vec_free(&t.kv_copies);
    batch_builder_free(&t.builder);
    return t.digests;
}

void assert_same_bits(const backend_platform *platform, const check_shape *shape,
                      int32_t token_count, const schedule *schedules, size_t n) {
    uint64_t *expected = run_sequence(platform, *shape, token_count, schedules[0]);
    for (size_t i = 1; i < n; i++) {
        uint64_t *actual = run_sequence(platform, *shape, token_count, schedules[i]);
        for (int32_t position = 0; position < token_count; position++) {
            if (actual[position] == expected[position]) continue;
            fail_msg("type %d, schedule %zu: other bits at position %d", shape->type, i, position);
        }
        free(actual);
    }
    free(expected);
}

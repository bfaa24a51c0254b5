#include "kernels/check/checker.h"

#include <math.h>

static int32_t count_pages(const check_seq *seq, const check_batch *batch, int32_t page_size) {
    return CEIL_DIV(seq->context_length + seq->row_count + batch->block_size, page_size);
}

static int32_t count_seqs(const check_batch *batch) {
    int32_t n = 0;
    while (n < CHECK_MAX_SEQS && batch->seqs[n].row_count) n++;
    return n;
}

/* The smallest limits that fit the batches, so that an out-of-bounds access leaves the workspace.
 */
static backend_limits find_limits(const check_case *c) {
    backend_limits limits = {.max_rows = 48, .state_tree_rows = 1};
    for (const check_batch *b = c->batches; b < c->batches + CHECK_MAX_BATCHES; b++) {
        int32_t sequence_count = count_seqs(b), row_count = 0, page_count = 0;
        for (int32_t i = 0; i < sequence_count; i++) {
            int32_t seq_pages = count_pages(&b->seqs[i], b, c->shape.page_size);
            limits.max_kv_length = MAX(limits.max_kv_length, seq_pages * c->shape.page_size);
            if (b->seqs[i].kind == SEQ_DECODE)
                limits.state_tree_rows = MAX(limits.state_tree_rows, b->seqs[i].row_count);
            row_count += b->seqs[i].row_count;
            page_count += seq_pages;
        }
        limits.max_rows = MAX(limits.max_rows, MAX(row_count, sequence_count * b->block_size));
        limits.max_sequences = MAX(limits.max_sequences, sequence_count);
        limits.page_count = MAX(limits.page_count, page_count + 1);
    }
    return limits;
}

bool checker_init(kernel_checker *checker, const backend_platform *platform,
                  const backend_config *base_config, const check_case *c, error_msg *err) {
    *checker = (kernel_checker){.test = c,
                                .shape = &c->shape,
                                .limits = find_limits(c),
                                .random = c->seed << 32,
                                .err = err};
    backend_config config = *base_config;
    config.limits = checker->limits;
    checker->subject = check_model_create(platform, config, &c->shape, err);
    if (!checker->subject) return false;
    checker->reference = check_model_create(&backend_reference, config, &c->shape, err);
    return checker->reference;
}

void checker_free(kernel_checker *checker) {
    check_model_destroy(checker->subject);
    check_model_destroy(checker->reference);
    for (int32_t i = 0; i < CHECK_MAX_SEQS; i++) {
        vec_free(&checker->seqs[i].tokens);
        vec_free(&checker->seqs[i].parents);
        vec_free(&checker->seqs[i].pages);
    }
    batch_builder_free(&checker->builder);
}

/* Mostly chains, with branches from random nodes. */
static void generate_tree(kernel_checker *checker, checker_sequence *seq) {
    int32_t depths[BATCH_MAX_TREE_ROWS] = {};
    vec_push(&seq->parents, -1);
    for (int32_t i = 1; i < seq->row_count; i++) {
        int32_t parent = i - 1;
        if (i == 2 || check_random_below(&checker->random, 4) == 0) {
            parent = check_random_below(&checker->random, MAX(i - 1, 1));
        }
        if (depths[parent] == BATCH_MAX_TREE_DEPTH) parent = 0;
        depths[i] = depths[parent] + 1;
        vec_push(&seq->parents, parent);
    }
}

void checker_set_batch(kernel_checker *checker, const check_batch *batch) {
    int32_t free_count = checker->limits.page_count;
    int32_t *free_pages = mem_alloc((size_t)free_count, sizeof *free_pages);
    for (int32_t i = 0; i < free_count; i++) free_pages[i] = i;
    checker->sequence_count = count_seqs(batch);
    checker->block_size = batch->block_size;
    for (int32_t s = 0; s < checker->sequence_count; s++) {
        checker_sequence *seq = &checker->seqs[s];
        seq->kind = batch->seqs[s].kind;
        seq->context_length = batch->seqs[s].context_length;
        seq->row_count = batch->seqs[s].row_count;
        seq->tokens.n = seq->parents.n = seq->pages.n = 0;
        for (int32_t i = 0; i < seq->row_count; i++) {
            int32_t last = checker->shape->vocab_size - 1;
            vec_push(&seq->tokens, i ? check_random_below(&checker->random, last) : last);
        }
        if (seq->kind == SEQ_DECODE) generate_tree(checker, seq);
        for (int32_t n = count_pages(&batch->seqs[s], batch, checker->shape->page_size); n; n--) {
            int32_t at = check_random_below(&checker->random, free_count);
            vec_push(&seq->pages, free_pages[at]);
            free_pages[at] = free_pages[--free_count];
        }
    }
    free(free_pages);
}

batch_sequence_input checker_get_sequence_input(const kernel_checker *checker, int32_t seq) {
    const checker_sequence *s = &checker->seqs[seq];
    return (batch_sequence_input){
        .kind = s->kind,
        .context_length = s->context_length,
        .row_count = s->row_count,
        .tokens = s->tokens.items,
        .parents = s->kind == SEQ_DECODE ? s->parents.items : nullptr,
        .pages = s->pages.items,
        .page_count = (int32_t)s->pages.n,
        .rope_offset = 5 * seq + 3,
        .sampler = {.top_p = 1, .repetition_penalty = 1, .top_logprob_count = -1}};
}

/* Gives the batch's last sequence an output for each row of a tree, or for a prompt's last row. */
static void add_outputs(kernel_checker *checker, int32_t seq) {
    const checker_sequence *s = &checker->seqs[seq];
    for (int32_t row = s->kind == SEQ_DECODE ? 0 : s->row_count - 1; row < s->row_count; row++) {
        batch_builder_add_output(&checker->builder, row, -1, nullptr, 0);
    }
}

static void add_draft(kernel_checker *checker, int32_t seq) {
    static const batch_draft drafts[] = {
        {.node_count = BATCH_MAX_TREE_ROWS - 1, .noise_weight = 0.5f},
        {.node_count = BATCH_MAX_TREE_DEPTH, .is_chain = true, .noise_weight = 0.25f},
        {.node_count = 9},
    };
    batch_draft draft = drafts[(size_t)(seq + checker->block_size) % COUNT_OF(drafts)];
    batch_builder_add_draft(&checker->builder, draft, checker->block_size, 1);
}

const batch_header *checker_build_batch(kernel_checker *checker) {
    batch_builder_begin(&checker->builder, checker->shape->page_size);
    for (int32_t seq = 0; seq < checker->sequence_count; seq++) {
        batch_sequence_input input = checker_get_sequence_input(checker, seq);
        batch_builder_add_sequence(&checker->builder, &input);
        add_outputs(checker, seq);
        add_draft(checker, seq);
    }
    return batch_builder_end(&checker->builder);
}

float *checker_create_random_rows(kernel_checker *checker, int32_t row_count, int32_t width,
                                  float size) {
    static const float factors[] = {1, 20, 0.002f, 1, 0.5f};
    float *values = mem_alloc((size_t)row_count * (size_t)width, sizeof *values);
    for (int32_t i = 0; i < row_count * width; i++) {
        float factor = factors[(size_t)(i / width) % COUNT_OF(factors)];
        values[i] = size * factor * check_random_unit(&checker->random);
    }
    return values;
}

bool checker_write(kernel_checker *checker, backend_buffer buffer, int32_t row_count, int32_t width,
                   const float *values) {
    compute_backend *subject = checker->subject->backend, *reference = checker->reference->backend;
    return subject->write(subject, buffer, row_count, width, values, checker->err) &&
           reference->write(reference, buffer, row_count, width, values, checker->err);
}

bool checker_write_random(kernel_checker *checker, backend_buffer buffer, int32_t row_count,
                          int32_t width, float size) {
    float *values = checker_create_random_rows(checker, row_count, width, size);
    bool ok = checker_write(checker, buffer, row_count, width, values);
    free(values);
    return ok;
}

bool checker_run_step(kernel_checker *checker, const batch_header *p, forward_fn *forward,
                      uint32_t flags) {
    return check_model_run(checker->subject, p, forward, flags, checker->err) &&
           check_model_run(checker->reference, p, forward, flags, checker->err);
}

/* Rounding to BF16 has a relative standard deviation just under 2^-9. Independent errors in the
 * terms of a random sum give the sum the same relative error, and successive roundings add in
 * quadrature. Six standard deviations make a false alarm unlikely and still detect a wrong term.
 * With quantized weights or KV, up to one rounding in three is to INT8, which is four times as
 * coarse. */
double checker_get_tolerance(const kernel_checker *checker, int32_t rounding_count) {
    const check_shape *s = checker->shape;
    bool has_int8 = weight_get_block_cols(s->type) > 1 || s->mixes_types || s->kv_8bit;
    return 6 * 0x1p-9 * sqrt(rounding_count * (has_int8 ? (1 + 1 + 4 * 4) / 3.0 : 1));
}

bool checker_compare_value(kernel_checker *checker, const char *what, int32_t index,
                           double expected, double actual, double tolerance) {
    double routing_weight = expected == actual ? 0 : fabs(actual - expected) / tolerance;
    checker->error_ratio =
        isnan(routing_weight) ? INFINITY : fmax(checker->error_ratio, routing_weight);
    if (routing_weight <= 1) return true;
    return error_set(checker->err, "%s %d is %.6g, expected %.6g within %.2g", what, index, actual,
                     expected, tolerance);
}

static bool compare_row(kernel_checker *checker, const float *expected, const float *actual,
                        const float *added_to, int32_t width, double tolerance) {
    double squares = 0;
    for (int32_t i = 0; i < width; i++)
        squares += pow(expected[i] - (added_to ? added_to[i] : 0), 2);
    double typical = fmax(sqrt(squares / width), checker->min_magnitude);
    for (int32_t i = 0; i < width; i++) {
        double size = fmax(typical, fabsf(expected[i] - (added_to ? added_to[i] : 0)));
        double allowed = tolerance * size + 0x1p-20 * fabsf(expected[i]); /* The sum is float32. */
        if (!checker_compare_value(checker, "column", i, expected[i], actual[i], allowed))
            return false;
    }
    return true;
}

bool checker_compare_buffer(kernel_checker *checker, backend_buffer buffer, int32_t row_count,
                            int32_t width, const float *added_to, int32_t rounding_count) {
    compute_backend *subject = checker->subject->backend, *reference = checker->reference->backend;
    size_t n = (size_t)row_count * (size_t)width;
    float *expected = mem_alloc(n, sizeof *expected), *actual = mem_alloc(n, sizeof *actual);
    bool ok = subject->read(subject, buffer, row_count, width, actual, checker->err) &&
              reference->read(reference, buffer, row_count, width, expected, checker->err);
    for (int32_t row = 0; ok && row < row_count; row++) {
        size_t at = (size_t)row * (size_t)width;
        ok = compare_row(checker, expected + at, actual + at, added_to ? added_to + at : nullptr,
                         width, checker_get_tolerance(checker, rounding_count)) ||
             error_prefix(checker->err, "row %d of %d", row, row_count);
    }
    free(expected);
    free(actual);
    return ok;
}

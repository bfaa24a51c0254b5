/* attention.c: checks for the operations that write, read or copy the KV cache. The cache cannot be
 * read back, so writes are observed through `attention`. */
#include <math.h>

#include "kernels/check/checker.h"

constexpr int QUERY_ROUNDINGS = 4; /* input, weights, product, rotated head */

static void run_qkv_rope(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    backend->qkv_rope(backend, invocation_get_pass(invocation),
                      invocation_get_input(invocation, invocation->model->attention_norm),
                      invocation_get_qkv(invocation), CHECK_QUERY);
}

static void run_both_layers(compute_backend *backend, const batch_header *, void *context) {
    const check_model *m = ((const check_invocation *)context)->model;
    for (int layer = 0; layer < 2; layer++) {
        backend->qkv_rope(backend, PASS_TARGET, (backend_input){CHECK_HIDDEN, m->attention_norm},
                          &m->qkv[layer], CHECK_QUERY);
    }
}

static void run_attention(compute_backend *backend, const batch_header *p, void *context) {
    const check_invocation *invocation = context;
    if (p->kv_copy_count) backend->copy_kv(backend, invocation_get_qkv(invocation)->kv.cache);
    run_qkv_rope(backend, p, context);
    invocation_run_attention(backend, invocation_get_pass(invocation), invocation,
                             invocation_get_qkv(invocation));
}

static bool compare(kernel_checker *checker, const batch_header *p, forward_fn *forward,
                    uint32_t flags) {
    int32_t row_count = p->passes[flags & VARIANT_DRAFT_PASS ? PASS_DRAFT : PASS_TARGET].row_count;
    int32_t width = checker->shape->head_count * checker->shape->head_dim;
    bool attends = forward == run_attention;
    return checker_write_random(checker, CHECK_HIDDEN, row_count, checker->shape->hidden_size, 1) &&
           checker_run_step(checker, p, forward, flags) &&
           checker_compare_buffer(checker, attends ? CHECK_ATTENTION_OUTPUT : CHECK_QUERY,
                                  row_count, width, nullptr,
                                  attends ? ATTENTION_ROUNDINGS : QUERY_ROUNDINGS);
}

bool check_qkv_rope(kernel_checker *checker) {
    return compare(checker, checker_build_batch(checker), run_qkv_rope, 0) &&
           compare(checker, checker_build_batch(checker), run_qkv_rope,
                   VARIANT_DRAFT_PASS | VARIANT_NO_NORM_STORE);
}

/* Writes a sequence's context to the KV cache, and NaN to the rest of its pages, which no row may
 * read. */
static bool fill_pages(kernel_checker *checker, int32_t seq) {
    batch_sequence_input input = checker_get_sequence_input(checker, seq);
    int32_t context_length = input.context_length,
            key_count = input.page_count * checker->shape->page_size;
    int32_t width = checker->shape->hidden_size;
    int32_t *tokens = mem_alloc((size_t)checker->limits.max_rows, sizeof *tokens);
    input.kind = SEQ_PREFILL;
    input.tokens = tokens;
    input.parents = nullptr;
    bool ok = true;
    for (input.context_length = 0; ok && input.context_length < key_count;
         input.context_length += input.row_count) {
        input.row_count = MIN(checker->limits.max_rows, key_count - input.context_length);
        batch_builder_begin(&checker->builder, checker->shape->page_size);
        batch_builder_add_sequence(&checker->builder, &input);
        float *rows = checker_create_random_rows(checker, input.row_count, width, 1);
        for (int32_t i = MAX(context_length - input.context_length, 0) * width;
             i < input.row_count * width; i++) {
            rows[i] = NAN;
        }
        ok = checker_write(checker, CHECK_HIDDEN, input.row_count, width, rows) &&
             checker_run_step(checker, batch_builder_end(&checker->builder), run_both_layers, 0);
        free(rows);
    }
    free(tokens);
    return ok;
}

bool check_attention(kernel_checker *checker) {
    for (int32_t seq = 0; seq < checker->sequence_count; seq++) {
        if (!fill_pages(checker, seq)) return false;
    }
    return compare(checker, checker_build_batch(checker), run_attention, 0) &&
           compare(checker, checker_build_batch(checker), run_attention, VARIANT_LAYER_1);
}

bool check_attention_masks(kernel_checker *checker) {
    static const uint32_t cases[] = {VARIANT_WINDOW,
                                     VARIANT_WINDOW | VARIANT_NON_CAUSAL,
                                     VARIANT_DRAFT_PASS,
                                     VARIANT_DRAFT_PASS | VARIANT_NON_CAUSAL,
                                     VARIANT_DRAFT_PASS | VARIANT_WINDOW,
                                     VARIANT_DRAFT_PASS | VARIANT_WINDOW | VARIANT_NON_CAUSAL};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (compare(checker, checker_build_batch(checker), run_attention, cases[i])) continue;
        return error_prefix(checker->err, "%s pass, %s, %s window",
                            cases[i] & VARIANT_DRAFT_PASS ? "draft" : "target",
                            cases[i] & VARIANT_NON_CAUSAL ? "non-causal" : "causal",
                            cases[i] & VARIANT_WINDOW ? "with a" : "no");
    }
    return true;
}

/* Adds the KV copies that commit the path to a sequence's last row; returns the new context_length.
 */
static int32_t commit_last_row(const batch_header *p, const batch_sequence *seq,
                               batch_builder *next) {
    const batch_row *rows = batch_get_rows(p, PASS_TARGET) + seq->first_row;
    const batch_row *last = &rows[seq->row_count - 1];
    for (int32_t i = 0; seq->kind == SEQ_DECODE && i < seq->row_count; i++) {
        kv_copy copy = {rows[i].slot, batch_get_slot(p, seq, rows[i].position)};
        if (last->ancestors >> i & 1 && copy.source_slot != copy.destination_slot)
            batch_builder_add_kv_copy(next, copy);
    }
    return last->position + 1;
}

/* Runs the following step, with one row per sequence. The first of the two steps copies the KV of
 * both layers. */
bool check_copy_kv(kernel_checker *checker) {
    const batch_header *p = checker_build_batch(checker);
    batch_builder next = {};
    bool ok = true;
    for (int layer = 0; ok && layer < 2; layer++) {
        batch_builder_begin(&next, checker->shape->page_size);
        for (int32_t seq = 0; seq < checker->sequence_count; seq++) {
            batch_sequence_input input = checker_get_sequence_input(checker, seq);
            input.kind = SEQ_DECODE;
            input.context_length =
                commit_last_row(p, &batch_get_sequences(p, PASS_TARGET)[seq], &next);
            input.row_count = 1;
            batch_builder_add_sequence(&next, &input);
        }
        if (layer) next.kv_copies.n = 0;
        ok = compare(checker, batch_builder_end(&next), run_attention, layer ? VARIANT_LAYER_1 : 0);
    }
    batch_builder_free(&next);
    return ok;
}

/* head.c: checks for the operations that consume logits. Rounding may swap tokens with close
 * logits, so the LM head GEMM is compared by logprobs only. Token selection is compared on
 * exact_head_op, which involves no rounding. */
#include <math.h>

#include "kernels/check/checker.h"

/* input, weights and logit, on logits whose size is just above 1 */
constexpr int HEAD_ROUNDINGS = 4;
constexpr double EXACT_TOLERANCE = 0.001; /* float32 sums and fast exponentials */
#define PICK(checker, values) ((values)[check_random_below(&(checker)->random, COUNT_OF(values))])

static void run_sample(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    const check_model *m = invocation->model;
    backend->sample(backend, invocation_get_input(invocation, m->final_norm),
                    invocation->flags & VARIANT_NO_NORM_STORE ? m->exact_head_op.lm_head
                                                              : m->table);
}

static void run_verify_tree(compute_backend *backend, const batch_header *p, void *context) {
    run_sample(backend, p, context);
    backend->verify_tree(backend);
    backend->embed(backend, PASS_DRAFT, ((const check_invocation *)context)->model->table, 1,
                   (backend_output){CHECK_HIDDEN, OUTPUT_STORE});
}

static void run_accepted_kv(compute_backend *backend, const batch_header *p, void *context) {
    const check_invocation *invocation = context;
    const qkv_op *qkv = invocation_get_qkv(invocation);
    qkv_op context_kv = *qkv;
    context_kv.q = nullptr;
    context_kv.uses_draft_kv_slots = true;
    run_sample(backend, p, context);
    backend->verify_tree(backend);
    backend->qkv_rope(backend, PASS_TARGET,
                      (backend_input){CHECK_AUX, invocation->model->final_norm}, &context_kv,
                      CHECK_QUERY);
    backend->embed(backend, PASS_DRAFT, invocation->model->table, 1,
                   (backend_output){CHECK_HIDDEN, OUTPUT_STORE});
    backend->qkv_rope(backend, PASS_DRAFT,
                      (backend_input){CHECK_HIDDEN, invocation->model->mlp_norm}, qkv, CHECK_QUERY);
    invocation_run_attention(backend, PASS_DRAFT, invocation, qkv);
}

static int32_t count_candidates(uint32_t flags) {
    return flags & VARIANT_EDGE_SCORES ? BATCH_DRAFT_CANDIDATES - 3 : BATCH_DRAFT_CANDIDATES;
}

static void run_build_draft_tree(compute_backend *backend, const batch_header *, void *context) {
    const check_invocation *invocation = context;
    draft_tree_op op = invocation->model->exact_head_op;
    backend_input input = invocation_get_input(invocation, invocation->model->final_norm);
    op.candidate_count = count_candidates(invocation->flags);
    if (invocation->flags & VARIANT_EDGE_SCORES) {
        op.multiplier = 0.75f;
        op.soft_cap = 8;
        op.row_tokens = nullptr;
        backend->linear(backend, PASS_DRAFT, input, invocation->model->edge_projection,
                        (backend_output){op.edge_features, OUTPUT_STORE});
    } else {
        op.predecessors = op.successors = nullptr;
    }
    if (!(invocation->flags & VARIANT_NO_NORM_STORE)) {
        op.lm_head = invocation->model->table;
        op.row_tokens = nullptr;
    }
    backend->build_draft_tree(backend, input, &op);
}

/* With a `tolerance` above EXACT_TOLERANCE, only the logprobs are compared. */
static bool compare_scores(kernel_checker *checker, const token_logprob *expected,
                           const token_logprob *actual, int32_t n, double tolerance) {
    for (int32_t i = 0; i < n; i++) {
        if (tolerance <= EXACT_TOLERANCE &&
            !checker_compare_value(checker, "the token of rank", i, expected[i].token,
                                   actual[i].token, 0)) {
            return false;
        }
        if (!checker_compare_value(checker, "the logprob of rank", i, expected[i].logprob,
                                   actual[i].logprob, tolerance)) {
            return false;
        }
    }
    return true;
}

static bool compare_output(kernel_checker *checker, int32_t i, int32_t top_logprob_count,
                           double tolerance) {
    const sample_output *expected = &checker->reference->result.outputs[i];
    const sample_output *actual = &checker->subject->result.outputs[i];
    if (!checker_compare_value(checker, "the token of output", i, expected->chosen.token,
                               actual->chosen.token, 0)) {
        return false;
    }
    if (expected->chosen.token < 0 || top_logprob_count < 0) return true;
    return checker_compare_value(checker, "the logprob of output", i, expected->chosen.logprob,
                                 actual->chosen.logprob, tolerance) &&
           compare_scores(checker, expected->top, actual->top, top_logprob_count, tolerance);
}

static bool compare_outputs(kernel_checker *checker, const batch_header *p, double tolerance) {
    for (int32_t i = 0; i < p->output_count; i++) {
        const batch_output *output = &batch_get_outputs(p)[i];
        const sampling_params *s =
            &batch_get_sampling_params(p)[batch_get_rows(p, PASS_TARGET)[output->row].seq];
        if (compare_output(checker, i, s->top_logprob_count, tolerance)) continue;
        return error_prefix(checker->err,
                            "temperature %g, top-k %d, top-p %g, min-p %g, %d bias entries%s",
                            s->temperature, s->top_k, s->top_p, s->min_p, s->bias_entry_count,
                            output->mask < 0 ? "" : ", a mask");
    }
    return true;
}

/* Scores forced tokens, on every row of a tree and every second row of a prefill chunk. */
bool check_head(kernel_checker *checker) {
    batch_builder_begin(&checker->builder, checker->shape->page_size);
    for (int32_t seq = 0; seq < checker->sequence_count; seq++) {
        batch_sequence_input input = checker_get_sequence_input(checker, seq);
        input.sampler.top_logprob_count = BATCH_MAX_TOP_LOGPROBS;
        batch_builder_add_sequence(&checker->builder, &input);
        for (int32_t row = 0; row < input.row_count; row += input.kind == SEQ_DECODE ? 1 : 2) {
            batch_builder_add_output(&checker->builder, row, input.tokens[row], nullptr, 0);
        }
    }
    const batch_header *p = batch_builder_end(&checker->builder);
    int32_t row_count = p->passes[PASS_TARGET].row_count;
    return checker_write_random(checker, CHECK_HIDDEN, row_count, checker->shape->hidden_size, 1) &&
           checker_run_step(checker, p, run_sample, 0) &&
           compare_outputs(checker, p, checker_get_tolerance(checker, HEAD_ROUNDINGS));
}

/* Writes one-hot rows, which select columns of the exact LM head. Adjacent rows often select the
 * same column, so that tree paths repeat tokens and penalties apply. With `has_nonfinite`, a few
 * rows give NaN or infinite logits. */
static bool write_one_hot(kernel_checker *checker, int32_t row_count, bool has_nonfinite) {
    static const float values[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, NAN, 0x1p127f};
    int32_t width = checker->shape->hidden_size, column = 0;
    float *rows = mem_alloc((size_t)row_count * (size_t)width, sizeof *rows);
    for (int32_t row = 0; row < row_count; row++) {
        if (!row || check_random_below(&checker->random, 2)) {
            column = check_random_below(&checker->random, width);
        }
        float value = has_nonfinite ? PICK(checker, values) : 1;
        rows[row * width + (value == 1 ? column : 4)] = value; /* Column 4 has logits above 2. */
    }
    bool ok = checker_write(checker, CHECK_HIDDEN, row_count, width, rows);
    free(rows);
    return ok;
}

/* Writes one-hot rows, and sets most nodes to the token that the target samples at their parent. */
static bool make_trees_acceptable(kernel_checker *checker, bool has_nonfinite) {
    const batch_header *p = checker_build_batch(checker);
    if (!write_one_hot(checker, p->passes[PASS_TARGET].row_count, has_nonfinite)) return false;
    if (!check_model_run(checker->reference, p, run_sample, VARIANT_NO_NORM_STORE, checker->err))
        return false;
    for (int32_t s = 0; s < p->tree_sequence_count; s++) {
        const sample_output *outputs = checker->reference->result.outputs +
                                       batch_get_sequences(p, PASS_TARGET)[s].first_output;
        checker_sequence *seq = &checker->seqs[s];
        for (int32_t row = 1; row < seq->row_count; row++) {
            int32_t token = outputs[seq->parents.items[row]].chosen.token;
            bool is_rejected =
                token < 0 || row == 1 || check_random_below(&checker->random, 8) == 0;
            seq->tokens.items[row] = is_rejected ? row % checker->shape->vocab_size : token;
        }
    }
    return true;
}

/* Penalties and biases are sums of few powers of two, so that ties stay ties on every device. */
static sampling_params generate_sampling_params(kernel_checker *checker) {
    static const float temperatures[] = {0, 0.3f, 1, 1, 1.7f},
                       top_ps[] = {1, 1, 0.9f, 0.37f, 1e-6f};
    static const float min_ps[] = {0, 0, 0.05f, 0.6f}, penalties[] = {0, 0, 1.25f, -0.5f};
    static const float repetitions[] = {1, 1, 2, 0.5f};
    static const int32_t top_ks[] = {0, 0, 0, 1, 3, 50, 1 << 20},
                         top_count[] = {-1, 0, 3, BATCH_MAX_TOP_LOGPROBS};
    sampling_params s = {.seed = ~checker->random};
    s.temperature = PICK(checker, temperatures);
    s.top_p = PICK(checker, top_ps);
    s.min_p = PICK(checker, min_ps);
    s.top_k = PICK(checker, top_ks);
    s.frequency_penalty = PICK(checker, penalties);
    s.presence_penalty = PICK(checker, penalties);
    s.repetition_penalty = PICK(checker, repetitions);
    s.top_logprob_count = PICK(checker, top_count);
    return s;
}

static int32_t generate_bias_entries(kernel_checker *checker, int32_t context_length,
                                     logit_bias_entry *bias_entries) {
    static const float biases[] = {0, 0, 1.5f, -3};
    int32_t n = 0;
    if (check_random_below(&checker->random, 3) == 0) return 0;
    for (int32_t token = 0; token < checker->shape->vocab_size; token++) {
        if (check_random_below(&checker->random, 3)) continue;
        logit_bias_entry bias_entry = {.token = token, .bias = PICK(checker, biases)};
        bias_entry.emitted_count = check_random_below(&checker->random, 3);
        bias_entry.in_prompt = check_random_below(&checker->random, 2);
        if (check_random_below(&checker->random, 3) == 0) {
            bias_entry.min_position = context_length + 1 + check_random_below(&checker->random, 4);
        }
        bias_entries[n++] = bias_entry;
    }
    return n;
}

/* Most have no mask; others allow half of the tokens, one token, or none. */
static void add_output(kernel_checker *checker, int32_t row) {
    int32_t vocab = checker->shape->vocab_size, word_count = CEIL_DIV(vocab, 32);
    int32_t kind = check_random_below(&checker->random, 12);
    uint32_t *mask = mem_alloc((size_t)word_count, sizeof *mask);
    for (int32_t token = 0; kind < 3 && token < vocab; token++) {
        mask[token / 32] |= (uint32_t)check_random_below(&checker->random, 2) << token % 32;
    }
    if (kind == 3) mask[(vocab - 1) / 32] = 1U << (vocab - 1) % 32;
    batch_builder_add_output(&checker->builder, row, -1, kind < 5 ? mask : nullptr, word_count);
    free(mask);
}

static const batch_header *generate_sampling_batch(kernel_checker *checker) {
    logit_bias_entry *bias_entries =
        mem_alloc((size_t)checker->shape->vocab_size, sizeof *bias_entries);
    batch_builder_begin(&checker->builder, checker->shape->page_size);
    for (int32_t seq = 0; seq < checker->sequence_count; seq++) {
        batch_sequence_input input = checker_get_sequence_input(checker, seq);
        input.sampler = generate_sampling_params(checker);
        input.sampler.bias_entry_count =
            generate_bias_entries(checker, input.context_length, bias_entries);
        input.bias_entries = bias_entries;
        batch_builder_add_sequence(&checker->builder, &input);
        int32_t first = input.kind == SEQ_DECODE ? 0 : input.row_count - 1;
        for (int32_t row = first; row < input.row_count; row++) add_output(checker, row);
    }
    free(bias_entries);
    return batch_builder_end(&checker->builder);
}

bool check_sample(kernel_checker *checker) {
    for (int32_t sample_gumbel = 0; sample_gumbel <= checker->test->sampling_case_count;
         sample_gumbel++) {
        if (sample_gumbel % 8 == 0 && !make_trees_acceptable(checker, true)) return false;
        const batch_header *p = generate_sampling_batch(checker);
        if (!checker_run_step(checker, p, run_sample, VARIANT_NO_NORM_STORE)) return false;
        if (!compare_outputs(checker, p, EXACT_TOLERANCE)) return false;
    }
    return true;
}

/* Observed through the anchor tokens that the draft blocks embed. */
bool check_verify_tree(kernel_checker *checker) {
    return make_trees_acceptable(checker, true) &&
           checker_run_step(checker, checker_build_batch(checker), run_verify_tree,
                            VARIANT_NO_NORM_STORE) &&
           checker_compare_buffer(checker, CHECK_HIDDEN,
                                  checker->sequence_count * checker->block_size,
                                  checker->shape->hidden_size, nullptr, 1);
}

/* Observed through the draft blocks' attention; the window limits that mostly to the accepted rows.
 */
bool check_accepted_kv(kernel_checker *checker) {
    const check_shape *shape = checker->shape;
    if (!make_trees_acceptable(checker, false)) return false;
    const batch_header *p = checker_build_batch(checker);
    int32_t row_count = p->passes[PASS_TARGET].row_count;
    return checker_write_random(checker, CHECK_AUX, row_count, shape->hidden_size, 1e5f) &&
           checker_run_step(checker, p, run_accepted_kv,
                            VARIANT_NO_NORM_STORE | VARIANT_WINDOW | VARIANT_LAYER_1) &&
           checker_compare_buffer(checker, CHECK_ATTENTION_OUTPUT, p->passes[PASS_DRAFT].row_count,
                                  shape->head_count * shape->head_dim, nullptr,
                                  ATTENTION_ROUNDINGS);
}

/* Nodes whose logprobs tie may come in either order, so each is looked up by its path. One that
 * the reference lacks must tie with the reference's last. */
static bool compare_nodes(kernel_checker *checker, const proposal *expected,
                          const proposal *actual) {
    if (actual->node_count != expected->node_count) {
        return error_set(checker->err, "%d nodes, expected %d", actual->node_count,
                         expected->node_count);
    }
    int32_t reference_rows_by_row[BATCH_MAX_TREE_ROWS] =
        {}; /* the reference's row for each actual row, or -1 */
    for (int32_t i = 0; i < actual->node_count; i++) {
        draft_proposal_node node = actual->nodes[i];
        if (node.parent < 0 || node.parent > i) {
            return error_set(checker->err, "node %d has parent %d", i, node.parent);
        }
        reference_rows_by_row[i + 1] = -1;
        for (int32_t j = 0; j < expected->node_count; j++) {
            draft_proposal_node other = expected->nodes[j];
            if (other.token == node.token && other.parent == reference_rows_by_row[node.parent])
                reference_rows_by_row[i + 1] = j + 1;
        }
        int32_t reference_node = (reference_rows_by_row[i + 1] < 0 ? expected->node_count
                                                                   : reference_rows_by_row[i + 1]) -
                                 1;
        if (!checker_compare_value(checker, "the logprob of node", i, expected->nodes[i].logprob,
                                   node.logprob, EXACT_TOLERANCE) ||
            !checker_compare_value(checker, "the logprob of the path to node", i,
                                   expected->nodes[reference_node].logprob, node.logprob,
                                   EXACT_TOLERANCE)) {
            return false;
        }
    }
    return true;
}

static bool compare_proposals(kernel_checker *checker, const batch_header *p, uint32_t flags) {
    bool is_exact = flags & VARIANT_NO_NORM_STORE;
    double tolerance = is_exact ? EXACT_TOLERANCE : checker_get_tolerance(checker, HEAD_ROUNDINGS);
    if (!checker_run_step(checker, p, run_build_draft_tree, flags)) return false;
    for (int32_t i = 0; i < batch_get_draft_count(p); i++) {
        const proposal *expected = &checker->reference->result.proposals[i];
        const proposal *actual = &checker->subject->result.proposals[i];
        for (int32_t d = 0; d < MIN(checker->block_size - 1, BATCH_MAX_TREE_DEPTH); d++) {
            if (!compare_scores(checker, expected->candidates[d], actual->candidates[d],
                                count_candidates(flags), tolerance)) {
                return error_prefix(checker->err, "block %d, depth %d", i, d + 1);
            }
        }
        if (is_exact && !compare_nodes(checker, expected, actual)) {
            return error_prefix(checker->err, "block %d%s", i,
                                flags & VARIANT_EDGE_SCORES ? ", edge scores" : "");
        }
    }
    return true;
}

bool check_build_draft_tree(kernel_checker *checker) {
    const batch_header *p = checker_build_batch(checker);
    int32_t row_count = p->passes[PASS_DRAFT].row_count;
    for (int32_t seq = 0; seq < checker->sequence_count; seq++)
        batch_get_sampling_params(p)[seq] = generate_sampling_params(checker);
    return checker_write_random(checker, CHECK_HIDDEN, row_count, checker->shape->hidden_size,
                                1e5f) &&
           compare_proposals(checker, p, 0) && write_one_hot(checker, row_count, false) &&
           compare_proposals(checker, p, VARIANT_NO_NORM_STORE) &&
           compare_proposals(checker, p, VARIANT_NO_NORM_STORE | VARIANT_EDGE_SCORES);
}

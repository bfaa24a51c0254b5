/* head.c: the reference operations that consume logits. They sort the whole vocabulary, so that
 * they follow sampling.h literally. */
#include "base/clock.h"
#include "kernels/batch/tree.h"
#include "kernels/reference/reference.h"

static int compare_best_first(const void *left, const void *right) {
    const token_logprob *a = left, *b = right;
    if (a->logprob != b->logprob) return a->logprob > b->logprob ? -1 : 1;
    return a->token - b->token;
}

/* The caller frees the result, whose `logprob` fields hold the scores. */
static token_logprob *rank(const float *scores, int32_t n) {
    token_logprob *ranked = mem_alloc((size_t)n, sizeof *ranked);
    for (int32_t token = 0; token < n; token++)
        ranked[token] = (token_logprob){token, scores[token]};
    qsort(ranked, (size_t)n, sizeof *ranked, compare_best_first);
    return ranked;
}

/* log(sum(exp(logits))); NaN if a logit is NaN or +inf, or all are -inf. */
static double compute_logsumexp(const float *logits, int32_t n) {
    double best = -INFINITY, total = 0;
    for (int32_t i = 0; i < n; i++) best = fmax(best, logits[i]);
    for (int32_t i = 0; i < n; i++) total += exp(logits[i] - best);
    return best + log(total);
}

/* A row with non-finite logits gets valid token ids with NaN logprobs. */
static void find_top(const float *logits, int32_t n, int32_t top_logprob_count,
                     token_logprob *top) {
    assert(top_logprob_count <= n);
    double shift = compute_logsumexp(logits, n);
    for (int32_t i = 0; i < top_logprob_count; i++) top[i] = (token_logprob){i, NAN};
    if (top_logprob_count <= 0 || isnan(shift)) return;
    token_logprob *ranked = rank(logits, n);
    for (int32_t i = 0; i < top_logprob_count; i++) {
        top[i] = (token_logprob){ranked[i].token, (float)(ranked[i].logprob - shift)};
    }
    free(ranked);
}

/* How many of the ranked tokens survive top-k, top-p and min-p. */
static int32_t count_survivors(const token_logprob *ranked, int32_t n, const sampling_params *s) {
    float lowest = s->top_k > 0 && s->top_k < n ? ranked[s->top_k - 1].logprob : -INFINITY;
    double best = ranked[0].logprob, total = 0, cumulative = 0;
    while (ranked[n - 1].logprob < lowest || ranked[n - 1].logprob == -INFINITY) n--;
    for (int32_t i = 0; i < n; i++) total += exp((ranked[i].logprob - best) / s->temperature);
    for (int32_t i = 0; i < n; i++) {
        double relative_probability = exp((ranked[i].logprob - best) / s->temperature);
        bool is_worse = i > 0 && ranked[i].logprob < ranked[i - 1].logprob;
        if (is_worse && s->top_p < 1 && cumulative >= s->top_p * total) return i;
        if (is_worse && relative_probability < s->min_p) return i;
        cumulative += relative_probability;
    }
    return n;
}

static int32_t sample_gumbel(const token_logprob *ranked, int32_t n, const sampling_params *s,
                             int32_t position) {
    if (ranked[0].logprob == -INFINITY) return -1;
    if (s->temperature == 0) return ranked[0].token;
    uint64_t key = sampling_make_key(s->seed, position);
    int32_t winner = -1, survivor_count = count_survivors(ranked, n, s);
    double best = -INFINITY;
    for (int32_t i = 0; i < survivor_count; i++) {
        int32_t token = ranked[i].token;
        double value = (double)ranked[i].logprob / s->temperature + sampling_gumbel(key, token);
        if (value < best || (value == best && token > winner)) continue;
        best = value;
        winner = token;
    }
    return winner;
}

static int32_t choose_token(const batch_header *p, const batch_output *output, const float *logits,
                            int32_t n) {
    const batch_row *row = &batch_get_rows(p, PASS_TARGET)[output->row];
    const sampling_params *sampler = &batch_get_sampling_params(p)[row->seq];
    float *scores = mem_alloc((size_t)n, sizeof *scores);
    for (int32_t token = 0; token < n; token++) {
        logit_bias_entry bias_entry = sampling_find_bias_entry(p, sampler, token);
        bool allowed =
            output->mask < 0 || batch_get_masks(p)[output->mask + token / 32] >> token % 32 & 1;
        scores[token] = allowed
                            ? sampling_apply_bias_entry(p, output->row, bias_entry, logits[token])
                            : -INFINITY;
    }
    token_logprob *ranked = rank(scores, n);
    int32_t token = sample_gumbel(ranked, n, sampler, row->position + 1);
    free(scores);
    free(ranked);
    return token;
}

void reference_sample(compute_backend *backend, backend_input input,
                      const backend_matrix *lm_head) {
    reference *ref = reference_get_running(backend);
    const batch_header *p = ref->batch;
    int32_t n = reference_get_matrix(lm_head)->row_count,
            width = reference_get_matrix(lm_head)->column_count;
    assert(ref->limits.has_lm_head && n <= ref->limits.vocab_size);
    reference_rows all = rows_load(ref, PASS_TARGET, input, width);
    reference_rows x = rows_create(p->output_count, width);
    for (int32_t i = 0; i < x.n; i++) {
        memcpy(rows_get_row(x, i), rows_get_row(all, batch_get_outputs(p)[i].row),
               (size_t)width * sizeof(float));
    }
    reference_rows logits = rows_multiply(x, lm_head, nullptr);
    for (int32_t i = 0; i < x.n; i++) {
        const batch_output *output = &batch_get_outputs(p)[i];
        int32_t top_logprob_count =
            batch_get_sampling_params(p)[batch_get_rows(p, PASS_TARGET)[output->row].seq]
                .top_logprob_count;
        assert(top_logprob_count <= BATCH_MAX_TOP_LOGPROBS && output->logprob_token < n);
        const float *row = rows_get_row(logits, i);
        double shift = compute_logsumexp(row, n);
        int32_t token = -1;
        if (!isnan(shift))
            token = output->logprob_token >= 0 ? output->logprob_token
                                               : choose_token(p, output, row, n);
        sample_output *answer = &ref->result->outputs[i];
        answer->chosen = (token_logprob){token, token < 0 ? NAN : (float)(row[token] - shift)};
        find_top(row, n, top_logprob_count, answer->top);
    }
    free(all.values);
    free(x.values);
    free(logits.values);
}

void reference_verify_tree(compute_backend *backend) {
    reference *ref = reference_get_running(backend);
    assert(ref->limits.has_lm_head);
    ref->verify_end_s = clock_get_seconds();
    for (int32_t seq = 0; seq < ref->batch->passes[PASS_TARGET].sequence_count; seq++) {
        tree_verify(ref->batch, seq, ref->result->outputs, 0, 1);
    }
}

static float compute_edge_score(const draft_tree_op *op, const float *e, int32_t from, int32_t to) {
    int32_t rank = reference_get_matrix(op->predecessors)->column_count;
    reference_rows codes = rows_create(2, rank);
    weight_read_row(reference_get_matrix(op->predecessors), from, rows_get_row(codes, 0));
    weight_read_row(reference_get_matrix(op->successors), to, rows_get_row(codes, 1));
    double sum = 0;
    for (int32_t r = 0; r < rank; r++)
        sum += (double)codes.values[r] * e[r] * codes.values[rank + r];
    free(codes.values);
    return (float)sum;
}

static void find_edges(const reference *ref, const batch_sequence *block, const draft_tree_op *op,
                       const proposal *out, tree_edge_scores *edges) {
    const batch_header *p = ref->batch;
    int32_t rank = reference_get_matrix(op->predecessors)->column_count;
    int32_t anchor = batch_get_rows(p, PASS_DRAFT)[block->first_row].token;
    for (int32_t d = 0; d < tree_get_max_depth(block); d++) {
        const float *e = reference_get_row(ref, op->edge_features, block->first_row + 1 + d, rank);
        for (int32_t previous = 0; previous < (d ? op->candidate_count : 1); previous++) {
            int32_t from = d ? out->candidates[d - 1][previous].token : anchor;
            for (int32_t c = 0; c < op->candidate_count; c++) {
                (*edges)[d][previous][c] =
                    compute_edge_score(op, e, from, out->candidates[d][c].token);
            }
        }
    }
}

void reference_build_draft_tree(compute_backend *backend, backend_input input,
                                const draft_tree_op *op) {
    reference *ref = reference_get_running(backend);
    const batch_header *p = ref->batch;
    const weight_view *head = reference_get_matrix(op->lm_head);
    assert(ref->limits.has_lm_head && head->row_count <= ref->limits.vocab_size);
    assert(!op->predecessors || ref->limits.has_edge_scores);
    assert(op->candidate_count > 0 && op->candidate_count <= BATCH_DRAFT_CANDIDATES);
    reference_rows x = rows_load(ref, PASS_DRAFT, input, head->column_count);
    reference_rows logits = rows_multiply(x, op->lm_head, nullptr);
    for (int32_t i = 0; i < logits.n * logits.width; i++) {
        float logit = logits.values[i] * op->multiplier;
        logits.values[i] = op->soft_cap > 0 ? op->soft_cap * tanhf(logit / op->soft_cap) : logit;
    }
    for (int32_t i = 0; i < batch_get_draft_count(p); i++) {
        const batch_sequence *block = &batch_get_sequences(p, PASS_DRAFT)[i];
        proposal *out = &ref->result->proposals[i];
        assert(batch_get_drafts(p)[i].node_count < BATCH_MAX_TREE_ROWS);
        for (int32_t d = 0; d < tree_get_max_depth(block); d++) {
            const float *row = rows_get_row(logits, block->first_row + 1 + d);
            find_top(row, logits.width, op->candidate_count, out->candidates[d]);
        }
        tree_edge_scores edges = {};
        tree_builder scratch = {};
        if (op->predecessors) find_edges(ref, block, op, out, &edges);
        const tree_edge_scores *used =
            op->predecessors ? (const tree_edge_scores *)&edges : nullptr;
        const float *tokens =
            op->row_tokens ? reference_get_values(op->row_tokens, head->row_count) : nullptr;
        tree_build(p, i, used, tokens, op->candidate_count, &scratch, out);
    }
    free(x.values);
    free(logits.values);
}

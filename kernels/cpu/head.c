/* head.c: the LM head and the operations on its logits: sampling, tree verification and draft tree
 * construction. */
#include <float.h>

#include "base/clock.h"
#include "kernels/batch/tree.h"
#include "kernels/cpu/matmul.h"
#include "kernels/quantization/half.h"

/* The top-p nucleus usually lies within this many nats of the maximum score. */
constexpr int NUCLEUS_CUTOFF_NATS = 7;
constexpr int MAX_INSERTION_TOP_K = 64; /* A larger top-k is found by bisection. */

/* Finds the n highest scores in descending order; the lower token id wins a tie. `logprob` holds
 * the raw score. */
static void find_top_k(const cpu_kernels *kernels, cpu_scores scores, int32_t n,
                       token_logprob *top) {
    scores.threshold = -INFINITY;
    int32_t found_count = 0;
    for (int32_t token = 0; token < scores.count;
         token = kernels->find_next_candidate(scores, token + 1)) {
        token_logprob next = {token, scores.values[token]};
        int32_t index = found_count < n ? found_count++ : n - 1;
        for (; index > 0 && top[index - 1].logprob < next.logprob; index--)
            top[index] = top[index - 1];
        top[index] = next;
        if (found_count == n) scores.threshold = nextafterf(top[n - 1].logprob, INFINITY);
    }
    assert(found_count == n);
}

/* Maps float bits to an int32 with the same ordering. It is its own inverse. */
static uint32_t convert_ordered_bits(uint32_t bits) {
    return bits >> 31 ? bits ^ 0x7fffffff : bits;
}

static float find_kth_largest(const cpu_kernels *kernels, cpu_scores scores, int32_t k,
                              float max_score) {
    if (k <= MAX_INSERTION_TOP_K) {
        token_logprob top[MAX_INSERTION_TOP_K];
        find_top_k(kernels, scores, k, top);
        return top[k - 1].logprob;
    }
    int64_t low = (int32_t)convert_ordered_bits(float_to_bits(-INFINITY));
    int64_t high = (int32_t)convert_ordered_bits(float_to_bits(max_score));
    while (low < high) {
        int64_t middle = low + (high - low + 1) / 2;
        scores.threshold = float_from_bits(convert_ordered_bits((uint32_t)middle));
        int32_t count = kernels->count_candidates(scores);
        if (count == k) return scores.threshold;
        if (count > k) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return float_from_bits(convert_ordered_bits((uint32_t)low));
}

/* Steps 2 and 3 of sampling.h. Top-k, top-p and min-p are each a threshold on the score. The top-p
 * threshold is never computed; rejection sampling replaces it: a sampled token outside the nucleus
 * excludes every token that scores no higher, and sampling repeats. */
static int32_t sample_token(const cpu_kernels *kernels, cpu_scores scores, float max_score,
                            const sampling_params *s, int32_t position) {
    if (!(max_score > -INFINITY)) return -1;
    if (s->temperature == 0 || max_score == INFINITY) {
        return kernels->find_next_candidate((cpu_scores){scores.values, scores.count, max_score},
                                            0);
    }
    scores.threshold = -FLT_MAX;
    if (s->top_k > 0 && s->top_k < scores.count) {
        scores.threshold =
            fmaxf(scores.threshold, find_kth_largest(kernels, scores, s->top_k, max_score));
    }
    cpu_scores after_top_k = scores;
    float nucleus_mass = 0; /* top_p times the total unnormalized probability; 0 until computed */
    float cutoff = fmaxf(scores.threshold, max_score - NUCLEUS_CUTOFF_NATS * s->temperature);
    if (s->top_p < 1 && kernels->count_candidates(
                            (cpu_scores){scores.values, scores.count, cutoff}) < scores.count / 8) {
        /* If the nucleus lies above `cutoff`, lower scores need not be sampled. */
        cpu_exp_sums exp_sums = kernels->sum_exp(scores, max_score, s->temperature, cutoff);
        nucleus_mass = s->top_p * exp_sums.sum;
        if (exp_sums.sum_above >= nucleus_mass) scores.threshold = cutoff;
    }
    if (s->min_p > 0)
        scores.threshold = fmaxf(scores.threshold, max_score + s->temperature * logf(s->min_p));
    for (;;) {
        int32_t token = kernels->sample_gumbel(scores, max_score, s->temperature,
                                               sampling_make_key(s->seed, position));
        if (s->top_p >= 1 || scores.values[token] == max_score) return token;
        scores.threshold = nextafterf(scores.values[token], INFINITY);
        cpu_exp_sums exp_sums = kernels->sum_exp(nucleus_mass ? scores : after_top_k, max_score,
                                                 s->temperature, scores.values[token]);
        if (!nucleus_mass) nucleus_mass = s->top_p * exp_sums.sum;
        if (exp_sums.sum_above < nucleus_mass) return token;
    }
}

/* Applies step 1 of sampling.h in place. Returns false if there was no bias entry or mask. */
static bool adjust_logits(const batch_header *p, const batch_output *output, float *scores,
                          int32_t n) {
    const batch_row *rows = batch_get_rows(p, PASS_TARGET), *row = &rows[output->row];
    const sampling_params *s = &batch_get_sampling_params(p)[row->seq];
    const batch_sequence *seq = &batch_get_sequences(p, PASS_TARGET)[row->seq];
    logit_bias_entry path[BATCH_MAX_TREE_DEPTH];
    float path_scores[BATCH_MAX_TREE_DEPTH];
    int32_t path_count = 0;
    /* A token may be on the path twice, or also have a bias entry, so every adjusted score is
     * computed from the raw logit. */
    for (; seq->kind == SEQ_DECODE && sampling_has_penalty(s) && row->parent >= 0; path_count++) {
        path[path_count] = sampling_find_bias_entry(p, s, row->token);
        path_scores[path_count] =
            sampling_apply_bias_entry(p, output->row, path[path_count], scores[row->token]);
        row = &rows[seq->first_row + row->parent];
    }
    for (int32_t i = 0; i < s->bias_entry_count; i++) {
        logit_bias_entry bias_entry = batch_get_bias_entries(p)[s->first_bias_entry + i];
        if (bias_entry.token < n)
            scores[bias_entry.token] =
                sampling_apply_bias_entry(p, output->row, bias_entry, scores[bias_entry.token]);
    }
    for (int32_t i = 0; i < path_count; i++) scores[path[i].token] = path_scores[i];
    for (int32_t first = 0; output->mask >= 0 && first < n; first += 32) {
        uint32_t banned = ~batch_get_masks(p)[output->mask + first / 32];
        for (; banned; banned &= banned - 1) scores[first + __builtin_ctz(banned)] = -INFINITY;
    }
    return path_count || s->bias_entry_count || output->mask >= 0;
}

/* Up to MAX_LOGIT_ROWS rows whose logits are in cpu->logits. */
typedef struct {
    const cpu_backend *cpu;
    const cpu_matrix *head;
    int32_t first; /* index into cpu->row_indices */
    const draft_tree_op *op;
} logits_job;

static cpu_scores pad_logits(float *logits, const cpu_matrix *head) {
    cpu_scores scores = {logits, head->panel_count * PANEL_ROWS, -INFINITY};
    for (int32_t i = head->row_count; i < scores.count; i++) logits[i] = -INFINITY;
    return scores;
}

/* Fills `top`, and returns the log-sum-exp of the logits. If max_score is not finite, `top` gets
 * valid token ids with NaN logprobs. */
static float compute_top_logprobs(const cpu_kernels *kernels, cpu_scores logits, float max_score,
                                  int32_t top_logprob_count, token_logprob *top) {
    if (!isfinite(max_score)) {
        for (int32_t i = 0; i < top_logprob_count; i++) top[i] = (token_logprob){i, NAN};
        return NAN;
    }
    float log_sum_exp = max_score + logf(kernels->sum_exp(logits, max_score, 1, max_score).sum);
    if (top_logprob_count) find_top_k(kernels, logits, top_logprob_count, top);
    for (int32_t i = 0; i < top_logprob_count; i++) top[i].logprob -= log_sum_exp;
    return log_sum_exp;
}

static void run_sample_task(void *context, int32_t index) {
    const logits_job *job = context;
    const cpu_backend *cpu = job->cpu;
    const batch_output *output = &batch_get_outputs(cpu->batch)[job->first + index];
    const batch_row *row = &batch_get_rows(cpu->batch, PASS_TARGET)[output->row];
    const sampling_params *s = &batch_get_sampling_params(cpu->batch)[row->seq];
    sample_output *sample = &cpu->result->outputs[job->first + index];
    float *values = cpu_get_row(cpu->logits, index);
    cpu_scores logits = pad_logits(values, job->head), scores = logits;
    float max_score = cpu->kernels->find_max(logits), log_sum_exp = 0;
    if (s->top_logprob_count >= 0)
        log_sum_exp = compute_top_logprobs(cpu->kernels, logits, max_score, s->top_logprob_count,
                                           sample->top);
    int32_t token = isfinite(max_score) ? output->logprob_token : -1;
    if (isfinite(max_score) && token < 0) {
        /* Adjust a copy: the sampled token's logprob needs its raw logit. */
        if (s->top_logprob_count >= 0) {
            values = memcpy(cpu_get_row(cpu->scores, index), values,
                            (size_t)logits.count * sizeof *values);
            scores.values = values;
        }
        if (adjust_logits(cpu->batch, output, values, job->head->row_count))
            max_score = cpu->kernels->find_max(scores);
        token = sample_token(cpu->kernels, scores, max_score, s, row->position + 1);
    }
    sample->chosen = (token_logprob){token, token < 0 ? NAN : logits.values[token] - log_sum_exp};
}

/* Computes the logits of the first n rows in cpu->row_indices, and runs `task` on each row. */
static void run_logits_tasks(cpu_backend *cpu, backend_input input, int32_t n,
                             thread_pool_task *task, logits_job *job) {
    for (job->first = 0; job->first < n; job->first += MAX_LOGIT_ROWS) {
        cpu_source source = {cpu->buffers[input.buffer], MIN(MAX_LOGIT_ROWS, n - job->first),
                             cpu->row_indices + job->first, input.norm};
        cpu_multiply_rows(cpu, source, (const backend_matrix *)job->head, cpu->logits, true);
        thread_pool_run(cpu->thread_pool, source.row_count,
                        (int64_t)source.row_count * job->head->row_count, task, job);
    }
}

/* Prefill rows before a sequence's first output have already written their KV, so they are dropped
 * and added to context_length. */
void cpu_gather_output_rows(compute_backend *backend, const backend_buffer *buffers,
                            int32_t buffer_count) {
    cpu_backend *cpu = (cpu_backend *)backend;
    batch_header *p = cpu->batch;
    batch_row *rows = batch_get_rows(p, PASS_TARGET);
    int32_t kept_count = 0;
    for (int32_t i = 0; i < p->passes[PASS_TARGET].sequence_count; i++) {
        batch_sequence *seq = &batch_get_sequences(p, PASS_TARGET)[i];
        batch_output *outputs = batch_get_outputs(p) + seq->first_output;
        int32_t first = seq->first_row + (seq->kind == SEQ_PREFILL ? seq->row_count - 1 : 0);
        for (int32_t o = 0; o < seq->output_count; o++) first = MIN(first, outputs[o].row);
        for (int32_t o = 0; o < seq->output_count; o++) outputs[o].row -= first - kept_count;
        seq->context_length += first - seq->first_row;
        seq->row_count -= first - seq->first_row;
        seq->first_row = kept_count;
        kept_count += seq->row_count;
        if (first == seq->first_row) continue;
        memmove(rows + seq->first_row, rows + first, (size_t)seq->row_count * sizeof *rows);
        for (int32_t index = 0; index < buffer_count; index++) {
            cpu_rows buffer = cpu->buffers[buffers[index]];
            memmove(cpu_get_row(buffer, seq->first_row), cpu_get_row(buffer, first),
                    (size_t)seq->row_count * buffer.stride * sizeof(float));
        }
    }
    p->passes[PASS_TARGET].row_count = kept_count;
}

void cpu_sample(compute_backend *backend, backend_input input, const backend_matrix *lm_head) {
    cpu_backend *cpu = (cpu_backend *)backend;
    int32_t n = cpu->batch->output_count;
    for (int32_t i = 0; i < n; i++) cpu->row_indices[i] = batch_get_outputs(cpu->batch)[i].row;
    run_logits_tasks(cpu, input, n, run_sample_task, &(logits_job){cpu, cpu_cast_matrix(lm_head)});
}

void cpu_verify_tree(compute_backend *backend) {
    cpu_backend *cpu = (cpu_backend *)backend;
    cpu->verify_end_s = clock_get_seconds();
    if (cpu->batch->passes[PASS_TARGET].row_count <
        cpu->submitted_batch->passes[PASS_TARGET].row_count) {
        memcpy(cpu->batch, cpu->submitted_batch, (size_t)cpu->submitted_batch->byte_count);
    }
    /* tree_verify changes the draft blocks' positions. */
    cpu->rope_cache_key.frequencies = nullptr;
    for (int32_t seq = 0; seq < cpu->batch->passes[PASS_TARGET].sequence_count; seq++) {
        tree_verify(cpu->batch, seq, cpu->result->outputs, 0, 1);
    }
}

static void run_candidates_task(void *context, int32_t index) {
    const logits_job *job = context;
    const cpu_backend *cpu = job->cpu;
    const draft_tree_op *op = job->op;
    int32_t row = cpu->row_indices[job->first + index],
            draft = batch_get_rows(cpu->batch, PASS_DRAFT)[row].seq;
    int32_t depth = row - batch_get_sequences(cpu->batch, PASS_DRAFT)[draft].first_row - 1;
    float *values = cpu_get_row(cpu->logits, index);
    if (op->multiplier != 1) {
        cpu->kernels->scale_row(values, job->head->panel_count * PANEL_ROWS, op->multiplier,
                                values);
    }
    if (op->soft_cap > 0)
        cpu->kernels->apply_soft_cap(values, job->head->panel_count * PANEL_ROWS, op->soft_cap);
    cpu_scores logits = pad_logits(values, job->head);
    compute_top_logprobs(cpu->kernels, logits, cpu->kernels->find_max(logits), op->candidate_count,
                         cpu->result->proposals[draft].candidates[depth]);
}

static void compute_edge_scores(const cpu_backend *cpu, const draft_tree_op *op, int32_t draft,
                                tree_edge_scores *edges) {
    const batch_sequence *block = &batch_get_sequences(cpu->batch, PASS_DRAFT)[draft];
    const proposal *out = &cpu->result->proposals[draft];
    int32_t rank = cpu_cast_matrix(op->predecessors)->column_count;
    int32_t anchor = batch_get_rows(cpu->batch, PASS_DRAFT)[block->first_row].token;
    float from[rank], to[rank], successors[rank][BATCH_DRAFT_CANDIDATES];
    memset(successors, 0, sizeof successors);
    for (int32_t d = 0; d < tree_get_max_depth(block); d++) {
        const float *e = cpu_get_row(cpu->buffers[op->edge_features], block->first_row + 1 + d);
        for (int32_t c = 0; c < op->candidate_count; c++) {
            cpu_matrix_read_row(cpu_cast_matrix(op->successors), out->candidates[d][c].token, to);
            for (int32_t r = 0; r < rank; r++) successors[r][c] = e[r] * to[r];
        }
        for (int32_t previous = 0; previous < (d ? op->candidate_count : 1); previous++) {
            int32_t token = d ? out->candidates[d - 1][previous].token : anchor;
            cpu_matrix_read_row(cpu_cast_matrix(op->predecessors), token, from);
            float sums[BATCH_DRAFT_CANDIDATES] = {};
            for (int32_t r = 0; r < rank; r++) {
                for (int32_t c = 0; c < BATCH_DRAFT_CANDIDATES; c++)
                    sums[c] += from[r] * successors[r][c];
            }
            memcpy((*edges)[d][previous], sums, sizeof sums);
        }
    }
}

static void run_tree_build_task(void *context, int32_t draft) {
    const logits_job *job = context;
    tree_edge_scores edges = {};
    tree_builder scratch = {};
    if (job->op->predecessors) compute_edge_scores(job->cpu, job->op, draft, &edges);
    tree_build(job->cpu->batch, draft,
               job->op->predecessors ? (const tree_edge_scores *)&edges : nullptr,
               cpu_cast_vector(job->op->row_tokens), job->op->candidate_count, &scratch,
               &job->cpu->result->proposals[draft]);
}

void cpu_build_draft_tree(compute_backend *backend, backend_input input, const draft_tree_op *op) {
    cpu_backend *cpu = (cpu_backend *)backend;
    int32_t n = 0, draft_count = batch_get_draft_count(cpu->batch);
    for (int32_t i = 0; i < draft_count; i++) {
        const batch_sequence *block = &batch_get_sequences(cpu->batch, PASS_DRAFT)[i];
        for (int32_t d = 1; d <= tree_get_max_depth(block); d++)
            cpu->row_indices[n++] = block->first_row + d;
    }
    logits_job job = {cpu, cpu_cast_matrix(op->lm_head), 0, op};
    run_logits_tasks(cpu, input, n, run_candidates_task, &job);
    thread_pool_run(cpu->thread_pool, draft_count, 1000LL * n, run_tree_build_task, &job);
}

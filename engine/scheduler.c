#include "engine/scheduler.h"

#include <assert.h>
#include <math.h>
#include <utlist.h>

#include "base/clock.h"
#include "engine/cache/manager.h"
#include "engine/request_queues.h"
#include "kernels/batch/builder.h"
#include "kernels/batch/tree.h"

/* Token masks (vocab_size bits each) that a batch may hold for draft tokens, in addition to one per
 * sequence. */
constexpr int EXTRA_MASK_CAPACITY = 128;
/* Logit bias entries that a batch may hold in addition to vocab_size, the maximum for one sequence.
 * A sequence whose bias entries do not fit is deferred to a later batch. */
constexpr int EXTRA_BIAS_ENTRY_CAPACITY = 1 << 18;
constexpr int CHUNK_ROW_ALIGNMENT = 64; /* GEMM kernels process whole tiles of rows. */

typedef struct {
    batch_builder builder;
    const batch_header *header;
    VEC(sequence *) sequences; /* parallel to the header's PASS_TARGET sequences */
    step_result result;
} scheduled_batch;

struct scheduler {
    scheduler_config config;
    request_queues queues;
    kv_cache_manager cache;
    engine_stats stats; /* counters only; scheduler_get_stats adds the gauges */
    speculation_policy *policy;
    scheduled_batch *batches; /* ring buffer of max_in_flight entries */
    int32_t oldest_batch_index, in_flight_count;
    /* Compaction of accepted draft tokens' KV, from their tree slots to consecutive slots. The next
     * batch performs these copies before its forward pass. */
    VEC(kv_copy) pending_kv_copies;

    /* Scratch state of scheduler_build_batch. Each budget is what `current` can still take. */
    scheduled_batch *current;
    int32_t row_budget, bias_entry_budget, mask_budget;
    VEC(sequence *) decode_sequences;
    VEC(speculation_input) speculation_inputs;
    uint32_t *masks; /* [BATCH_MAX_TREE_ROWS, get_mask_word_count()] */
};

static int32_t get_mask_word_count(const scheduler_config *config) {
    return CEIL_DIV(config->vocab_size, 32);
}

int32_t scheduler_get_max_sequences(const scheduler_config *config) {
    return CEIL_DIV(config->max_running, config->max_in_flight);
}

int32_t scheduler_get_max_batch_bytes(const scheduler_config *config, int32_t max_seq_len) {
    int64_t block_size = config->speculation.block_size,
            mask_bytes = 4 * (int64_t)get_mask_word_count(config);
    int64_t page_count =
        CEIL_DIV(max_seq_len + BATCH_MAX_TREE_ROWS + block_size, config->page_size);
    /* The two batch_sequence entries are for the target pass and the draft pass. */
    int64_t bytes_per_sequence = 2 * sizeof(batch_sequence) + sizeof(sampling_params) +
                                 sizeof(batch_draft) + block_size * sizeof(batch_row) +
                                 BATCH_MAX_TREE_DEPTH * sizeof(kv_copy) + mask_bytes +
                                 4 * MIN(page_count, config->page_count);
    int64_t total = 1024 + config->max_running * bytes_per_sequence +
                    EXTRA_MASK_CAPACITY * mask_bytes +
                    config->max_batch_tokens * (sizeof(batch_row) + sizeof(batch_output)) +
                    (config->vocab_size + EXTRA_BIAS_ENTRY_CAPACITY) * sizeof(logit_bias_entry);
    return (int32_t)MIN(total, INT32_MAX);
}

scheduler *scheduler_create(const scheduler_config *config) {
    scheduler *s = mem_alloc(1, sizeof *s);
    s->config = *config;
    s->cache = (kv_cache_manager){.pool = kv_pool_create(config->page_count, config->page_size),
                                  .page_size = config->page_size,
                                  .prefix_cache = config->prefix_cache};
    if (config->state_count) s->cache.states = state_pool_create(config->state_count);
    s->policy = speculation_policy_create(&config->speculation);
    s->batches = mem_alloc((size_t)config->max_in_flight, sizeof *s->batches);
    for (int32_t i = 0; i < config->max_in_flight; i++) {
        step_result *result = &s->batches[i].result;
        result->outputs = mem_alloc((size_t)config->max_batch_tokens, sizeof *result->outputs);
        result->proposals = mem_alloc((size_t)config->max_running, sizeof *result->proposals);
    }
    s->masks =
        mem_alloc(BATCH_MAX_TREE_ROWS * (size_t)get_mask_word_count(config), sizeof *s->masks);
    return s;
}

void scheduler_destroy(scheduler *s) {
    if (!s) return;
    assert(!s->queues.by_id && kv_pool_get_free_count(s->cache.pool) == s->config.page_count);
    for (int32_t i = 0; i < s->config.max_in_flight; i++) {
        batch_builder_free(&s->batches[i].builder);
        vec_free(&s->batches[i].sequences);
        free(s->batches[i].result.outputs);
        free(s->batches[i].result.proposals);
    }
    free(s->batches);
    kv_pool_destroy(s->cache.pool);
    state_pool_destroy(s->cache.states);
    speculation_policy_destroy(s->policy);
    vec_free(&s->pending_kv_copies);
    vec_free(&s->decode_sequences);
    vec_free(&s->speculation_inputs);
    free(s->masks);
    free(s);
}

void scheduler_add_sequence(scheduler *s, sequence *seq) {
    request_queues_add(&s->queues, seq);
}

static void free_running_resources(scheduler *s, sequence *seq) {
    assert(!seq->in_flight_count);
    kv_cache_manager_free_sequence(&s->cache, seq);
    sequence_draft_state_free(seq->draft_state);
    free(seq->draft_state);
    seq->draft_state = nullptr;
}

static void move_to_finished(scheduler *s, sequence *seq) {
    if (seq->is_running) free_running_resources(s, seq);
    request_queues_move_to_finished(&s->queues, seq);
}

static void release_if_finished(scheduler *s, sequence *seq) {
    if (seq->is_finished && !seq->in_flight_count) move_to_finished(s, seq);
}

void scheduler_cancel_sequence(scheduler *s, uint64_t id) {
    sequence *seq = request_queues_find(&s->queues, id);
    if (!seq) return;
    sequence_finish(seq, FINISH_CANCELLED, nullptr);
    release_if_finished(s, seq);
}

void scheduler_finish_all(scheduler *s, finish_reason reason, const char *error) {
    s->in_flight_count = 0;
    for (sequence *seq; (seq = s->queues.by_id);) {
        seq->in_flight_count = 0;
        sequence_finish(seq, reason, error);
        move_to_finished(s, seq);
    }
}

void scheduler_flush_cache(scheduler *s) {
    kv_pool_flush(s->cache.pool);
}

sequence *scheduler_pop_finished(scheduler *s) {
    return request_queues_pop_finished(&s->queues);
}

engine_stats scheduler_get_stats(const scheduler *s) {
    engine_stats stats = s->stats;
    stats.running_count = s->queues.running_count;
    stats.waiting_count = s->queues.waiting_count;
    stats.waiting_token_count = s->queues.waiting_token_count;
    stats.used_token_count =
        (s->config.page_count - kv_pool_get_free_count(s->cache.pool)) * s->config.page_size;
    return stats;
}

int32_t scheduler_get_in_flight_count(const scheduler *s) {
    return s->in_flight_count;
}

step_result *scheduler_get_result_buffer(scheduler *s) {
    return &s->batches[s->oldest_batch_index].result;
}

/* Admission and preemption */

/* Starts the oldest waiting sequence, with pages for all its tokens. nullptr if there is none or it
 * does not fit. */
static sequence *admit_next_sequence(scheduler *s) {
    sequence *seq = s->queues.waiting;
    /* Watermark: keep one free page per running sequence, so that an admission does not cause a
     * preemption in the next step. */
    if (!seq || !kv_cache_manager_allocate_sequence(&s->cache, seq, s->queues.running_count)) {
        return nullptr;
    }
    request_queues_move_to_running(&s->queues, seq);
    seq->draft_state = mem_alloc(1, sizeof *seq->draft_state);
    if (!seq->has_started) {
        seq->has_started = true;
        seq->summary.cached_token_count = seq->computed_token_count;
        seq->summary.queued_s = clock_get_seconds() - seq->arrival_time_s;
        s->stats.total_prompt_token_count += seq->prompt_token_count;
        s->stats.total_cached_token_count += seq->computed_token_count;
    }
    return seq;
}

/* Allocates pages for token_count tokens, preempting the newest running sequences as needed; they
 * recompute their KV on readmission. False if the next victim is `seq` itself or is in flight. */
static bool allocate_pages_with_preemption(scheduler *s, sequence *seq, int32_t token_count) {
    while (!kv_cache_manager_allocate_pages(&s->cache, seq, token_count, 0)) {
        sequence *victim = s->queues.running->prev; /* the tail */
        if (victim == seq || victim->in_flight_count) return false;
        free_running_resources(s, victim);
        request_queues_move_to_waiting(&s->queues, victim);
        s->stats.preemption_count++;
    }
    return true;
}

/* Building a batch */

static bool is_decoding(const sequence *seq) {
    return seq->summary.output_token_count &&
           seq->computed_token_count == (int32_t)seq->tokens.n - 1;
}

static bool reserve_bias_entries(scheduler *s, const sequence *seq) {
    if ((int32_t)seq->bias_entries.n > s->bias_entry_budget) return false;
    s->bias_entry_budget -= (int32_t)seq->bias_entries.n;
    return true;
}

/* Speculation uses only free pages, so it never causes a preemption. */
static bool allocate_speculative_pages(scheduler *s, sequence *seq, int32_t token_count) {
    return kv_cache_manager_allocate_pages(&s->cache, seq, token_count, 0);
}

/* Adds the sequence's rows to the current batch. If samples_token is set and the speculation policy
 * requests a proposal for the next step, also adds a draft block. */
static void add_sequence_to_batch(scheduler *s, sequence *seq, batch_sequence_input input,
                                  bool samples_token) {
    int32_t kv_length = seq->computed_token_count + input.row_count,
            block_size = s->config.speculation.block_size;
    batch_draft draft = {};
    if (samples_token && block_size && allocate_speculative_pages(s, seq, kv_length + block_size)) {
        draft = speculation_policy_select_draft(s->policy, seq->draft_state,
                                                sequence_get_remaining_token_count(seq));
    }
    input.context_length = seq->computed_token_count;
    input.pages = seq->page_table.items;
    input.page_count =
        CEIL_DIV(kv_length + (draft.node_count ? block_size : 0), s->config.page_size);
    input.sampler = seq->sampler;
    input.sampler.bias_entry_count = samples_token ? (int32_t)seq->bias_entries.n : 0;
    input.bias_entries = seq->bias_entries.items;
    input.state = kv_cache_manager_prepare_state(&s->cache, seq,
                                                 input.kind == SEQ_PREFILL ? input.row_count : 0);
    batch_builder_add_sequence(&s->current->builder, &input);
    if (draft.node_count)
        batch_builder_add_draft(&s->current->builder, draft, block_size, s->config.mask_token);
    vec_push(&s->current->sequences, seq);
    seq->in_flight_count++;
    s->row_budget -= input.row_count;
}

/* For constrained decoding: sets *mask to the tokens allowed after the output plus path[0..depth),
 * or to nullptr if all are allowed. False if the path violates the constraint. */
static bool compute_token_mask(scheduler *s, const sequence *seq, const int32_t *path,
                               int32_t depth, int32_t row, const uint32_t **mask) {
    uint32_t *words = s->masks + (size_t)row * (size_t)get_mask_word_count(&s->config);
    mask_status status =
        seq->callbacks.fill_token_mask
            ? seq->callbacks.fill_token_mask(seq->callbacks.context, path, depth, words)
            : MASK_ANY;
    if (status == MASK_REJECTED)
        memset(words, 0, (size_t)get_mask_word_count(&s->config) * sizeof *words);
    *mask = status == MASK_ANY ? nullptr : words;
    return status != MASK_REJECTED;
}

/* Computes the token mask of draft tree node `node`. False if the node must be pruned: its token
 * violates the sequence's constraint, or mask_budget is exhausted. */
static bool compute_draft_token_mask(scheduler *s, const sequence *seq, int32_t node, int32_t row,
                                     const uint32_t *parent_mask, const uint32_t **mask) {
    const draft_token *nodes = seq->draft_state->tree.nodes;
    int32_t token = nodes[node].token, path[BATCH_MAX_TREE_DEPTH];
    *mask = nullptr;
    if (!seq->callbacks.fill_token_mask) return true;
    if (!s->mask_budget || (parent_mask && !(parent_mask[token / 32] >> token % 32 & 1)))
        return false;
    for (int32_t ancestor = node; ancestor; ancestor = nodes[ancestor].parent)
        path[nodes[ancestor].depth - 1] = nodes[ancestor].token;
    if (!compute_token_mask(s, seq, path, nodes[node].depth, row, mask)) return false;
    s->mask_budget -= *mask != nullptr;
    return true;
}

/* Schedules the last emitted token (the root) and the draft tokens that the policy selected.
 * Without speculation the tree is only its root. */
static void schedule_draft_tree(scheduler *s, sequence *seq) {
    const draft_token *nodes = seq->draft_state->tree.nodes;
    int32_t node_count = seq->draft_state->row_count;
    if (!allocate_speculative_pages(s, seq, seq->computed_token_count + node_count)) {
        node_count = MIN(node_count, (int32_t)seq->page_table.n * s->config.page_size -
                                         seq->computed_token_count);
    }
    int32_t tokens[BATCH_MAX_TREE_ROWS] = {nodes[0].token}, parents[BATCH_MAX_TREE_ROWS];
    /* row_of_node is -1 for a pruned node. */
    int32_t row_of_node[BATCH_MAX_TREE_ROWS] = {}, row_count = 1;
    const uint32_t *masks[BATCH_MAX_TREE_ROWS];
    compute_token_mask(s, seq, nullptr, 0, 0, &masks[0]);
    for (int32_t node = 1; node < node_count; node++) {
        int32_t parent = row_of_node[nodes[node].parent];
        row_of_node[node] = -1;
        if (parent < 0 ||
            !compute_draft_token_mask(s, seq, node, row_count, masks[parent], &masks[row_count]))
            continue;
        tokens[row_count] = nodes[node].token;
        parents[row_count] = parent;
        row_of_node[node] = row_count++;
    }
    add_sequence_to_batch(
        s, seq,
        (batch_sequence_input){
            .kind = SEQ_DECODE, .row_count = row_count, .tokens = tokens, .parents = parents},
        true);
    for (int32_t row = 0; row < row_count; row++) {
        batch_builder_add_output(&s->current->builder, row, -1, masks[row],
                                 get_mask_word_count(&s->config));
    }
}

/* Predicts the steady-state decode batch: the running sequences, plus the waiting sequences for
 * which there are probably enough free pages. */
static scheduler_load estimate_load(const scheduler *s) {
    int32_t sequence_count = 0, free_page_count = kv_pool_get_free_count(s->cache.pool);
    int64_t token_count = 0, uncomputed_token_count = 0;
    const sequence *const queues[] = {s->queues.running, s->queues.waiting};
    for (int is_waiting = 0; is_waiting < 2; is_waiting++) {
        for (const sequence *seq = queues[is_waiting];
             seq && sequence_count < s->config.max_running; seq = seq->next) {
            /* A waiting sequence needs its full pages, a partial page and the watermark page. */
            if (is_waiting &&
                (free_page_count -= (int32_t)seq->tokens.n / s->config.page_size + 2) < 0 &&
                sequence_count)
                break;
            sequence_count++;
            token_count += (int64_t)seq->tokens.n;
            if (is_waiting || !is_decoding(seq))
                uncomputed_token_count +=
                    (int64_t)seq->tokens.n - (is_waiting ? 0 : seq->computed_token_count);
        }
    }
    return (scheduler_load){
        .max_rows = s->row_budget,
        .prefill_row_count =
            (int32_t)MIN(uncomputed_token_count, s->row_budget - (int32_t)s->speculation_inputs.n),
        .expected_batch_size = CEIL_DIV(sequence_count, s->config.max_in_flight),
        .mean_sequence_length = (int32_t)(token_count / MAX(sequence_count, 1))};
}

static void schedule_decodes(scheduler *s) {
    int32_t decoding_count = 0;
    sequence *seq;
    DL_FOREACH (s->queues.running, seq) decoding_count += is_decoding(seq);
    /* Divide the decoding sequences evenly among the max_in_flight microbatches. */
    size_t max_decode_count =
        (size_t)MIN(CEIL_DIV(decoding_count, s->config.max_in_flight), s->row_budget);
    s->decode_sequences.n = s->speculation_inputs.n = 0;
    for (seq = s->queues.running; seq && s->decode_sequences.n < max_decode_count;
         seq = seq->next) {
        if (seq->in_flight_count || !is_decoding(seq)) continue;
        if (!allocate_pages_with_preemption(s, seq, seq->computed_token_count + 1)) {
            /* The preemption victim is in flight. Schedule no further rows in this batch, so that
             * it is not put in flight again before it can be preempted. If `seq` is itself the
             * newest, it waits for older sequences to finish, so their prefills must continue. */
            if (seq->next) s->row_budget = (int32_t)s->decode_sequences.n;
            break;
        }
        if (!reserve_bias_entries(s, seq)) continue;
        vec_push(&s->decode_sequences, seq);
        vec_push(
            &s->speculation_inputs,
            (speculation_input){.state = seq->draft_state,
                                .tokens = seq->tokens.items,
                                .token_count = (int32_t)seq->tokens.n,
                                .remaining_token_count = sequence_get_remaining_token_count(seq),
                                .do_sample = seq->sampler.temperature > 0});
    }
    speculation_policy_select_rows(s->policy, s->speculation_inputs.items,
                                   (int32_t)s->speculation_inputs.n, estimate_load(s));
    for (size_t i = 0; i < s->decode_sequences.n; i++)
        schedule_draft_tree(s, s->decode_sequences.items[i]);
}

/* Chunked prefill: schedules the next chunk of the prompt or, after a preemption, of the prompt and
 * the output so far. */
static void schedule_prefill_chunk(scheduler *s, sequence *seq) {
    int32_t row_count = kv_cache_manager_limit_chunk_rows(
        &s->cache, seq, MIN((int32_t)seq->tokens.n - seq->computed_token_count, s->row_budget));
    int32_t chunk_end = seq->computed_token_count + row_count;
    bool samples_token =
        chunk_end == (int32_t)seq->tokens.n && sequence_get_remaining_token_count(seq) > 0;
    if (samples_token && !reserve_bias_entries(s, seq)) return;
    add_sequence_to_batch(
        s, seq,
        (batch_sequence_input){.kind = SEQ_PREFILL,
                               .row_count = row_count,
                               .tokens = seq->tokens.items + seq->computed_token_count},
        samples_token);
    /* The logprob of prompt token i comes from the logits at position i - 1. */
    for (; seq->prompt_logprob_index < seq->prompt_token_count &&
           seq->prompt_logprob_index <= chunk_end;
         seq->prompt_logprob_index++) {
        batch_builder_add_output(&s->current->builder,
                                 seq->prompt_logprob_index - 1 - seq->computed_token_count,
                                 seq->tokens.items[seq->prompt_logprob_index], nullptr, 0);
    }
    if (samples_token) {
        const uint32_t *mask;
        compute_token_mask(s, seq, nullptr, 0, 0, &mask);
        batch_builder_add_output(&s->current->builder, row_count - 1, -1, mask,
                                 get_mask_word_count(&s->config));
    }
    seq->computed_token_count = chunk_end;
    kv_cache_manager_cache_full_pages(&s->cache, seq);
}

static bool needs_prefill(const sequence *seq) {
    return seq->computed_token_count < (int32_t)seq->tokens.n && !is_decoding(seq) &&
           !seq->is_finished;
}

/* The prefill chunk size for pipeline parallelism. Small chunks shrink the pipeline bubble, but
 * each chunk reads all weights again. For T rows in chunks of c rows:
 *   time ~ (T / c + stages - 1) * (c + fixed_cost_rows)
 *   optimal c = sqrt(T * fixed_cost_rows / (stages - 1)) */
static int32_t compute_optimal_chunk_rows(const scheduler *s) {
    double row_count = (double)s->queues.waiting_token_count;
    const sequence *seq;
    DL_FOREACH (s->queues.running, seq)
        row_count +=
            needs_prefill(seq) ? (int32_t)seq->tokens.n - seq->summary.cached_token_count : 0;
    double optimal_rows =
        sqrt(row_count * s->config.fixed_cost_rows / (s->config.max_in_flight - 1));
    return ROUND_UP((int32_t)optimal_rows + 1, CHUNK_ROW_ALIGNMENT);
}

static bool has_batch_capacity(const scheduler *s) {
    return s->row_budget &&
           (int32_t)s->current->sequences.n < scheduler_get_max_sequences(&s->config);
}

static void schedule_prefills(scheduler *s) {
    if (s->config.max_in_flight > 1) {
        int32_t chunk_row_count = compute_optimal_chunk_rows(s);
        s->row_budget = MIN(s->row_budget, chunk_row_count);
    }
    sequence *seq;
    DL_FOREACH (s->queues.running, seq) {
        if (needs_prefill(seq) && has_batch_capacity(s)) schedule_prefill_chunk(s, seq);
    }
    while (has_batch_capacity(s) && s->queues.running_count < s->config.max_running &&
           (seq = admit_next_sequence(s))) {
        schedule_prefill_chunk(s, seq);
    }
}

const batch_header *scheduler_build_batch(scheduler *s) {
    if (s->in_flight_count == s->config.max_in_flight) return nullptr;
    scheduled_batch *batch = s->current =
        &s->batches[(s->oldest_batch_index + s->in_flight_count) % s->config.max_in_flight];
    batch_builder_begin(&batch->builder, s->config.page_size);
    batch->sequences.n = 0;
    s->row_budget = s->config.max_batch_tokens;
    s->bias_entry_budget = s->config.vocab_size + EXTRA_BIAS_ENTRY_CAPACITY;
    s->mask_budget = EXTRA_MASK_CAPACITY;
    if (s->cache.states) state_pool_begin_batch(s->cache.states);
    schedule_decodes(s);
    schedule_prefills(s);
    if (!batch->sequences.n) return nullptr;
    for (size_t i = 0; i < s->pending_kv_copies.n; i++)
        batch_builder_add_kv_copy(&batch->builder, s->pending_kv_copies.items[i]);
    s->pending_kv_copies.n = 0;
    s->in_flight_count++;
    return batch->header = batch_builder_end(&batch->builder);
}

/* Processing a batch's result */

static void process_prefill_output(sequence *seq, const batch_header *header,
                                   const batch_sequence *batch_seq, const sample_output *outputs) {
    for (int32_t i = batch_seq->first_output; i < batch_seq->first_output + batch_seq->output_count;
         i++) {
        (batch_get_outputs(header)[i].logprob_token >= 0 ? sequence_emit_prompt_logprob
                                                         : sequence_emit_token)(seq, &outputs[i]);
    }
    if (!seq->max_tokens &&
        batch_seq->context_length + batch_seq->row_count == seq->prompt_token_count)
        sequence_finish(seq, FINISH_LENGTH, nullptr);
}

static void update_acceptance_stats(scheduler *s, sequence *seq, const batch_row *rows,
                                    int32_t row_count, int32_t accepted_count) {
    engine_stats *stats = &s->stats;
    int32_t max_depth = 0;
    for (int32_t i = 1; i < row_count; i++)
        max_depth = MAX(max_depth, rows[i].position - rows[0].position);
    for (int32_t i = 0; i < max_depth; i++) {
        stats->proposed_count_by_depth[i]++;
        stats->accepted_count_by_depth[i] += i < accepted_count;
    }
    stats->round_count++;
    stats->drafted_round_count += seq->draft_state->includes_proposal;
    stats->proposed_count += row_count - 1;
    stats->accepted_count += accepted_count;
    seq->summary.round_count++;
    seq->summary.proposed_count += row_count - 1;
    seq->summary.accepted_count += accepted_count;
}

/* Emits the target's token at each row of the accepted path: the accepted draft tokens, then the
 * bonus token. */
static void process_decode_output(scheduler *s, sequence *seq, const batch_header *header,
                                  const batch_sequence *batch_seq, const sample_output *outputs) {
    const batch_row *rows = batch_get_rows(header, PASS_TARGET) + batch_seq->first_row;
    /* Bit i is set if row i is on the accepted path; bit 0 is the root. */
    uint64_t accepted_rows = rows[tree_find_last_accepted(header, batch_seq, outputs)].ancestors;
    if (s->cache.states) seq->recurrent.accepted_row_mask = accepted_rows & ~1ULL;
    for (; accepted_rows && !seq->is_finished; accepted_rows &= accepted_rows - 1) {
        int32_t row = __builtin_ctzll(accepted_rows),
                final_slot = batch_get_slot(header, batch_seq, seq->computed_token_count++);
        if (rows[row].slot != final_slot)
            vec_push(&s->pending_kv_copies, (kv_copy){rows[row].slot, final_slot});
        sequence_emit_token(seq, &outputs[batch_seq->first_output + row]);
    }
    int32_t emitted_count = (int32_t)seq->tokens.n - batch_seq->context_length - 1;
    if (emitted_count && s->config.speculation.mode != SPECULATE_OFF) {
        update_acceptance_stats(s, seq, rows, batch_seq->row_count, emitted_count - 1);
        speculation_policy_record_tokens(s->policy, seq->draft_state,
                                         seq->tokens.items + batch_seq->context_length + 1,
                                         emitted_count);
    }
    kv_cache_manager_cache_full_pages(&s->cache, seq);
}

static pass_shape get_pass_shape(const batch_header *header, batch_pass pass) {
    pass_shape shape = {.row_count = header->passes[pass].row_count};
    for (int32_t i = 0; i < header->passes[pass].sequence_count; i++) {
        const batch_sequence *batch_seq = &batch_get_sequences(header, pass)[i];
        shape.kv_token_count += batch_seq->context_length + 1;
        shape.query_key_pair_count +=
            (double)(batch_seq->context_length + 1) * batch_seq->row_count;
    }
    return shape;
}

static void update_step_stats(scheduler *s, const scheduled_batch *batch, double host_s) {
    engine_stats *stats = &s->stats;
    stats->step_count++;
    /* Only decode-only steps count towards the decode stats and the latency models. */
    if (batch->header->tree_row_count < batch->header->passes[PASS_TARGET].row_count) return;
    pass_shape target_shape = get_pass_shape(batch->header, PASS_TARGET);
    stats->decode_step_count++;
    stats->decode_kv_token_count += (int64_t)target_shape.kv_token_count;
    stats->verify_s += batch->result.verify_s;
    stats->draft_s += batch->result.draft_s;
    stats->host_s += host_s;
    speculation_policy_record_latency(s->policy, target_shape,
                                      get_pass_shape(batch->header, PASS_DRAFT),
                                      batch->result.verify_s + host_s, batch->result.draft_s);
}

void scheduler_complete_batch(scheduler *s, double host_s) {
    const scheduled_batch *batch = &s->batches[s->oldest_batch_index];
    s->oldest_batch_index = (s->oldest_batch_index + 1) % s->config.max_in_flight;
    s->in_flight_count--;
    update_step_stats(s, batch, host_s);
    for (size_t i = 0; i < batch->sequences.n; i++) {
        sequence *seq = batch->sequences.items[i];
        const batch_sequence *batch_seq = &batch_get_sequences(batch->header, PASS_TARGET)[i];
        int32_t previous_output_count = seq->summary.output_token_count;
        seq->in_flight_count--;
        if (batch_seq->kind == SEQ_DECODE) {
            process_decode_output(s, seq, batch->header, batch_seq, batch->result.outputs);
        } else {
            process_prefill_output(seq, batch->header, batch_seq, batch->result.outputs);
        }
        s->stats.total_output_token_count +=
            seq->summary.output_token_count - previous_output_count;
        if (batch_seq->draft >= 0) {
            seq->draft_state->last_proposal = batch->result.proposals[batch_seq->draft];
            seq->draft_state->has_proposal = true;
        }
        if (!seq->in_flight_count) kv_cache_manager_free_speculative_pages(&s->cache, seq);
        if (!seq->is_finished && batch_seq->output_count && seq->callbacks.on_step) {
            seq->callbacks.on_step(seq->callbacks.context, &seq->summary);
        }
        release_if_finished(s, seq);
    }
}

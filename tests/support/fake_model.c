#include "tests/support/fake_model.h"

#include "kernels/batch/tree.h"
#include "tests/support/testing.h"

/* The result modulo FAKE_VOCAB_SIZE is `token`. */
static uint64_t extend_hash(uint64_t hash, int32_t token) {
    return sampling_splitmix64(hash * FAKE_VOCAB_SIZE + (uint64_t)token) / FAKE_VOCAB_SIZE *
               FAKE_VOCAB_SIZE +
           (uint64_t)token;
}

static int32_t get_next_token(const fake_model *m, uint64_t hash) {
    return (int32_t)(sampling_splitmix64(m->is_markov ? hash % FAKE_VOCAB_SIZE : hash) %
                     FAKE_VOCAB_SIZE);
}

fake_model fake_model_create(const scheduler_config *config) {
    size_t slot_count = (size_t)config->page_count * (size_t)config->page_size;
    return (fake_model){
        .config = *config,
        .kv = mem_alloc(slot_count, sizeof(uint64_t)),
        .draft_kv = mem_alloc(slot_count, sizeof(uint64_t)),
        .states = mem_alloc((size_t)config->state_count, sizeof(uint64_t[BATCH_MAX_TREE_ROWS])),
        .draft_accuracy_percent = 75,
        .draft_confidence_percent = 75};
}

void fake_model_free(fake_model *m) {
    free(m->states);
    free(m->kv);
    free(m->draft_kv);
}

void fake_model_generate(const fake_model *m, int_vec *tokens, int32_t n) {
    uint64_t hash = 0;
    for (size_t i = 0, end = tokens->n + (size_t)n; i < end; i++) {
        if (i == tokens->n) vec_push(tokens, get_next_token(m, hash));
        hash = extend_hash(hash, tokens->items[i]);
    }
}

/* Checks that the sequence's first n KV slots form one hash chain, and returns the last hash. */
static uint64_t check_kv_chain(const uint64_t *kv, const batch_header *p, const batch_sequence *seq,
                               int32_t n) {
    uint64_t hash = 0;
    for (int32_t key = 0; key < n; key++) {
        uint64_t stored = kv[batch_get_slot(p, seq, key)];
        hash = extend_hash(hash, (int32_t)(stored % FAKE_VOCAB_SIZE));
        if (stored != hash) fail_msg("KV index %d of %d does not belong to this sequence", key, n);
    }
    return hash;
}

static void run_rows(fake_model *m, const batch_header *p, const batch_sequence *seq) {
    const batch_row *rows = batch_get_rows(p, PASS_TARGET) + seq->first_row;
    uint64_t context_hash = check_kv_chain(m->kv, p, seq, seq->context_length);
    for (int32_t i = 0; i < seq->row_count; i++) {
        int32_t parent = seq->kind == SEQ_DECODE ? rows[i].parent : i - 1;
        m->kv[rows[i].slot] =
            extend_hash(i ? m->kv[rows[parent].slot] : context_hash, rows[i].token);
    }
}

static void assert_state_slots_disjoint(const batch_header *p, const batch_sequence *seq) {
    const batch_sequence *seqs = batch_get_sequences(p, PASS_TARGET);
    batch_state own = seq->state;
    assert_true(own.save_slot != own.slot &&
                (own.save_slot < 0 || own.save_slot != own.source_slot));
    for (const batch_sequence *other = seqs; other < seqs + p->passes[PASS_TARGET].sequence_count;
         other++) {
        const int32_t used[] = {other->state.slot, other->state.source_slot,
                                other->state.save_slot};
        for (size_t i = 0; other != seq && i < COUNT_OF(used); i++) {
            assert_true(used[i] < 0 || (used[i] != own.slot && used[i] != own.save_slot));
        }
    }
}

/* Call it after run_rows. A recurrent state is the same hash as the KV of its last row. */
static void run_recurrent_state(fake_model *m, const batch_header *p, const batch_sequence *seq) {
    batch_state s = seq->state;
    assert_state_slots_disjoint(p, seq);
    assert_in_range(s.slot, 0, m->config.state_count - 1);
    int32_t replayed_count = __builtin_popcountll(s.accepted_row_mask),
            state_token_count = seq->context_length - replayed_count;
    uint64_t *own = m->states[s.slot];
    assert_int_equal(s.source_slot < 0 ? 0 : m->states[s.source_slot][0],
                     check_kv_chain(m->kv, p, seq, state_token_count));
    for (int32_t row = 1, key = state_token_count; row < BATCH_MAX_TREE_ROWS; row++) {
        if (s.accepted_row_mask >> row & 1)
            assert_int_equal(own[row], m->kv[batch_get_slot(p, seq, key++)]);
    }
    int32_t committed_row_count = seq->kind == SEQ_DECODE ? 1 : seq->row_count;
    for (int32_t row = 0; row <= seq->row_count - committed_row_count; row++) {
        own[row] =
            m->kv[batch_get_slot(p, seq, seq->context_length + committed_row_count - 1 + row)];
    }
    if (s.save_slot < 0) return;
    assert_in_range(s.save_after_count, 0, replayed_count + committed_row_count);
    m->states[s.save_slot][0] =
        check_kv_chain(m->kv, p, seq, state_token_count + s.save_after_count);
}

/* At each depth, the correct token is the first candidate, the second, or absent. */
static void build_proposal(fake_model *m, const batch_header *p, int32_t index, proposal *out) {
    const batch_sequence *block = &batch_get_sequences(p, PASS_DRAFT)[index];
    const batch_row *rows = batch_get_rows(p, PASS_DRAFT) + block->first_row;
    uint64_t hash =
        extend_hash(check_kv_chain(m->draft_kv, p, block, block->context_length), rows[0].token);
    float confidence = (float)m->draft_confidence_percent / 100;
    for (int32_t depth = 0; depth < tree_get_max_depth(block); depth++) {
        int32_t correct_token = get_next_token(m, hash), rank = 0;
        while (rank < 2 && random_below(&m->random, 100) >= m->draft_accuracy_percent) rank++;
        for (int32_t c = 0; c < 2; c++) {
            out->candidates[depth][c] =
                (token_logprob){(correct_token + c - rank + FAKE_VOCAB_SIZE) % FAKE_VOCAB_SIZE,
                                logf(c ? confidence * (1 - confidence) : confidence)};
        }
        hash = extend_hash(hash, correct_token);
    }
    tree_builder scratch = {};
    tree_build(p, index, nullptr, nullptr, 2, &scratch, out);
}

void fake_model_run(fake_model *m, const batch_header *given, step_result *result) {
    const scheduler_config *c = &m->config;
    batch_header *p = mem_copy(given, (size_t)given->byte_count, 1);
    const batch_pass_layout *target = &p->passes[PASS_TARGET];
    const batch_row *rows = batch_get_rows(p, PASS_TARGET);
    assert_true(target->row_count <= c->max_batch_tokens &&
                target->sequence_count <= scheduler_get_max_sequences(c));
    assert_true(p->byte_count <= scheduler_get_max_batch_bytes(c, c->page_count * c->page_size));
    for (int32_t i = 0; i < p->kv_copy_count; i++) {
        m->kv[batch_get_kv_copies(p)[i].destination_slot] =
            m->kv[batch_get_kv_copies(p)[i].source_slot];
    }
    for (int32_t i = 0; i < target->sequence_count; i++)
        run_rows(m, p, &batch_get_sequences(p, PASS_TARGET)[i]);
    for (int32_t i = 0; c->state_count && i < target->sequence_count; i++)
        run_recurrent_state(m, p, &batch_get_sequences(p, PASS_TARGET)[i]);
    for (int32_t i = 0; i < p->output_count; i++) {
        const batch_output *output = &batch_get_outputs(p)[i];
        int32_t token = get_next_token(m, m->kv[rows[output->row].slot]);
        result->outputs[i].chosen = (token_logprob){
            output->logprob_token >= 0 ? output->logprob_token : token, (float)token};
    }
    for (int32_t i = 0; i < target->sequence_count; i++) tree_verify(p, i, result->outputs, 0, 1);
    for (int32_t i = 0; i < target->row_count; i++) {
        if (rows[i].draft_kv_slot >= 0) m->draft_kv[rows[i].draft_kv_slot] = m->kv[rows[i].slot];
    }
    int32_t block_row_count = p->passes[PASS_DRAFT].row_count;
    for (int32_t i = 0; i < block_row_count; i++)
        m->draft_kv[batch_get_rows(p, PASS_DRAFT)[i].slot] = 0;
    for (int32_t i = 0; i < batch_get_draft_count(p); i++)
        build_proposal(m, p, i, &result->proposals[i]);

    double jitter = 1 + (random_below(&m->random, 21) - 10) / 100.0;
    double experts = (1 - pow(1 - FAKE_EXPERT_SELECTION_PROBABILITY, target->row_count)) /
                     FAKE_EXPERT_SELECTION_PROBABILITY;
    result->verify_s = jitter * (1 + m->row_s * target->row_count + m->expert_s * experts);
    result->draft_s = block_row_count ? jitter * m->draft_s * (1 + m->row_s * block_row_count) : 0;
    if (p->tree_row_count == target->row_count) m->elapsed_s += result->verify_s + result->draft_s;
    free(p);
}

/* tree.h: draft tree verification and construction, shared by all backends. */
#pragma once
#include "kernels/batch/sampling.h"

/* Descends from the root while a child's token equals the target's sampled token. Returns the last
 * accepted row, relative to the sequence; the token sampled there is the bonus token. */
HOST_DEVICE int32_t tree_find_last_accepted(const batch_header *batch, const batch_sequence *seq,
                                            const sample_output *outputs) {
    if (seq->kind != SEQ_DECODE) return seq->row_count - 1;
    const batch_row *rows = batch_get_rows(batch, PASS_TARGET) + seq->first_row;
    int32_t current = 0, target_token = outputs[seq->first_output].chosen.token;
    for (int32_t i = 1; i < seq->row_count; i++) {
        if (rows[i].parent != current || rows[i].token != target_token) continue;
        current = i;
        target_token = outputs[seq->first_output + i].chosen.token;
    }
    return current;
}

/* Verifies one target sequence, in the backend's own copy of the batch. Sets each row's
 * draft_kv_slot, positions the draft block after the accepted rows, and makes the bonus token its
 * anchor. To parallelize, call it with each `lane` in [0, lane_count); no lane reads what another
 * writes. */
HOST_DEVICE void tree_verify(batch_header *batch, int32_t seq_index, const sample_output *outputs,
                             int32_t lane, int32_t lane_count) {
    const batch_sequence *seq = &batch_get_sequences(batch, PASS_TARGET)[seq_index];
    batch_row *rows = batch_get_rows(batch, PASS_TARGET) + seq->first_row;
    int32_t last = tree_find_last_accepted(batch, seq, outputs);
    for (int32_t i = lane; seq->kind == SEQ_DECODE && i < seq->row_count; i += lane_count) {
        rows[i].draft_kv_slot =
            rows[last].ancestors >> i & 1 ? batch_get_slot(batch, seq, rows[i].position) : -1;
    }
    if (seq->draft < 0) return;
    batch_sequence *block = &batch_get_sequences(batch, PASS_DRAFT)[seq->draft];
    batch_row *block_rows = batch_get_rows(batch, PASS_DRAFT) + block->first_row;
    int32_t context_length = rows[last].position + 1;
    for (int32_t i = lane; i < block->row_count; i += lane_count) {
        block_rows[i].position = context_length + i;
        block_rows[i].rope_position = rows[last].rope_position + 1 + i;
        block_rows[i].slot = batch_get_slot(batch, seq, context_length + i);
    }
    if (lane != 0) return;
    int32_t output = seq->first_output + (seq->kind == SEQ_DECODE ? last : seq->output_count - 1);
    int32_t bonus = outputs[output].chosen.token;
    block_rows[0].token =
        bonus < 0 ? 0 : bonus; /* After a sampling failure, the id must still be valid. */
    block->context_length = context_length;
}

/* The maximum tree depth from a block: rows 1 to this provide candidates. */
HOST_DEVICE int32_t tree_get_max_depth(const batch_sequence *block) {
    return block->row_count - 1 < BATCH_MAX_TREE_DEPTH ? block->row_count - 1
                                                       : BATCH_MAX_TREE_DEPTH;
}

/* [d][previous][c]: the score added to candidate c at depth d + 1 when its parent is candidate
 * `previous` at depth d. At d = 0 the parent is the anchor, and only [0][0] is read. */
typedef float tree_edge_scores[BATCH_MAX_TREE_DEPTH][BATCH_DRAFT_CANDIDATES]
                              [BATCH_DRAFT_CANDIDATES];

/* tree_build's working state; in shared memory on a GPU. */
typedef struct {
    /* [depth][previous][c]: log-probability that candidate c follows; [depth][0] without edges */
    tree_edge_scores logprobs;
    /* For each row of the tree so far: */
    float logprob[BATCH_MAX_TREE_ROWS];
    float next_logprob[BATCH_MAX_TREE_ROWS]; /* of its best child not yet in the tree */
    uint16_t used_candidates[BATCH_MAX_TREE_ROWS];
    uint8_t depth[BATCH_MAX_TREE_ROWS], parent_candidate[BATCH_MAX_TREE_ROWS],
        next_candidate[BATCH_MAX_TREE_ROWS];
} tree_builder;

/* Maps a candidate from the draft's vocabulary to the target's. `row_tokens` may be nullptr. */
HOST_DEVICE token_logprob tree_map_draft_token(token_logprob candidate, const float *row_tokens) {
    if (row_tokens) candidate.token = (int32_t)row_tokens[candidate.token];
    return candidate;
}

/* Computes builder->logprobs[depth][previous] from out->candidates: the draft's log-probabilities
 * at the request's temperature, plus noise_weight times the Gumbel noise that the target will use
 * at that position. `edges` may be nullptr. */
HOST_DEVICE void tree_score_candidates(const batch_header *batch, int32_t draft_index,
                                       const proposal *out, const tree_edge_scores *edges,
                                       int32_t candidate_count, int32_t depth, int32_t previous,
                                       tree_builder *builder) {
    const batch_draft *draft = &batch_get_drafts(batch)[draft_index];
    const sampling_params *sampler = &batch_get_sampling_params(batch)[draft->seq];
    const token_logprob *candidates = out->candidates[depth];
    int32_t position =
        batch_get_sequences(batch, PASS_DRAFT)[draft_index].context_length + 1 + depth;
    uint64_t key = sampling_make_key(sampler->seed, position);
    float *logprobs = builder->logprobs[depth][previous];
    float best = -INFINITY, candidate_mass = 0, total = 0;
    for (int32_t c = 0; c < candidate_count; c++) {
        logprobs[c] = candidates[c].logprob + (edges ? (*edges)[depth][previous][c] : 0);
        if (sampler->temperature > 0) {
            /* Clamp `temperature` to at least 1: below 1 the draft distribution would be
             * overconfident about the target's choice. */
            float temperature = fmaxf(sampler->temperature, 1.0f);
            float weight = draft->noise_weight * fminf(sampler->temperature, 1.0f);
            logprobs[c] =
                logprobs[c] / temperature + weight * sampling_gumbel(key, candidates[c].token);
        }
        best = fmaxf(best, logprobs[c]);
        candidate_mass += expf(candidates[c].logprob);
    }
    for (int32_t c = 0; c < candidate_count; c++) total += expf(logprobs[c] - best);
    float shift = logf(fminf(candidate_mass, 1.0f) / total) - best;
    for (int32_t c = 0; c < candidate_count; c++) logprobs[c] += shift;
}

HOST_DEVICE void tree_find_next_child(tree_builder *s, int32_t row, int32_t max_depth,
                                      int32_t candidate_count) {
    float best = -INFINITY; /* Remains -inf if the scores are NaN, which ends the tree. */
    int32_t next_candidate = 0, used_candidates = s->used_candidates[row],
            n = s->depth[row] < max_depth ? candidate_count : 0;
    const float *logprobs = s->logprobs[n ? s->depth[row] : 0][s->parent_candidate[row]];
    for (int32_t c = 0; c < n; c++) { /* No stores in this loop, so a GPU can overlap its loads. */
        float logprob = logprobs[c];
        if (used_candidates >> c & 1 || !(logprob > best)) continue;
        best = logprob;
        next_candidate = c;
    }
    s->next_candidate[row] = (uint8_t)next_candidate;
    s->next_logprob[row] = s->logprob[row] + best;
}

/* Builds out->nodes by best-first search, after tree_score_candidates has run for every depth (and,
 * with edge scores, every `previous`). A chain takes the most probable child of each node in turn.
 */
HOST_DEVICE void tree_expand(const batch_header *batch, int32_t draft_index, int has_edges,
                             int32_t candidate_count, tree_builder *s, proposal *out) {
    const batch_draft *draft = &batch_get_drafts(batch)[draft_index];
    int32_t node_count = draft->node_count, is_chain = draft->is_chain;
    int32_t max_depth = tree_get_max_depth(&batch_get_sequences(batch, PASS_DRAFT)[draft_index]);
    s->logprob[0] = 0;
    s->used_candidates[0] = 0;
    s->depth[0] = s->parent_candidate[0] = 0;
    tree_find_next_child(s, 0, max_depth, candidate_count);
    int32_t row = 1;
    for (; row <= node_count; row++) {
        int32_t parent = is_chain ? row - 1 : 0;
        float best = s->next_logprob[parent];
        for (int32_t i = parent + 1; i < row; i++) {
            if (!(s->next_logprob[i] > best)) continue;
            best = s->next_logprob[i];
            parent = i;
        }
        if (!(best > -INFINITY)) break;
        int32_t c = s->next_candidate[parent];
        draft_proposal_node node = {out->candidates[s->depth[parent]][c].token, parent,
                                    s->next_logprob[parent]};
        out->nodes[row - 1] = node;
        s->logprob[row] = node.logprob;
        s->used_candidates[row] = 0;
        s->depth[row] = (uint8_t)(s->depth[parent] + 1);
        s->parent_candidate[row] = (uint8_t)(has_edges ? c : 0);
        s->used_candidates[parent] |= (uint16_t)(1 << c);
        tree_find_next_child(s, parent, max_depth, candidate_count);
        tree_find_next_child(s, row, max_depth, candidate_count);
    }
    out->node_count = row - 1;
}

/* Maps and scores the candidates and builds the tree, on one thread. */
HOST_DEVICE void tree_build(const batch_header *batch, int32_t draft_index,
                            const tree_edge_scores *edges, const float *row_tokens,
                            int32_t candidate_count, tree_builder *builder, proposal *out) {
    int32_t max_depth = tree_get_max_depth(&batch_get_sequences(batch, PASS_DRAFT)[draft_index]);
    for (int32_t depth = 0; depth < max_depth; depth++) {
        for (int32_t c = 0; c < candidate_count; c++) {
            out->candidates[depth][c] = tree_map_draft_token(out->candidates[depth][c], row_tokens);
        }
        for (int32_t previous = 0; previous < (edges && depth ? candidate_count : 1); previous++) {
            tree_score_candidates(batch, draft_index, out, edges, candidate_count, depth, previous,
                                  builder);
        }
    }
    tree_expand(batch, draft_index, edges != nullptr, candidate_count, builder, out);
}

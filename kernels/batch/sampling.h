/* sampling.h: the sampling rule (Gumbel-max with counter-based noise), and the code for it that all
 * backends share.
 *
 * For the token at position t (the row's position + 1):
 * 1. score = sampling_apply_bias_entry(logit) if the token has a logit_bias_entry or is on the
 *    row's tree path, else the logit. The score is -inf if the output's mask forbids the token.
 * 2. At temperature 0 the highest score wins. Otherwise, with p = softmax(score / temperature),
 *    top-k keeps scores >= the k-th highest. Top-p then keeps a token if the tokens with strictly
 *    higher scores hold less than top_p of the remaining mass. Min-p keeps p >= min_p * max(p).
 * 3. The kept token with the highest score / temperature + gumbel(seed, t, token) wins.
 *
 * The lower id wins a tie. The noise depends only on seed, position and token, so the result is
 * independent of the draft and of the other rows in the batch. */
#pragma once
#include <math.h>

#include "kernels/batch/batch.h"

/* Upper bound of sampling_gumbel. A token that trails the winner by more cannot win, so its noise
 * need not be computed. */
constexpr float SAMPLING_MAX_GUMBEL = 23.0f;

HOST_DEVICE uint64_t sampling_splitmix64(uint64_t x) { /* SplitMix64's output function */
    x += 0x9e3779b97f4a7c15ULL;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
}

HOST_DEVICE uint64_t sampling_make_key(uint64_t seed, int32_t position) {
    return sampling_splitmix64(sampling_splitmix64(seed) + (uint64_t)position);
}

/* Uniform in (0, 1). Small values map to large noise, and float resolution is highest there. */
HOST_DEVICE float sampling_uniform(uint64_t key, int32_t token) {
    uint32_t bits =
        (uint32_t)(sampling_splitmix64(key + (uint64_t)token * 0x9e3779b97f4a7c15ULL) >> 32);
    return fminf(((float)bits + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
}

HOST_DEVICE float sampling_gumbel(uint64_t key, int32_t token) {
    return -logf(-log1pf(-sampling_uniform(key, token)));
}

HOST_DEVICE int sampling_has_penalty(const sampling_params *s) {
    return s->frequency_penalty != 0 || s->presence_penalty != 0 || s->repetition_penalty != 1;
}

/* Occurrences of `token` on the tree path from the root (exclusive) to a target row. For that row's
 * penalties they count as emitted, and logit_bias_entry.emitted_count excludes them. */
HOST_DEVICE int32_t sampling_count_on_path(const batch_header *batch, int32_t row, int32_t token) {
    const batch_row *rows = batch_get_rows(batch, PASS_TARGET);
    const batch_sequence *seq = &batch_get_sequences(batch, PASS_TARGET)[rows[row].seq];
    int32_t count = 0;
    if (seq->kind != SEQ_DECODE) return 0;
    for (int32_t current = row - seq->first_row; current > 0;
         current = rows[seq->first_row + current].parent) {
        count += rows[seq->first_row + current].token == token;
    }
    return count;
}

/* The sequence's bias entry for `token`, or a neutral one if it has none. */
HOST_DEVICE logit_bias_entry sampling_find_bias_entry(const batch_header *batch,
                                                      const sampling_params *s, int32_t token) {
    const logit_bias_entry *bias_entries = batch_get_bias_entries(batch) + s->first_bias_entry;
    int32_t low = 0, high = s->bias_entry_count;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (bias_entries[middle].token == token) return bias_entries[middle];
        if (bias_entries[middle].token < token) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    logit_bias_entry none = {token, 0, 0, 0, 0};
    return none;
}

/* The score of bias_entry.token after target row `row`. `logit` is the raw logit. */
HOST_DEVICE float sampling_apply_bias_entry(const batch_header *batch, int32_t row,
                                            logit_bias_entry bias_entry, float logit) {
    const batch_row *own_row = &batch_get_rows(batch, PASS_TARGET)[row];
    const sampling_params *s = &batch_get_sampling_params(batch)[own_row->seq];
    if (own_row->position + 1 < bias_entry.min_position) return -INFINITY;
    int32_t count = bias_entry.emitted_count + sampling_count_on_path(batch, row, bias_entry.token);
    if (count || bias_entry.in_prompt) {
        logit = logit > 0 ? logit / s->repetition_penalty : logit * s->repetition_penalty;
    }
    if (count) logit -= s->presence_penalty + s->frequency_penalty * (float)count;
    return logit + bias_entry.bias;
}

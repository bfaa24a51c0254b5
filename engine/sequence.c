#include "engine/sequence.h"

#include "base/clock.h"
#include "kernels/batch/sampling.h"

static int compare_by_token(const void *a, const void *b) {
    return ((const logit_bias_entry *)a)->token - ((const logit_bias_entry *)b)->token;
}

/* Sorts the bias entries by token, and merges those for the same token. */
static void merge_bias_entries(sequence *seq) {
    logit_bias_entry *bias_entries = seq->bias_entries.items;
    size_t merged_count = 0;
    if (seq->bias_entries.n)
        qsort(bias_entries, seq->bias_entries.n, sizeof *bias_entries, compare_by_token);
    for (size_t i = 0; i < seq->bias_entries.n; i++) {
        if (!merged_count || bias_entries[merged_count - 1].token != bias_entries[i].token) {
            bias_entries[merged_count++] = bias_entries[i];
            continue;
        }
        bias_entries[merged_count - 1].in_prompt |= bias_entries[i].in_prompt;
        bias_entries[merged_count - 1].min_position =
            MAX(bias_entries[merged_count - 1].min_position, bias_entries[i].min_position);
        bias_entries[merged_count - 1].bias += bias_entries[i].bias;
    }
    seq->bias_entries.n = merged_count;
}

static void init_bias_entries(sequence *seq, const generation_request *request) {
    for (int32_t i = 0; request->repetition_penalty != 1 && i < request->prompt_token_count; i++) {
        vec_push(&seq->bias_entries,
                 (logit_bias_entry){.token = request->prompt[i], .in_prompt = 1});
    }
    for (int32_t i = 0; request->min_tokens && i < request->stop_id_count; i++) {
        vec_push(&seq->bias_entries,
                 (logit_bias_entry){.token = request->stop_ids[i],
                                    .min_position = request->prompt_token_count +
                                                    MIN(request->min_tokens, request->max_tokens)});
    }
    for (int32_t i = 0; i < request->bias_count; i++) {
        vec_push(&seq->bias_entries, (logit_bias_entry){.token = request->biases[i].token,
                                                        .bias = request->biases[i].bias});
    }
    merge_bias_entries(seq);
}

static void count_emitted_token(sequence *seq, int32_t token) {
    size_t low = 0, high = seq->bias_entries.n;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (seq->bias_entries.items[middle].token < token) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    if (low == seq->bias_entries.n || seq->bias_entries.items[low].token != token) {
        vec_reserve(&seq->bias_entries, seq->bias_entries.n + 1);
        logit_bias_entry *entry = seq->bias_entries.items + low;
        memmove(entry + 1, entry, (seq->bias_entries.n++ - low) * sizeof *entry);
        *entry = (logit_bias_entry){.token = token};
    }
    seq->bias_entries.items[low].emitted_count++;
}

sequence *sequence_create(const generation_request *request, uint64_t id) {
    sequence *seq = mem_alloc(1, sizeof *seq);
    seq->id = id;
    seq->callbacks = request->callbacks;
    seq->prompt_token_count = request->prompt_token_count;
    seq->max_tokens = request->max_tokens;
    seq->prompt_logprob_index =
        request->prompt_logprobs_start > 0
            ? MIN(request->prompt_logprobs_start, request->prompt_token_count)
            : request->prompt_token_count;
    seq->arrival_time_s = clock_get_seconds();
    seq->sampler = (sampling_params){
        .seed =
            request->choice ? sampling_make_key(request->seed, -request->choice) : request->seed,
        .temperature = request->top_k == 1 ? 0 : request->temperature,
        .top_p = request->top_p,
        .min_p = request->min_p,
        .top_k = request->top_k,
        .frequency_penalty = request->frequency_penalty,
        .presence_penalty = request->presence_penalty,
        .repetition_penalty = request->repetition_penalty,
        .top_logprob_count = seq->prompt_logprob_index < request->prompt_token_count
                                 ? MAX(request->top_logprob_count, 0)
                                 : request->top_logprob_count,
    };
    vec_append(&seq->tokens, request->prompt, request->prompt_token_count);
    vec_append(&seq->stop_ids, request->stop_ids, request->stop_id_count);
    init_bias_entries(seq, request);
    return seq;
}

void sequence_destroy(sequence *seq) {
    vec_free(&seq->stop_ids);
    vec_free(&seq->bias_entries);
    vec_free(&seq->tokens);
    vec_free(&seq->page_table);
    free(seq);
}

void sequence_finish(sequence *seq, finish_reason reason, const char *error) {
    if (seq->is_finished) return;
    seq->is_finished = true;
    seq->summary.reason = reason;
    seq->summary.error = error;
}

static bool convert_output(sequence *seq, const sample_output *output, generation_token *token) {
    *token = (generation_token){.token = output->chosen.token,
                                .logprob =
                                    seq->sampler.top_logprob_count < 0 ? 0 : output->chosen.logprob,
                                .top = output->top,
                                .top_logprob_count = MAX(seq->sampler.top_logprob_count, 0)};
    if (token->token < 0) {
        sequence_finish(
            seq, FINISH_FAILED,
            "no token could be sampled: the model's logits are not finite, or the request's "
            "constraints allow none");
    }
    return !seq->is_finished;
}

void sequence_emit_prompt_logprob(sequence *seq, const sample_output *output) {
    generation_token token;
    if (!convert_output(seq, output, &token)) return;
    token.is_prompt = true;
    if (!seq->callbacks.on_token(seq->callbacks.context, &token))
        sequence_finish(seq, FINISH_STOPPED, nullptr);
}

void sequence_emit_token(sequence *seq, const sample_output *output) {
    generation_token token;
    if (!convert_output(seq, output, &token)) return;
    for (size_t i = 0; i < seq->stop_ids.n; i++)
        token.is_stop |= seq->stop_ids.items[i] == token.token;
    vec_push(&seq->tokens, token.token);
    seq->summary.output_token_count++;
    if (sampling_has_penalty(&seq->sampler)) count_emitted_token(seq, token.token);
    bool should_continue = seq->callbacks.on_token(seq->callbacks.context, &token);
    if (token.is_stop) sequence_finish(seq, FINISH_STOP_TOKEN, nullptr);
    if (!should_continue) sequence_finish(seq, FINISH_STOPPED, nullptr);
    if (!sequence_get_remaining_token_count(seq)) sequence_finish(seq, FINISH_LENGTH, nullptr);
}

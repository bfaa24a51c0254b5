#include "tests/support/reply.h"

#include "tests/support/testing.h"

static bool on_token(void *context, const generation_token *token) {
    reply *r = context;
    assert_false(r->is_finished);
    sample_output score = {.chosen = {token->token, token->logprob}};
    memcpy(score.top, token->top, (size_t)token->top_logprob_count * sizeof *token->top);
    vec_push(&r->scores, score);
    if (token->is_prompt) return true;
    vec_push(&r->tokens, token->token);
    return (int32_t)r->tokens.n != r->stop_after;
}

static void on_finish(void *context, const generation_summary *summary) {
    reply *r = context;
    assert_false(r->is_finished);
    assert_int_equal(summary->output_token_count, r->tokens.n);
    r->summary = *summary;
    r->is_finished = true;
}

static bool is_token_allowed(int32_t previous, int32_t token) {
    return (previous + token) % 3 != 0;
}

static mask_status fill_token_mask(void *context, const int32_t *draft_path,
                                   int32_t draft_path_length, uint32_t *mask) {
    const reply *r = context;
    if (!r->tokens.n && !draft_path_length) return MASK_ANY;
    int32_t previous =
        draft_path_length ? draft_path[draft_path_length - 1] : r->tokens.items[r->tokens.n - 1];
    memset(mask, 0, CEIL_DIV((size_t)r->vocab_size, 32) * sizeof *mask);
    for (int32_t token = 0; token < r->vocab_size; token++) {
        mask[token / 32] |= (uint32_t)is_token_allowed(previous, token) << token % 32;
    }
    return MASK_WRITTEN;
}

generation_request reply_make_request(reply *out, const int32_t *prompt, int32_t prompt_token_count,
                                      int32_t max_tokens) {
    return (generation_request){
        .prompt = prompt,
        .prompt_token_count = prompt_token_count,
        .max_tokens = max_tokens,
        .top_p = 1,
        .repetition_penalty = 1,
        .top_logprob_count = -1,
        .callbacks = {.context = out,
                      .on_token = on_token,
                      .on_finish = on_finish,
                      .fill_token_mask = out->vocab_size ? fill_token_mask : nullptr}};
}

void reply_free(reply *r) {
    vec_free(&r->tokens);
    vec_free(&r->scores);
}

void reply_collect_finished(scheduler *s) {
    for (sequence *seq; (seq = scheduler_pop_finished(s));) {
        seq->callbacks.on_finish(seq->callbacks.context, &seq->summary);
        sequence_destroy(seq);
    }
}

#include "server/response.h"

token_usage response_get_usage(const response *res) {
    token_usage total = {};
    for (int32_t i = 0; i < res->choice_count; i++) {
        const choice *c = &res->choices[i];
        total.prompt_token_count += c->is_first ? (int64_t)c->prompt->ids.n : 0;
        total.cached_token_count += c->is_first ? c->summary.cached_token_count : 0;
        total.output_token_count += (int64_t)c->generated.tokens.n;
        total.reasoning_token_count += c->reasoning_token_count;
    }
    return total;
}

const char *response_get_token_bytes(const response *res, int32_t token, int *n) {
    size_t byte_count;
    const char *piece = tokenizer_get_piece(res->model->text->tokenizer, token, &byte_count);
    *n = (int)byte_count;
    return piece;
}

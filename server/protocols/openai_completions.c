/* /v1/completions */
#include "base/json_printf.h"
#include "server/protocols/openai.h"

constexpr int DEFAULT_MAX_TOKENS = 16;

typedef struct {
    openai_stream stream;
    bool echoes;
    int_vec offsets; /* per choice, the character count of the tokens reported so far */
} state;

/* The four parallel lists of `logprobs`. */
typedef struct {
    bytes tokens, logprobs, top, offsets;
} logprob_columns;

static bool read_request(response *res, error_msg *err) {
    static const char *const UNSUPPORTED[] = {"suffix", nullptr};
    state *s = res->state;
    request *req = &res->request;
    int32_t top_logprob_count = -1, best_of = 1;
    bool is_batch;
    if (!request_reject_unsupported(req->body, UNSUPPORTED, err) ||
        !openai_read_options(res, &s->stream, err) ||
        !json_read_bool(req->body, "echo", &s->echoes, err) ||
        !json_read_int(req->body, "best_of", 1, INT32_MAX, &best_of, err) ||
        (!cJSON_IsFalse(json_get(req->body, "logprobs")) &&
         !json_read_int(req->body, "logprobs", 0, GENERATION_MAX_TOP_LOGPROBS, &top_logprob_count,
                        err)) ||
        !request_read_prompts(req, res->model, "prompt", &is_batch, err)) {
        return false;
    }
    sampling_options *options = &req->sampling_options.items[0];
    if (best_of > options->choice_count) return error_set(err, "best_of above n is not supported");
    if (!cJSON_GetObjectItemCaseSensitive(req->body, "max_tokens") &&
        options->settings.max_tokens == REQUEST_REMAINING_CONTEXT) {
        options->settings.max_tokens = DEFAULT_MAX_TOKENS;
        options->clamps_max_tokens = true;
    }
    for (size_t i = 0; i < req->prompts.n; i++) {
        req->prompts.items[i].top_logprob_count = top_logprob_count;
        req->prompts.items[i].logprobs_start = s->echoes && top_logprob_count >= 0 ? 0 : -1;
    }
    return true;
}

/* top_logprobs is keyed by token text, so a token that is not valid UTF-8 is written as escaped
 * bytes to keep the keys distinct. */
static void write_token(const response *res, int32_t token, bytes *out) {
    int n;
    const char *piece = response_get_token_bytes(res, token, &n);
    if (utf8_get_valid_length(piece, (size_t)n) == (size_t)n) {
        json_printf(out, "%.*s", n, piece);
        return;
    }
    bytes_add(out, "\"bytes:");
    for (int i = 0; i < n; i++) bytes_printf(out, "\\\\x%02x", (unsigned char)piece[i]);
    bytes_add(out, "\"");
}

/* `scores` is nullptr for the first prompt token, which has no logprob. */
static void add_token(response *res, const choice *c, int32_t token, const logprob_list *scores,
                      int32_t index, logprob_columns *columns) {
    int_vec *offsets = &((state *)res->state)->offsets;
    while (offsets->n < (size_t)res->choice_count) vec_push(offsets, 0);
    const char *comma = columns->tokens.n ? "," : "";
    bytes_add(&columns->tokens, comma);
    write_token(res, token, &columns->tokens);
    bytes_printf(&columns->offsets, "%s%d", comma, offsets->items[c->index]);
    int n;
    const char *piece = response_get_token_bytes(res, token, &n);
    for (int i = 0; i < n; i++) offsets->items[c->index] += (piece[i] & 0xc0) != 0x80;
    bytes_add(&columns->logprobs, comma);
    bytes_add(&columns->top, comma);
    if (!scores) {
        json_printf(&columns->logprobs, "null");
        json_printf(&columns->top, "null");
        return;
    }
    double logprob = openai_clamp_logprob(scores->tokens.items[index].logprob);
    json_printf(&columns->logprobs, "%g", logprob);
    json_printf(&columns->top, "{");
    for (int32_t k = index * scores->top_logprob_count; k < (index + 1) * scores->top_logprob_count;
         k++) {
        token_logprob alternative = scores->top.items[k];
        if (alternative.token < 0 || alternative.token == token) continue;
        write_token(res, alternative.token, &columns->top);
        json_printf(&columns->top, ":%g,", openai_clamp_logprob(alternative.logprob));
    }
    write_token(res, token, &columns->top); /* The chosen token is always listed. */
    json_printf(&columns->top, ":%g}", logprob);
}

static void write_logprobs(response *res, const choice *c, bool with_prompt, int32_t first,
                           int32_t end, bytes *out) {
    if (c->prompt->top_logprob_count < 0) {
        json_printf(out, ",'logprobs':null");
        return;
    }
    logprob_columns columns = {};
    for (int32_t i = 0; with_prompt && i <= (int32_t)c->prompt_logprobs.tokens.n; i++) {
        add_token(res, c, c->prompt->ids.items[i], i ? &c->prompt_logprobs : nullptr, i - 1,
                  &columns);
    }
    for (int32_t i = first; i < end; i++) {
        add_token(res, c, c->generated.tokens.items[i].token, &c->generated, i, &columns);
    }
    json_printf(
        out,
        ",'logprobs':{'tokens':[%p],'token_logprobs':[%p],'top_logprobs':[%p],'text_offset':[%p]}",
        &columns.tokens, &columns.logprobs, &columns.top, &columns.offsets);
    bytes_free(&columns.tokens);
    bytes_free(&columns.logprobs);
    bytes_free(&columns.top);
    bytes_free(&columns.offsets);
}

static void write_text(const response *res, const choice *c, bool with_prompt, bool with_output,
                       bytes *out) {
    bytes text = {};
    if (with_prompt) {
        const cJSON *prompt_json = json_get(res->request.body, "prompt");
        if (res->request.prompts.n > 1 || cJSON_IsString(prompt_json->child)) {
            prompt_json =
                cJSON_GetArrayItem(prompt_json, (int)(c->prompt - res->request.prompts.items));
        }
        if (cJSON_IsString(prompt_json)) {
            bytes_add(&text, prompt_json->valuestring);
        } else {
            served_model_detokenize(res->model, &c->prompt->ids, true, &text);
        }
    }
    if (with_output) output_join_parts(&c->output, PART_TEXT, &text);
    json_printf(out, "'text':%.*s", (int)text.n, bytes_text(&text));
    bytes_free(&text);
}

static void write_choice(response *res, const choice *c, bytes *out) {
    bool echoes = ((state *)res->state)->echoes;
    write_text(res, c, echoes, true, out);
    write_logprobs(res, c, echoes, 0, (int32_t)c->generated.tokens.n, out);
}

static void write_response(response *res, bytes *out) {
    openai_write_response(res, &((state *)res->state)->stream, "text_completion", write_choice,
                          out);
}

static void write_event(response *res, const stream_event *e, bytes *out) {
    state *s = res->state;
    if (!e->choice) {
        openai_write_stream_event(res, &s->stream, e, out);
        return;
    }
    bool is_echo = e->kind == EVENT_BEGIN && s->echoes;
    if (!is_echo && e->kind != EVENT_DELTA && e->kind != EVENT_FINISH) return;
    openai_open_chunk(res, &s->stream, "text_completion", e, out);
    if (e->kind == EVENT_DELTA) {
        json_printf(out, "'text':%.*s", e->text_bytes, e->text);
    } else {
        write_text(res, e->choice, is_echo, false, out);
    }
    write_logprobs(res, e->choice, is_echo, e->first_token, e->end_token, out);
    openai_close_chunk(res, &s->stream, e, out);
}

static void free_state(response *res) {
    state *s = res->state;
    bytes_free(&s->stream.chunk_prefix);
    vec_free(&s->offsets);
}

const protocol OPENAI_COMPLETIONS = {"cmpl-",     sizeof(state),      read_request, write_response,
                                     write_event, openai_write_error, free_state};

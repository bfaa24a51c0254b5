#include "server/constraint.h"

#include "text/output/scan.h"

typedef enum { MAY_THINK, THINKING, BEFORE_CALL, ANSWERING } phase;

typedef struct {
    phase phase;
    int32_t reasoning_token_count; /* reasoning tokens generated so far */
    size_t matched_tag_bytes;      /* matched prefix of the tag that ends this phase */
} constraint_state;

struct constraint {
    const served_model *model;
    int32_t budget;           /* INT32_MAX for none */
    grammar_matcher *matcher; /* may be nullptr */
    phase after_thinking;
    int32_t think_open, think_close, call_open; /* token ids; -1 if the tag is not a single token */
    constraint_state state;
    bool has_rejected_token;
};

bool constraint_create(const served_model *model, const request *req, const sampling_options *s,
                       constraint **out, error_msg *err) {
    const tokenizer *t = model->text->tokenizer;
    *out = nullptr;
    bool has_budget = req->has_thinking_budget && req->thinking != THINKING_OFF;
    if (!has_budget && !s->schema && !req->requires_call && !req->has_strict_tools) return true;
    constraint c = {model,
                    has_budget ? req->thinking_budget : INT32_MAX,
                    .after_thinking = ANSWERING,
                    .think_open = tokenizer_find_token(t, THINK_OPEN),
                    .think_close = tokenizer_find_token(t, THINK_CLOSE),
                    .call_open = tokenizer_find_token(t, TOOL_CALL_OPEN)};
    bool may_be_text = !s->schema && !req->requires_call;
    if (may_be_text && req->has_strict_tools && c.call_open >= 0) c.after_thinking = BEFORE_CALL;
    if (!may_be_text || c.after_thinking == BEFORE_CALL) {
        if (s->settings.min_tokens)
            return error_set(err, "min_tokens cannot be used with a schema");
        grammar_spec rule = {req->requires_call ? nullptr : s->schema, req->tools,
                             req->required_tool, req->tool_format, req->has_one_call};
        c.matcher = grammar_matcher_create(model->grammars, &rule, err);
        if (!c.matcher) return error_prefix(err, "%s", rule.schema ? s->schema_field : "tools");
    }
    c.state.phase = req->thinking == THINKING_OFF    ? c.after_thinking
                    : req->thinking == THINKING_OPEN ? THINKING
                                                     : MAY_THINK;
    *out = mem_copy(&c, 1, sizeof c);
    return true;
}

constraint *constraint_copy(const constraint *c) {
    if (!c) return nullptr;
    constraint *copy = mem_copy(c, 1, sizeof *c);
    if (c->matcher) copy->matcher = grammar_matcher_copy(c->matcher);
    return copy;
}

void constraint_destroy(constraint *c) {
    if (c) grammar_matcher_destroy(c->matcher);
    free(c);
}

const char *constraint_get_error(const constraint *c) {
    const char *error = c->matcher ? grammar_matcher_get_error(c->matcher) : nullptr;
    return error || !c->has_rejected_token ? error : "no valid next token matches the schema";
}

static bool is_answer_constrained(const constraint *c) {
    return c->matcher && c->after_thinking == ANSWERING;
}

/* Tags are matched byte by byte, as in the output parser, because a model can emit a tag as several
 * ordinary tokens. */
static void advance_thinking(const constraint *c, constraint_state *state, const char *piece,
                             size_t n) {
    state->reasoning_token_count++;
    for (size_t i = 0; i < n && state->phase == THINKING; i++) {
        state->matched_tag_bytes = piece[i] == THINK_CLOSE[state->matched_tag_bytes]
                                       ? state->matched_tag_bytes + 1
                                       : piece[i] == THINK_CLOSE[0];
        if (!THINK_CLOSE[state->matched_tag_bytes]) state->phase = c->after_thinking;
    }
}

static void advance_opening(const constraint *c, constraint_state *state, const char *piece,
                            size_t n) {
    for (size_t i = 0; i < n && state->phase == MAY_THINK; i++) {
        if (state->matched_tag_bytes == 0 && scan_is_space(piece[i])) continue;
        if (piece[i] != THINK_OPEN[state->matched_tag_bytes++]) {
            state->phase = c->after_thinking;
        } else if (!THINK_OPEN[state->matched_tag_bytes]) {
            *state = (constraint_state){THINKING};
        }
    }
}

/* Advances `state` by one token. Returns whether the token belongs to the answer, and so must be
 * passed to the grammar matcher. */
static bool advance_state(const constraint *c, constraint_state *state, int32_t token) {
    const tokenizer *t = c->model->text->tokenizer;
    size_t n;
    const char *piece = tokenizer_get_piece(t, token, &n);
    if (state->phase == THINKING) {
        bool is_hidden = tokenizer_is_special(t, token) && token != c->think_close;
        advance_thinking(c, state, piece, is_hidden ? 0 : n);
        return false;
    }
    if (state->phase == MAY_THINK && is_answer_constrained(c) && token != c->think_open) {
        state->phase = ANSWERING;
    }
    if (state->phase == MAY_THINK) advance_opening(c, state, piece, n);
    if (state->phase == BEFORE_CALL && token == c->call_open) state->phase = ANSWERING;
    return state->phase == ANSWERING;
}

static bool is_eos(const constraint *c, int32_t token) {
    const int_vec *eos = &c->model->text->eos_ids;
    for (size_t i = 0; i < eos->n; i++) {
        if (eos->items[i] == token) return true;
    }
    return false;
}

bool constraint_accept(constraint *c, int32_t token) {
    if (!advance_state(c, &c->state, token) || !c->matcher) return true;
    if (is_eos(c, token)) return false;
    c->has_rejected_token = !grammar_matcher_accept(c->matcher, token);
    return !c->has_rejected_token;
}

static void set_mask_bit(const constraint *c, uint32_t *mask, int32_t token, bool is_allowed) {
    if (token < 0 || token >= c->model->info->vocab_size) return;
    uint32_t bit = 1u << (token % 32);
    mask[token / 32] = is_allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

static mask_status fill_thinking_mask(const constraint *c, constraint_state state, uint32_t *mask) {
    size_t mask_bytes = CEIL_DIV((size_t)c->model->info->vocab_size, 32) * sizeof *mask;
    /* Force the last byte of a multi-token closing tag: a longer token could append text that
     * bypasses the grammar. */
    bool ends_tag = is_answer_constrained(c) && !THINK_CLOSE[state.matched_tag_bytes + 1];
    if (state.reasoning_token_count >= c->budget || ends_tag) {
        const char next[] = {THINK_CLOSE[state.matched_tag_bytes], '\0'};
        bool uses_tag_token = state.matched_tag_bytes == 0 && c->think_close >= 0;
        memset(mask, 0, mask_bytes);
        set_mask_bit(c, mask,
                     uses_tag_token ? c->think_close
                                    : tokenizer_find_token(c->model->text->tokenizer, next),
                     true);
        return MASK_WRITTEN;
    }
    if (!is_answer_constrained(c)) return MASK_ANY;
    const int_vec *eos = &c->model->text->eos_ids; /* Ban EOS until the answer is generated. */
    memset(mask, 0xff, mask_bytes);
    for (size_t i = 0; i < eos->n; i++) set_mask_bit(c, mask, eos->items[i], false);
    return MASK_WRITTEN;
}

mask_status constraint_fill_token_mask(constraint *c, const int32_t *draft_path,
                                       int32_t draft_path_length, uint32_t *mask) {
    constraint_state state = c->state;
    while (draft_path_length > 0 && !advance_state(c, &state, *draft_path))
        draft_path++, draft_path_length--;
    if (state.phase == THINKING) return fill_thinking_mask(c, state, mask);
    if (state.phase == ANSWERING ? !c->matcher : !is_answer_constrained(c)) return MASK_ANY;
    mask_status status =
        grammar_matcher_fill_token_mask(c->matcher, draft_path, draft_path_length, mask);
    if (state.phase == MAY_THINK) set_mask_bit(c, mask, c->think_open, true);
    return status;
}

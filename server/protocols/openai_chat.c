/* /v1/chat/completions */
#include "base/json_printf.h"
#include "server/protocols/openai.h"

static bool read_tool_calls(cJSON *message, const cJSON *calls, error_msg *err) {
    if (calls && !cJSON_IsArray(calls)) return error_set(err, "tool_calls must be a list");
    const cJSON *call;
    cJSON_ArrayForEach (call, calls) {
        const cJSON *function = json_get(call, "function");
        if (!message_add_tool_call(message, json_get_text(call, "id"),
                                   json_get_text(function, "name"), json_get(function, "arguments"),
                                   err)) {
            return false;
        }
    }
    return true;
}

/* Chat templates silently drop a message with an unknown role. */
static bool is_valid_role(const char *role) {
    static const char *const ROLES[] = {"system",    "developer", "user",
                                        "assistant", "tool",      "ipython"};
    for (size_t i = 0; role && i < COUNT_OF(ROLES); i++) {
        if (!strcmp(role, ROLES[i])) return true;
    }
    return false;
}

static bool read_message(conversation *c, const cJSON *input, error_msg *err) {
    const char *role = json_get_text(input, "role"), *reasoning = json_get_text(input, "reasoning");
    if (!is_valid_role(role))
        return error_set(err, "role must be system, developer, user, assistant or tool");
    cJSON *message = conversation_add_message(c, role);
    const char *name = nullptr, *call_id = nullptr;
    if (!message_add_content(message, "content", json_get(input, "content"), err) ||
        !json_read_text(input, "reasoning_content", &reasoning, err) ||
        !json_read_text(input, "name", &name, err) ||
        !json_read_text(input, "tool_call_id", &call_id, err)) {
        return false;
    }
    if (reasoning) message_add_text(message, "reasoning_content", reasoning);
    if (name) message_add_text(message, "name", name);
    if (call_id) message_add_text(message, "tool_call_id", call_id);
    return read_tool_calls(message, json_get(input, "tool_calls"), err);
}

static bool read_messages(conversation *c, const cJSON *messages, error_msg *err) {
    if (!messages || !cJSON_IsArray(messages)) return error_set(err, "messages must be a list");
    int32_t index = 0;
    for (const cJSON *message = messages->child; message; message = message->next, index++) {
        if (!read_message(c, message, err)) return error_prefix(err, "messages[%d]", index);
    }
    return true;
}

static bool read_request(response *res, error_msg *err) {
    static const char *const UNSUPPORTED[] = {"functions", "audio", "chat_template", nullptr};
    const cJSON *body = res->request.body;
    conversation c = {};
    bool has_logprobs = false;
    int32_t top_logprob_count = 0;
    bool ok = request_reject_unsupported(body, UNSUPPORTED, err) &&
              openai_read_options(res, res->state, err) &&
              json_read_bool(body, "logprobs", &has_logprobs, err) &&
              json_read_int(body, "top_logprobs", 0, GENERATION_MAX_TOP_LOGPROBS,
                            &top_logprob_count, err) &&
              json_read_bool(body, "continue_final_message", &c.continues_final_message, err) &&
              conversation_read_options(&c, &res->request, err) &&
              openai_read_tools(&c, body, err) &&
              read_messages(&c, json_get(body, "messages"), err) &&
              conversation_render(&c, &res->request, res->model, "messages", err);
    if (ok && (has_logprobs || top_logprob_count))
        res->request.prompts.items[0].top_logprob_count = top_logprob_count;
    conversation_free(&c);
    return ok;
}

/* Omits the object's closing brace. */
static void open_logprob_entry(const response *res, token_logprob entry, bytes *out) {
    int n;
    const char *piece = response_get_token_bytes(res, entry.token, &n);
    json_write_comma(out);
    json_printf(out, "{'token':%.*s,'logprob':%g,'bytes':[", n, piece,
                openai_clamp_logprob(entry.logprob));
    for (int i = 0; i < n; i++) json_printf(out, i ? ",%d" : "%d", (unsigned char)piece[i]);
    json_printf(out, "]");
}

static void write_logprobs(const response *res, const choice *c, int32_t first, int32_t end,
                           bytes *out) {
    if (c->prompt->top_logprob_count < 0) {
        json_printf(out, ",'logprobs':null");
        return;
    }
    const logprob_list *scores = &c->generated;
    json_printf(out, ",'logprobs':{'content':[");
    for (int32_t i = first; i < end; i++) {
        open_logprob_entry(res, scores->tokens.items[i], out);
        json_printf(out, ",'top_logprobs':[");
        for (int32_t k = i * scores->top_logprob_count; k < (i + 1) * scores->top_logprob_count;
             k++) {
            if (scores->top.items[k].token < 0) break;
            open_logprob_entry(res, scores->top.items[k], out);
            json_printf(out, "}");
        }
        json_printf(out, "]}");
    }
    json_printf(out, "],'refusal':null}");
}

static void write_tool_call(const response *res, const choice *c, int32_t index, const char *name,
                            const bytes *arguments, bytes *out) {
    char id[RANDOM_ID_BYTES];
    openai_make_call_id(res, c, index, "call_", id);
    json_printf(out, "'id':%s,'type':'function','function':{'name':%s,'arguments':%.*s}}", id, name,
                (int)arguments->n, bytes_text(arguments));
}

static void write_joined_parts(const choice *c, part_kind kind, bool may_be_null, bytes *out) {
    bytes text = {};
    bool is_null = !output_join_parts(&c->output, kind, &text) && may_be_null;
    if (is_null) json_printf(out, "null");
    if (!is_null) json_write_string(out, bytes_text(&text), text.n);
    bytes_free(&text);
}

static void write_choice(response *res, const choice *c, bytes *out) {
    const output *o = &c->output;
    json_printf(out, "'message':{'role':'assistant','content':");
    write_joined_parts(c, PART_TEXT, o->call_count > 0, out);
    json_printf(out, ",'reasoning_content':");
    write_joined_parts(c, PART_REASONING, true, out);
    if (o->call_count) json_printf(out, ",'tool_calls':[");
    for (int32_t i = 0, call_count = 0; i < (int32_t)o->parts.n; i++) {
        const output_part *part = &o->parts.items[i];
        if (part->kind != PART_CALL) continue;
        json_printf(out, call_count ? ",{" : "{");
        write_tool_call(res, c, call_count++, part->name, &part->text, out);
    }
    json_printf(out, o->call_count ? "]}" : "}");
    write_logprobs(res, c, 0, (int32_t)c->generated.tokens.n, out);
}

static void write_response(response *res, bytes *out) {
    openai_write_response(res, res->state, "chat.completion", write_choice, out);
}

static void write_delta(const response *res, const stream_event *e, bytes *out) {
    part_kind kind = e->part ? e->part->kind : PART_TEXT;
    if (e->kind == EVENT_BEGIN) {
        json_printf(out, "'role':'assistant','content':''");
    } else if (e->kind == EVENT_OPEN) {
        json_printf(out, "'tool_calls':[{'index':%d,", e->call_index);
        write_tool_call(res, e->choice, e->call_index, e->part->name, &(bytes){}, out);
        json_printf(out, "]");
    } else if (kind == PART_CALL) {
        json_printf(out, "'tool_calls':[{'index':%d,'function':{'arguments':%.*s}}]", e->call_index,
                    e->text_bytes, e->text);
    } else if (e->kind == EVENT_DELTA) {
        json_printf(out, kind == PART_TEXT ? "'content':%.*s" : "'reasoning_content':%.*s",
                    e->text_bytes, e->text);
    }
}

static void write_event(response *res, const stream_event *e, bytes *out) {
    if (!e->choice) {
        openai_write_stream_event(res, res->state, e, out);
        return;
    }
    if (e->kind == EVENT_CLOSE || (e->kind == EVENT_OPEN && e->part->kind != PART_CALL)) return;
    openai_open_chunk(res, res->state, "chat.completion.chunk", e, out);
    json_printf(out, "'delta':{");
    write_delta(res, e, out);
    json_printf(out, "}");
    if (e->first_token < e->end_token && e->choice->prompt->top_logprob_count >= 0) {
        write_logprobs(res, e->choice, e->first_token, e->end_token, out);
    }
    openai_close_chunk(res, res->state, e, out);
}

static void free_state(response *res) {
    bytes_free(&((openai_stream *)res->state)->chunk_prefix);
}

const protocol OPENAI_CHAT = {"chatcmpl-", sizeof(openai_stream), read_request, write_response,
                              write_event, openai_write_error,    free_state};

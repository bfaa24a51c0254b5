/* /v1/responses, without stored state. */
#include "base/json_printf.h"
#include "server/protocols/openai.h"

typedef struct {
    int32_t event_count;
} state;

static bool read_message(conversation *c, const cJSON *item, error_msg *err) {
    const char *role = json_get_text(item, "role");
    bool is_user = role && !strcmp(role, "user");
    if (!is_user && (!role || (strcmp(role, "assistant") != 0 && strcmp(role, "system") != 0 &&
                               strcmp(role, "developer") != 0))) {
        return error_set(err, "role must be user, assistant, system or developer");
    }
    cJSON *message =
        is_user ? conversation_add_message(c, role) : conversation_get_or_add_message(c, role);
    return message_add_content(message, "content", json_get(item, "content"), err);
}

static bool read_item(conversation *c, const cJSON *item, error_msg *err) {
    const char *type = json_get_text(item, "type");
    if (!type || !strcmp(type, "message")) return read_message(c, item, err);
    if (!strcmp(type, "reasoning")) {
        const cJSON *content = json_get(item, "content");
        return message_add_content(
            conversation_get_or_add_message(c, "assistant"), "reasoning_content",
            content && content->child ? content : json_get(item, "summary"), err);
    }
    if (!strcmp(type, "function_call")) {
        return message_add_tool_call(conversation_get_or_add_message(c, "assistant"),
                                     json_get_text(item, "call_id"), json_get_text(item, "name"),
                                     json_get(item, "arguments"), err);
    }
    if (strcmp(type, "function_call_output") != 0) {
        return error_set(err, "items of type %.64s are not supported", type);
    }
    cJSON *message = conversation_add_message(c, "tool");
    return message_add_content(message, "tool_call_id", json_get(item, "call_id"), err) &&
           message_add_content(message, "content", json_get(item, "output"), err);
}

static bool read_input(conversation *c, const cJSON *body, error_msg *err) {
    const char *instructions = "";
    if (!json_read_text(body, "instructions", &instructions, err)) return false;
    if (*instructions)
        message_add_text(conversation_add_message(c, "system"), "content", instructions);
    const cJSON *input = json_get(body, "input");
    if (cJSON_IsString(input)) {
        return message_add_content(conversation_add_message(c, "user"), "content", input, err);
    }
    if (!input || !cJSON_IsArray(input)) return error_set(err, "input must be a string or a list");
    int32_t index = 0;
    for (const cJSON *item = input->child; item; item = item->next, index++) {
        if (!read_item(c, item, err)) return error_prefix(err, "input[%d]", index);
    }
    return true;
}

static bool read_request(response *res, error_msg *err) {
    static const char *const STATEFUL[] = {"previous_response_id", "conversation", "background",
                                           "prompt", nullptr};
    request *req = &res->request;
    sampling_options *s = request_add_sampling_options(req, res->model, true);
    conversation c = {};
    bool ok =
        request_reject_unsupported(req->body, STATEFUL, err) &&
        sampling_options_read(s, res->model, req->body, err) &&
        json_read_int(req->body, "max_output_tokens", 1, INT32_MAX, &s->settings.max_tokens, err) &&
        sampling_options_read_format(s, json_get(json_get(req->body, "text"), "format"),
                                     "text.format", err) &&
        conversation_read_options(&c, req, err) && openai_read_tools(&c, req->body, err) &&
        read_input(&c, req->body, err) && conversation_render(&c, req, res->model, "input", err);
    conversation_free(&c);
    s->choice_count = 1;
    req->sends_keep_alive = true;
    return ok;
}

static void write_item_id(const response *res, const output_part *part, bytes *out) {
    static const char *const PREFIXES[] = {
        [PART_REASONING] = "rs_", [PART_TEXT] = "msg_", [PART_CALL] = "fc_"};
    const choice *c = &res->choices[0];
    char id[RANDOM_ID_BYTES];
    openai_make_call_id(res, c, (int32_t)(part - c->output.parts.items), PREFIXES[part->kind], id);
    json_write_text(out, id);
}

static void write_content(const output_part *part, bool is_complete, bytes *out) {
    json_printf(out,
                part->kind == PART_TEXT
                    ? "{'type':'output_text','text':%.*s,'annotations':[],'logprobs':[]}"
                    : "{'type':'reasoning_text','text':%.*s}",
                is_complete ? (int)part->text.n : 0, bytes_text(&part->text));
}

static void write_item(const response *res, const output_part *part, bool is_complete, bytes *out) {
    const choice *c = &res->choices[0];
    int32_t index = (int32_t)(part - c->output.parts.items);
    bool is_truncated =
        c->finish_reason == CHOICE_LENGTH && index + 1 == (int32_t)c->output.parts.n;
    json_printf(out, "{'id':");
    write_item_id(res, part, out);
    json_printf(out, ",'status':%s,",
                !is_complete   ? "in_progress"
                : is_truncated ? "incomplete"
                               : "completed");
    if (part->kind == PART_CALL) {
        char id[RANDOM_ID_BYTES];
        openai_make_call_id(res, c, index, "call_", id);
        json_printf(out, "'type':'function_call','call_id':%s,'name':%s,'arguments':%.*s}", id,
                    part->name, is_complete ? (int)part->text.n : 0, bytes_text(&part->text));
        return;
    }
    json_printf(out, part->kind == PART_TEXT ? "'type':'message','role':'assistant','content':["
                                             : "'type':'reasoning','summary':[],'content':[");
    if (is_complete) write_content(part, true, out);
    json_printf(out, "]}");
}

/* The request fields that a response echoes, with their default values. */
static void write_echoed_fields(const cJSON *body, bytes *out) {
    static const char *const ECHOED_FIELDS[][2] = {{"instructions", "null"},
                                                   {"max_output_tokens", "null"},
                                                   {"metadata", "{}"},
                                                   {"temperature", "null"},
                                                   {"parallel_tool_calls", "true"},
                                                   {"tool_choice", "\"auto\""},
                                                   {"tools", "[]"},
                                                   {"reasoning", "null"},
                                                   {"top_p", "null"},
                                                   {"text", "{\"format\":{\"type\":\"text\"}}"}};
    for (size_t i = 0; i < COUNT_OF(ECHOED_FIELDS); i++) {
        const cJSON *value = json_get(body, ECHOED_FIELDS[i][0]);
        json_printf(out, ",%s:", ECHOED_FIELDS[i][0]);
        if (value) json_write_value(out, value);
        if (!value) bytes_add(out, ECHOED_FIELDS[i][1]);
    }
}

static void open_response(const response *res, const char *status, bytes *out) {
    json_printf(
        out, "{'id':%s,'object':'response','created_at':%ld,'model':%s,'status':%s,'store':false",
        res->id, res->created, res->model->name, status);
    write_echoed_fields(res->request.body, out);
}

static void write_response(response *res, bytes *out) {
    const choice *c = &res->choices[0];
    bool is_truncated = c->finish_reason == CHOICE_LENGTH;
    open_response(res, is_truncated ? "incomplete" : "completed", out);
    json_printf(out, is_truncated ? ",'incomplete_details':{'reason':'max_output_tokens'}"
                                  : ",'incomplete_details':null");
    json_printf(out, ",'error':null,'output':[");
    for (size_t i = 0; i < c->output.parts.n; i++) {
        json_write_comma(out);
        write_item(res, &c->output.parts.items[i], true, out);
    }
    token_usage u = response_get_usage(res);
    json_printf(out,
                "],'usage':{'input_tokens':%ld,'input_tokens_details':{'cached_tokens':%ld,"
                "'cache_write_tokens':0},'output_tokens':%ld,"
                "'output_tokens_details':{'reasoning_tokens':%ld},'total_tokens':%ld}}",
                u.prompt_token_count, u.cached_token_count, u.output_token_count,
                u.reasoning_token_count, u.prompt_token_count + u.output_token_count);
}

/* The event type is the concatenation of "response.", `subject` and `verb`. */
static void open_event(response *res, const char *subject, const char *verb, bytes *out) {
    bytes_printf(out,
                 "event: response.%s%s\ndata: {\"type\":\"response.%s%s\",\"sequence_number\":%d",
                 subject, verb, subject, verb, ((state *)res->state)->event_count++);
}

static void send_item(response *res, const stream_event *e, bool is_complete, bytes *out) {
    open_event(res, "output_item", is_complete ? ".done" : ".added", out);
    json_printf(out, ",'output_index':%d,'item':", e->part_index);
    write_item(res, e->part, is_complete, out);
    json_printf(out, "}\n\n");
}

static void open_part_event(response *res, const stream_event *e, const char *subject,
                            const char *verb, bytes *out) {
    open_event(res, subject, verb, out);
    json_printf(out, ",'output_index':%d,'item_id':", e->part_index);
    write_item_id(res, e->part, out);
    if (e->part->kind != PART_CALL) json_printf(out, ",'content_index':0");
}

static void send_content(response *res, const stream_event *e, bool is_complete, bytes *out) {
    if (e->part->kind == PART_CALL) return;
    open_part_event(res, e, "content_part", is_complete ? ".done" : ".added", out);
    json_printf(out, ",'part':");
    write_content(e->part, is_complete, out);
    json_printf(out, "}\n\n");
}

static void send_text(response *res, const stream_event *e, bool is_complete, bytes *out) {
    static const char *const SUBJECTS[] = {[PART_REASONING] = "reasoning_text",
                                           [PART_TEXT] = "output_text",
                                           [PART_CALL] = "function_call_arguments"};
    const output_part *part = e->part;
    open_part_event(res, e, SUBJECTS[part->kind], is_complete ? ".done" : ".delta", out);
    if (!is_complete) {
        json_printf(out, ",'delta':%.*s", e->text_bytes, e->text);
    } else if (part->kind == PART_CALL) {
        json_printf(out, ",'name':%s,'arguments':%.*s", part->name, (int)part->text.n,
                    bytes_text(&part->text));
    } else {
        json_printf(out, ",'text':%.*s", (int)part->text.n, bytes_text(&part->text));
    }
    json_printf(out, part->kind == PART_TEXT ? ",'logprobs':[]}\n\n" : "}\n\n");
}

static void send_unfinished(response *res, const char *verb, const api_error *error, bytes *out) {
    open_event(res, "", verb, out);
    json_printf(out, ",'response':");
    open_response(res, error ? "failed" : "in_progress", out);
    if (error)
        json_printf(out, ",'error':{'code':%s,'message':%s}", error->code, error->cause.text);
    json_printf(out, ",'output':[],'usage':null}}\n\n");
}

static void write_event(response *res, const stream_event *e, bytes *out) {
    if (e->kind != EVENT_FLUSH && ((state *)res->state)->event_count == 0) {
        send_unfinished(res, "created", nullptr, out);
        send_unfinished(res, "in_progress", nullptr, out);
    }
    switch (e->kind) {
    case EVENT_OPEN:
        send_item(res, e, false, out);
        send_content(res, e, false, out);
        break;
    case EVENT_DELTA:
        if (e->part) send_text(res, e, false, out);
        break;
    case EVENT_CLOSE:
        send_text(res, e, true, out);
        send_content(res, e, true, out);
        send_item(res, e, true, out);
        break;
    case EVENT_END:
        open_event(res, "",
                   res->choices[0].finish_reason == CHOICE_LENGTH ? "incomplete" : "completed",
                   out);
        json_printf(out, ",'response':");
        write_response(res, out);
        json_printf(out, "}\n\n");
        break;
    case EVENT_KEEP_ALIVE: json_printf(out, ": keep-alive\n\n"); break;
    case EVENT_FAIL: send_unfinished(res, "failed", e->error, out); break;
    default: break;
    }
}

const protocol OPENAI_RESPONSES = {"resp_",        sizeof(state), read_request,
                                   write_response, write_event,   openai_write_error};

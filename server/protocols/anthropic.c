/* /v1/messages */
#include "base/json_printf.h"
#include "server/protocols/openai.h"

/* Claude Code starts its system prompt with a billing header whose `cch` value changes on every
 * request, which would defeat the prefix cache. Overwrites that value with zeros. */
static void normalize_billing_header(char *text) {
    static const char HEADER[] = "x-anthropic-billing-header:", HASH_KEY[] = "cch=";
    char *hash = strncmp(text, HEADER, strlen(HEADER)) ? nullptr : strstr(text, HASH_KEY);
    if (!hash || memchr(text, '\n', (size_t)(hash - text))) return;
    hash += strlen(HASH_KEY);
    memset(hash, '0', strcspn(hash, "; \n"));
}

static bool read_system(conversation *c, const cJSON *system, error_msg *err) {
    if (!system || (cJSON_IsArray(system) && !system->child)) return true;
    cJSON *message = conversation_add_message(c, "system");
    if (!message_add_content(message, "content", system, err)) return error_prefix(err, "system");
    normalize_billing_header(json_get(message, "content")->valuestring);
    return true;
}

static bool read_block(conversation *c, const char *role, const cJSON *block, error_msg *err) {
    const char *type = json_get_text(block, "type");
    if (!type) return error_set(err, "each content block must have a type");
    if (!strcmp(type, "redacted_thinking")) return true;
    if (!strcmp(type, "tool_result")) {
        cJSON *message = conversation_add_message(c, "tool");
        return message_add_content(message, "tool_call_id", json_get(block, "tool_use_id"), err) &&
               message_add_content(message, "content", json_get(block, "content"), err);
    }
    cJSON *message = conversation_get_or_add_message(c, role);
    if (!strcmp(type, "tool_use")) {
        return message_add_tool_call(message, json_get_text(block, "id"),
                                     json_get_text(block, "name"), json_get(block, "input"), err);
    }
    bool is_text = !strcmp(type, "text");
    if (!is_text && strcmp(type, "thinking") != 0) {
        return error_set(err, "content of type %.64s is not supported", type);
    }
    const char *text = json_get_text(block, type);
    if (!text) return error_set(err, "a %s block must have a string as its %s", type, type);
    message_add_text(message, is_text ? "content" : "reasoning_content", text);
    return true;
}

static bool read_message(conversation *c, const cJSON *message, error_msg *err) {
    const char *role = json_get_text(message, "role");
    const cJSON *content = json_get(message, "content");
    if (!role || (strcmp(role, "user") != 0 && strcmp(role, "assistant") != 0 &&
                  strcmp(role, "system") != 0)) {
        return error_set(err, "role must be user, assistant or system");
    }
    c->continues_final_message = !strcmp(role, "assistant");
    if (!content || !cJSON_IsArray(content)) {
        return message_add_content(conversation_get_or_add_message(c, role), "content", content,
                                   err);
    }
    for (const cJSON *block = content->child; block; block = block->next) {
        if (!read_block(c, role, block, err)) return false;
    }
    return true;
}

static bool read_tools(conversation *c, const cJSON *body, error_msg *err) {
    const cJSON *tools = json_get(body, "tools"), *tool_choice = json_get(body, "tool_choice"),
                *tool;
    if (tools && !cJSON_IsArray(tools)) return error_set(err, "tools must be a list");
    cJSON_ArrayForEach (tool, tools) {
        const char *type = json_get_text(tool, "type");
        if (type && strcmp(type, "custom") != 0) continue; /* Skip Anthropic's built-in tools. */
        if (!conversation_add_tool(c, tool, "input_schema", err)) return false;
    }
    if (!tool_choice) return true;
    const char *type = json_get_text(tool_choice, "type");
    if (type && !strcmp(type, "tool")) c->required_tool = json_get_text(tool_choice, "name");
    if (c->required_tool || (type && !strcmp(type, "any"))) {
        c->tool_choice = TOOL_CHOICE_REQUIRED;
    } else if (type && !strcmp(type, "none")) {
        c->tool_choice = TOOL_CHOICE_NONE;
    } else if (!type || strcmp(type, "auto") != 0) {
        return error_set(err,
                         "tool_choice must have the type auto, any, none, or tool with a name");
    }
    return json_read_bool(tool_choice, "disable_parallel_tool_use", &c->has_one_call, err);
}

static bool read_thinking(conversation *c, request *req, error_msg *err) {
    const cJSON *thinking = json_get(req->body, "thinking");
    const char *type = json_get_text(thinking, "type");
    if (thinking && !type) return error_set(err, "thinking must be an object with a type");
    /* In this protocol, thinking is disabled by default. */
    if (thinking || !json_get(c->variables, "enable_thinking")) {
        conversation_set_thinking(c, type && strcmp(type, "disabled") != 0);
    }
    req->has_thinking_budget |= json_get(thinking, "budget_tokens") != nullptr;
    return json_read_int(thinking, "budget_tokens", 0, INT32_MAX, &req->thinking_budget, err);
}

static bool read_prompt(response *res, error_msg *err) {
    request *req = &res->request;
    const cJSON *messages = json_get(req->body, "messages");
    if (!messages || !cJSON_IsArray(messages) || !messages->child) {
        return error_set(err, "messages must be a list of at least one message");
    }
    sampling_options *s = request_add_sampling_options(req, res->model, true);
    conversation c = {};
    bool ok =
        sampling_options_read(s, res->model, req->body, err) &&
        sampling_options_read_stops(s, req->body, "stop_sequences", err) &&
        sampling_options_read_format(s, json_get(req->body, "output_format"), "output_format",
                                     err) &&
        sampling_options_read_format(s, json_get(json_get(req->body, "output_config"), "format"),
                                     "output_config.format", err) &&
        conversation_read_options(&c, req, err) && read_thinking(&c, req, err) &&
        read_tools(&c, req->body, err) && read_system(&c, json_get(req->body, "system"), err);
    int32_t index = 0;
    for (const cJSON *message = messages->child; ok && message; message = message->next, index++) {
        ok = read_message(&c, message, err) || error_prefix(err, "messages[%d]", index);
    }
    ok = ok && conversation_render(&c, req, res->model, "messages", err);
    conversation_free(&c);
    s->choice_count = 1;
    return ok;
}

static bool read_request(response *res, error_msg *err) {
    request *req = &res->request;
    if (!json_get(req->body, "max_tokens")) return error_set(err, "max_tokens is required");
    if (!read_prompt(res, err)) return false;
    req->sends_keep_alive = true;
    /* max_tokens is required, and clients choose it for a much longer context, so clamp it. */
    sampling_options *s = &req->sampling_options.items[0];
    s->clamps_max_tokens = true;
    return json_read_int(req->body, "max_tokens", 1, INT32_MAX, &s->settings.max_tokens, err);
}

/* If `is_complete` is false, writes the empty block of content_block_start. */
static void write_block(const response *res, const output_part *part, int32_t call_index,
                        bool is_complete, bytes *out) {
    int n = is_complete ? (int)part->text.n : 0;
    const char *text = bytes_text(&part->text);
    if (part->kind == PART_TEXT) {
        json_printf(out, "{'type':'text','text':%.*s}", n, text);
    } else if (part->kind == PART_REASONING) {
        json_printf(out, "{'type':'thinking','thinking':%.*s,'signature':''}", n, text);
    } else {
        char id[RANDOM_ID_BYTES];
        openai_make_call_id(res, &res->choices[0], call_index, "toolu_", id);
        json_printf(out, "{'type':'tool_use','id':%s,'name':%s,'input':", id, part->name);
        cJSON *input = request_parse_body(text, (size_t)n, &(error_msg){});
        if (input) json_write_value(out, input);
        json_printf(out, input ? "}" : "{}}"); /* Truncated arguments are written as {}. */
        cJSON_Delete(input);
    }
}

static void write_stop(const choice *c, bytes *out) {
    const char *stop = c->finish_reason == CHOICE_STOP ? c->output.stop : nullptr;
    const char *reason = c->finish_reason == CHOICE_LENGTH       ? "max_tokens"
                         : c->finish_reason == CHOICE_TOOL_CALLS ? "tool_use"
                         : stop                                  ? "stop_sequence"
                                                                 : "end_turn";
    json_printf(out, "'stop_reason':%s,'stop_sequence':%s", reason, stop);
}

static void write_usage(const response *res, bool with_output, bytes *out) {
    token_usage u = response_get_usage(res);
    json_printf(out,
                "'usage':{'input_tokens':%ld,'cache_creation_input_tokens':0,"
                "'cache_read_input_tokens':%ld,'output_tokens':%ld}",
                u.prompt_token_count - u.cached_token_count, u.cached_token_count,
                with_output ? u.output_token_count : 0);
}

static void open_message(const response *res, bytes *out) {
    json_printf(out, "{'id':%s,'type':'message','role':'assistant','model':%s,'content':[", res->id,
                res->model->name);
}

static void write_response(response *res, bytes *out) {
    const choice *c = &res->choices[0];
    open_message(res, out);
    for (int32_t i = 0, call_count = 0; i < (int32_t)c->output.parts.n; i++) {
        const output_part *part = &c->output.parts.items[i];
        json_write_comma(out);
        write_block(res, part, call_count, true, out);
        call_count += part->kind == PART_CALL;
    }
    json_printf(out, "],");
    write_stop(c, out);
    json_printf(out, ",");
    write_usage(res, true, out);
    json_printf(out, "}");
}

static void write_error(const api_error *error, bytes *out) {
    const char *type = error->status == 401   ? "authentication_error"
                       : error->status == 403 ? "permission_error"
                       : error->status == 404 ? "not_found_error"
                       : error->status == 413 ? "request_too_large"
                       : error->status == 429 ? "rate_limit_error"
                       : error->status == 503 ? "overloaded_error"
                       : error->status >= 500 ? "api_error"
                                              : "invalid_request_error";
    json_printf(out, "{'type':'error','error':{'type':%s,'message':%s}}", type, error->cause.text);
}

static void open_event(const char *type, bytes *out) {
    bytes_add(out, "event: ");
    bytes_add(out, type);
    json_printf(out, "\ndata: {'type':%s", type);
}

static void write_delta(const stream_event *e, const char *type, const char *key, bytes *out) {
    open_event("content_block_delta", out);
    json_printf(out, ",'index':%d,'delta':{'type':%s,%s:%.*s}}\n\n", e->part_index, type, key,
                e->text_bytes, e->text_bytes ? e->text : "");
}

static void write_event(response *res, const stream_event *e, bytes *out) {
    static const char *const DELTAS[][2] = {[PART_REASONING] = {"thinking_delta", "thinking"},
                                            [PART_TEXT] = {"text_delta", "text"},
                                            [PART_CALL] = {"input_json_delta", "partial_json"}};
    switch (e->kind) {
    case EVENT_BEGIN:
        open_event("message_start", out);
        json_printf(out, ",'message':");
        open_message(res, out);
        json_printf(out, "],'stop_reason':null,'stop_sequence':null,");
        write_usage(res, false, out);
        json_printf(out, "}}\n\n");
        break;
    case EVENT_OPEN:
        open_event("content_block_start", out);
        json_printf(out, ",'index':%d,'content_block':", e->part_index);
        write_block(res, e->part, e->call_index, false, out);
        json_printf(out, "}\n\n");
        break;
    case EVENT_DELTA:
        if (e->part) write_delta(e, DELTAS[e->part->kind][0], DELTAS[e->part->kind][1], out);
        break;
    case EVENT_CLOSE:
        if (e->part->kind == PART_REASONING) write_delta(e, "signature_delta", "signature", out);
        open_event("content_block_stop", out);
        json_printf(out, ",'index':%d}\n\n", e->part_index);
        break;
    case EVENT_FINISH:
        open_event("message_delta", out);
        json_printf(out, ",'delta':{");
        write_stop(e->choice, out);
        json_printf(out, "},");
        write_usage(res, true, out);
        json_printf(out, "}\n\n");
        break;
    case EVENT_KEEP_ALIVE:
    case EVENT_END:
        open_event(e->kind == EVENT_END ? "message_stop" : "ping", out);
        json_printf(out, "}\n\n");
        break;
    case EVENT_FAIL:
        json_printf(out, "event: error\ndata: ");
        write_error(e->error, out);
        json_printf(out, "\n\n");
        break;
    case EVENT_FLUSH: break;
    }
}

const protocol ANTHROPIC_MESSAGES = {"msg_",         0,           read_request,
                                     write_response, write_event, write_error};

static bool read_count_tokens_request(response *res, error_msg *err) {
    res->request.is_stream = false;
    return read_prompt(res, err);
}

static void write_count_tokens_response(response *res, bytes *out) {
    json_printf(out, "{'input_tokens':%ld}", response_get_usage(res).prompt_token_count);
}

const protocol ANTHROPIC_COUNT_TOKENS = {
    "", 0, read_count_tokens_request, write_count_tokens_response, nullptr, write_error};

#include "server/conversation.h"

void conversation_free(conversation *c) {
    cJSON_Delete(c->messages);
    cJSON_Delete(c->tools);
    cJSON_Delete(c->variables);
}

static void set_member(cJSON *object, const char *key, cJSON *value) {
    if (cJSON_GetObjectItemCaseSensitive(object, key)) {
        cJSON_ReplaceItemInObjectCaseSensitive(object, key, value);
    } else {
        cJSON_AddItemToObject(object, key, value);
    }
}

static cJSON *add_object(cJSON **list) {
    if (!*list) *list = cJSON_CreateArray();
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(*list, object);
    return object;
}

static const char *get_template_role(const char *role) {
    return strcmp(role, "developer") == 0 ? "system" : role;
}

cJSON *conversation_add_message(conversation *c, const char *role) {
    cJSON *message = add_object(&c->messages);
    cJSON_AddStringToObject(message, "role", get_template_role(role));
    cJSON_AddStringToObject(message, "content", "");
    return message;
}

static cJSON *get_last_message_with_role(const conversation *c, const char *role) {
    cJSON *last = c->messages && c->messages->child ? c->messages->child->prev : nullptr;
    return last && !strcmp(json_get_text(last, "role"), get_template_role(role)) ? last : nullptr;
}

cJSON *conversation_get_or_add_message(conversation *c, const char *role) {
    cJSON *last = get_last_message_with_role(c, role);
    return last ? last : conversation_add_message(c, role);
}

void message_add_text(cJSON *message, const char *key, const char *text) {
    if (!*text) return;
    cJSON *member = cJSON_GetObjectItemCaseSensitive(message, key);
    if (!member) member = cJSON_AddStringToObject(message, key, "");
    /* Append in place, with the length cached in valueint: a turn may consist of very many items.
     */
    size_t old_length = (size_t)member->valueint, separator_length = old_length ? 2 : 0,
           n = strlen(text);
    member->valuestring = mem_resize(member->valuestring, old_length + separator_length + n + 1, 1);
    memcpy(member->valuestring + old_length, "\n\n", separator_length);
    memcpy(member->valuestring + old_length + separator_length, text, n + 1);
    member->valueint = (int)(old_length + separator_length + n);
}

static bool join_parts(const cJSON *parts, bytes *text, error_msg *err) {
    for (const cJSON *part = parts->child; part; part = part->next) {
        const char *type = json_get_text(part, "type");
        if (!type) return error_set(err, "each part of content must have a type");
        size_t n = strlen(type); /* text, input_text, output_text, reasoning_text, ... */
        bool is_refusal = !strcmp(type, "refusal");
        if (!is_refusal && (n < 4 || strcmp(type + n - 4, "text") != 0)) {
            return error_set(err, "content of type %.64s is not supported, only text", type);
        }
        const char *piece = json_get_text(part, is_refusal ? "refusal" : "text");
        if (!piece) return error_set(err, "a text part of content must have a string as its text");
        if (part != parts->child) bytes_add(text, "\n");
        bytes_add(text, piece);
    }
    return true;
}

bool message_add_content(cJSON *message, const char *key, const cJSON *content, error_msg *err) {
    if (!content) return true;
    if (cJSON_IsString(content)) {
        message_add_text(message, key, content->valuestring);
        return true;
    }
    if (!cJSON_IsArray(content))
        return error_set(err, "content must be a string or a list of parts");
    bytes text = {};
    bool ok = join_parts(content, &text, err);
    message_add_text(message, key, bytes_text(&text));
    bytes_free(&text);
    return ok;
}

/* A tool call truncated by max_tokens is sent back as a string that is not valid JSON. It is passed
 * through unchanged, because rejecting it would fail every later request of that conversation. */
static cJSON *parse_arguments(const cJSON *arguments) {
    const char *text = cJSON_GetStringValue(arguments);
    if (!arguments || (text && !*text)) return cJSON_CreateObject();
    cJSON *parsed = text ? request_parse_body(text, strlen(text), &(error_msg){}) : nullptr;
    return parsed ? parsed : cJSON_Duplicate(arguments, true);
}

bool message_add_tool_call(cJSON *message, const char *id, const char *name, const cJSON *arguments,
                           error_msg *err) {
    if (!name) return error_set(err, "a tool call must have a name");
    if (arguments && !cJSON_IsString(arguments) && !cJSON_IsObject(arguments)) {
        return error_set(err, "a tool call's arguments must be a JSON object");
    }
    cJSON *calls = cJSON_GetObjectItemCaseSensitive(message, "tool_calls");
    if (!calls) calls = cJSON_AddArrayToObject(message, "tool_calls");
    cJSON *call = add_object(&calls);
    if (id) cJSON_AddStringToObject(call, "id", id);
    cJSON_AddStringToObject(call, "type", "function");
    cJSON *function = cJSON_AddObjectToObject(call, "function");
    cJSON_AddStringToObject(function, "name", name);
    cJSON_AddItemToObject(function, "arguments", parse_arguments(arguments));
    return true;
}

bool conversation_add_tool(conversation *c, const cJSON *tool, const char *schema_key,
                           error_msg *err) {
    const char *name = json_get_text(tool, "name");
    const cJSON *schema = json_get(tool, schema_key);
    if (!name || !*name) return error_set(err, "tools must each have a name");
    if (schema && !cJSON_IsObject(schema)) {
        return error_set(err, "tools: the %s of %.64s must be an object", schema_key, name);
    }
    if (cJSON_GetArraySize(c->tools) == CONVERSATION_MAX_TOOLS) {
        return error_set(err, "tools must have at most %d entries", CONVERSATION_MAX_TOOLS);
    }
    c->has_non_strict_tool |= !cJSON_IsTrue(json_get(tool, "strict"));
    cJSON *entry = add_object(&c->tools);
    cJSON_AddStringToObject(entry, "type", "function");
    cJSON *function = cJSON_AddObjectToObject(entry, "function");
    /* Preserve the client's member order, which the template renders. Other members are omitted
     * from the prompt. */
    for (const cJSON *member = tool->child; member; member = member->next) {
        const char *key = member == schema ? "parameters" : member->string;
        bool is_rendered = member == schema || !strcmp(key, "name") || !strcmp(key, "description");
        if (is_rendered && !cJSON_IsNull(member)) {
            set_member(function, key, cJSON_Duplicate(member, true));
        }
    }
    return true;
}

void conversation_set_thinking(conversation *c, bool is_enabled) {
    if (!c->variables) c->variables = cJSON_CreateObject();
    set_member(c->variables, "enable_thinking", cJSON_CreateBool(is_enabled));
}

bool conversation_read_options(conversation *c, request *req, error_msg *err) {
    const cJSON *body = req->body, *variables = json_get(body, "chat_template_kwargs");
    if (variables && !cJSON_IsObject(variables)) {
        return error_set(err, "chat_template_kwargs must be an object");
    }
    c->variables = cJSON_Duplicate(variables, true);
    const char *effort = json_get_text(json_get(body, "reasoning"), "effort");
    bool enables_thinking = true, separates_reasoning = true;
    int32_t budget = -1;
    if (!json_read_text(body, "reasoning_effort", &effort, err) ||
        !json_read_bool(body, "enable_thinking", &enables_thinking, err) ||
        !json_read_bool(body, "separate_reasoning", &separates_reasoning, err) ||
        !json_read_int(variables, "thinking_budget", -1, INT32_MAX, &budget, err) ||
        !json_read_int(body, "thinking_budget", -1, INT32_MAX, &budget, err) ||
        !json_read_int(body, "thinking_token_budget", -1, INT32_MAX, &budget, err)) {
        return false;
    }
    if ((effort || json_get(body, "enable_thinking")) && !json_get(variables, "enable_thinking")) {
        conversation_set_thinking(c, enables_thinking && !(effort && !strcmp(effort, "none")));
    }
    req->inlines_reasoning = !separates_reasoning;
    req->has_thinking_budget = budget >= 0;
    req->thinking_budget = budget;
    return true;
}

static bool validate_tool_choice(const conversation *c, error_msg *err) {
    if (c->tool_choice == TOOL_CHOICE_REQUIRED && !c->tools)
        return error_set(err, "tool_choice requires a non-empty tools list");
    if (c->required_tool && !tool_find_function(c->tools, c->required_tool)) {
        return error_set(err, "tool_choice names %.64s, which is not among the tools",
                         c->required_tool);
    }
    return true;
}

/* Llama's templates accept only one tool call per message. */
static void split_parallel_tool_calls(conversation *c) {
    cJSON *original = c->messages;
    c->messages = cJSON_CreateArray();
    while (original->child) {
        cJSON *message = cJSON_DetachItemViaPointer(original, original->child);
        cJSON_AddItemToArray(c->messages, message);
        cJSON *calls = cJSON_GetObjectItemCaseSensitive(message, "tool_calls");
        while (calls && calls->child->next) {
            cJSON_AddItemToArray(
                cJSON_AddArrayToObject(conversation_add_message(c, "assistant"), "tool_calls"),
                cJSON_DetachItemViaPointer(calls, calls->child->next));
        }
    }
    cJSON_Delete(original);
}

/* Coding agents send system messages in mid-conversation, which some templates reject. Changes
 * their role to `user`, and returns whether there were any. */
static bool convert_late_system_messages(conversation *c) {
    bool has_any = false;
    for (cJSON *message = c->messages->child->next; message; message = message->next) {
        if (strcmp(json_get_text(message, "role"), "system") != 0) continue;
        set_member(message, "role", cJSON_CreateString("user"));
        has_any = true;
    }
    return has_any;
}

static bool apply_template(conversation *c, const request *req, const served_model *model,
                           bytes *text, int_vec *ids, error_msg *err) {
    if (tool_call_detect_format(model_text_get_template_source(model->text)) == TOOLS_LLAMA)
        split_parallel_tool_calls(c);
    bool adds_generation_prompt = true;
    if (!json_read_bool(req->body, "add_generation_prompt", &adds_generation_prompt, err))
        return false;
    chat_input input = {c->messages, req->tools, c->variables,
                        adds_generation_prompt || c->continues_final_message};
    if (model_text_encode_chat(model->text, &input, text, ids, err)) return true;
    bytes_truncate(text, 0);
    ids->n = 0;
    return convert_late_system_messages(c) &&
           model_text_encode_chat(model->text, &input, text, ids, err);
}

bool conversation_render(conversation *c, request *req, const served_model *model,
                         const char *field, error_msg *err) {
    cJSON *partial_message =
        c->continues_final_message ? get_last_message_with_role(c, "assistant") : nullptr;
    if (!c->messages || c->messages->child == partial_message) {
        return error_set(err, "%s must contain at least one message to respond to", field);
    }
    if (!validate_tool_choice(c, err)) return false;
    if (partial_message) {
        cJSON_DetachItemViaPointer(c->messages, partial_message);
        conversation_set_thinking(c, false);
    }
    const char *source = model_text_get_template_source(model->text);
    if (c->tools && c->tool_choice != TOOL_CHOICE_NONE) {
        req->tools = c->tools;
        c->tools = nullptr;
        req->tool_format = tool_call_detect_format(source);
        req->has_one_call = c->has_one_call || c->required_tool;
        req->requires_call = c->tool_choice == TOOL_CHOICE_REQUIRED;
        req->required_tool = c->required_tool;
        req->has_strict_tools = !c->has_non_strict_tool && req->tool_format != TOOLS_LLAMA;
    }
    const char *response_prefix = partial_message ? json_get_text(partial_message, "content") : "";
    int_vec *ids = &request_add_prompt(req)->ids;
    bytes text = {};
    bool ok = apply_template(c, req, model, &text, ids, err) &&
              tokenizer_encode(model->text->tokenizer, response_prefix, strlen(response_prefix), 0,
                               ids, err);
    bytes_add(&text, response_prefix);
    req->thinking = output_detect_thinking_mode(source, &text);
    bytes_free(&text);
    cJSON_Delete(partial_message);
    return ok || error_prefix(err, "%s", field);
}

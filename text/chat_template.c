#include "text/chat_template.h"

#include "base/log.h"
#include "text/jinja/jinja.h"

typedef struct {
    char *source;
    jinja_template *parsed; /* nullptr if parsing failed; see `parse_error` */
    error_msg parse_error;
} named_template;

struct chat_template {
    named_template default_template, tool_use; /* tool_use.source may be nullptr */
    cJSON *tokens;
};

static void parse_template(named_template *t, const char *source) {
    if (!source) return;
    t->source = mem_strdup(source);
    t->parsed = jinja_parse(source, strlen(source), &t->parse_error);
    if (!t->parsed) log_info("chat requests will fail: chat template: %s", t->parse_error.text);
}

static const char *find_source(const cJSON *templates, const char *requested_name) {
    const cJSON *item;
    cJSON_ArrayForEach (item, templates) {
        const char *name = json_get_text(item, "name");
        if (name && strcmp(name, requested_name) == 0) return json_get_text(item, "template");
    }
    return nullptr;
}

chat_template *chat_template_create(const cJSON *templates, const cJSON *tokens) {
    const char *source = cJSON_GetStringValue(templates);
    if (!source) source = find_source(templates, "default");
    if (!source) return nullptr;
    chat_template *chat = mem_alloc(1, sizeof *chat);
    parse_template(&chat->default_template, source);
    parse_template(&chat->tool_use, find_source(templates, "tool_use"));
    chat->tokens = cJSON_Duplicate(tokens, true);
    return chat;
}

void chat_template_destroy(chat_template *chat) {
    if (!chat) return;
    jinja_destroy(chat->default_template.parsed);
    jinja_destroy(chat->tool_use.parsed);
    free(chat->default_template.source);
    free(chat->tool_use.source);
    cJSON_Delete(chat->tokens);
    free(chat);
}

static const named_template *select_template(const chat_template *chat, bool has_tools) {
    return has_tools && chat->tool_use.source ? &chat->tool_use : &chat->default_template;
}

const char *chat_template_get_source(const chat_template *chat) {
    return select_template(chat, true)->source;
}

static void add_reference(cJSON *object, const char *key, const cJSON *item) {
    if (!item || !cJSON_AddItemReferenceToObject(object, key, (cJSON *)item)) {
        cJSON_AddNullToObject(object, key);
    }
}

/* As in transformers: drops null members, and sets both `thinking` and `reasoning_content`. */
static void add_message(cJSON *messages, const cJSON *message) {
    if (!cJSON_IsObject(message)) {
        cJSON_AddItemReferenceToArray(messages, (cJSON *)message);
        return;
    }
    const cJSON *reasoning = json_get(message, "reasoning_content"), *member;
    if (!reasoning) reasoning = json_get(message, "thinking");
    if (!reasoning) reasoning = json_get(message, "reasoning");
    cJSON *copy = cJSON_CreateObject();
    if (reasoning) add_reference(copy, "thinking", reasoning);
    cJSON_ArrayForEach (member, message) {
        if (!cJSON_IsNull(member)) add_reference(copy, member->string, member);
    }
    if (reasoning) add_reference(copy, "reasoning_content", reasoning);
    cJSON_AddItemToArray(messages, copy);
}

/* If a key occurs more than once, the template sees the last value. */
static cJSON *create_variables(const chat_input *input) {
    cJSON *variables = cJSON_CreateObject();
    const cJSON *item;
    add_reference(variables, "documents", nullptr);
    if (cJSON_IsObject(input->variables)) {
        cJSON_ArrayForEach (item, input->variables) add_reference(variables, item->string, item);
    }
    add_reference(variables, "tools", input->tools);
    cJSON_AddBoolToObject(variables, "add_generation_prompt", input->add_generation_prompt);
    cJSON *messages = cJSON_AddArrayToObject(variables, "messages");
    cJSON_ArrayForEach (item, input->messages) add_message(messages, item);
    return variables;
}

bool chat_template_encode(const chat_template *chat, const tokenizer *t, const chat_input *input,
                          bytes *prompt, int_vec *ids, error_msg *err) {
    /* Some templates build a special token as '<|' + role + '|>', so these strings are trusted. */
    static const char *const ROLES[] = {"system",    "developer", "user",
                                        "assistant", "tool",      nullptr};
    const named_template *selected =
        select_template(chat, input->tools && !cJSON_IsNull(input->tools));
    if (!selected->parsed)
        return error_set(err, "chat template: %.900s", selected->parse_error.text);
    cJSON *input_variables = create_variables(input);
    jinja_variables variables = {
        .trusted = chat->tokens, .input = input_variables, .trusted_strings = ROLES};
    bytes from_input = {};
    size_t start = prompt->n;
    bool ok = jinja_render(selected->parsed, &variables, prompt, &from_input, err) ||
              error_prefix(err, "chat template");
    ok = ok && tokenizer_encode_mixed(t, prompt->data + start, prompt->n - start, from_input.data,
                                      ids, err);
    bytes_free(&from_input);
    cJSON_Delete(input_variables);
    return ok;
}

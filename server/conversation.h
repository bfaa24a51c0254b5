/* conversation.h: messages and tools in the format that chat templates expect. Each chat protocol
 * builds a conversation from its own JSON, and renders it into the request's prompt. */
#pragma once
#include "server/request.h"

constexpr int CONVERSATION_MAX_TOOLS = 1024;

typedef enum { TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED } tool_choice_mode;

/* Zero-initialize before use. */
typedef struct {
    cJSON *messages, *tools, *variables; /* owned; nullptr while empty */
    tool_choice_mode tool_choice;
    const char *required_tool; /* with TOOL_CHOICE_REQUIRED; nullptr for any */
    bool has_one_call;
    bool continues_final_message; /* the last message is a prefix of the response */
    bool has_non_strict_tool;     /* at least one tool is not marked `strict` */
} conversation;

void conversation_free(conversation *c);

/* Adds a message with empty content. The role `developer` becomes `system`. */
cJSON *conversation_add_message(conversation *c, const char *role);
/* Returns the last message if it has `role`, and otherwise adds one. For protocols that split a
 * turn into several items. */
cJSON *conversation_get_or_add_message(conversation *c, const char *role);
/* Appends `text` to the message's `key`, separated by a blank line from any existing text. */
void message_add_text(cJSON *message, const char *key, const char *text);
/* Like message_add_text, for a JSON `content`: null, a string, or a list of text parts. */
bool message_add_content(cJSON *message, const char *key, const cJSON *content, error_msg *err);
/* `arguments` is a JSON object, or a string that encodes one. */
bool message_add_tool_call(cJSON *message, const char *id, const char *name, const cJSON *arguments,
                           error_msg *err);

/* Adds a tool given as {name, description, `schema_key`}. */
bool conversation_add_tool(conversation *c, const cJSON *tool, const char *schema_key,
                           error_msg *err);
void conversation_set_thinking(conversation *c, bool is_enabled);
/* Reads the options common to all chat protocols: chat_template_kwargs and the thinking options. */
bool conversation_read_options(conversation *c, request *req, error_msg *err);

/* Renders the chat template into the request's single prompt, and configures output parsing.
 * `field` is the protocol's name for the message list, used in error messages. */
bool conversation_render(conversation *c, request *req, const served_model *model,
                         const char *field, error_msg *err);

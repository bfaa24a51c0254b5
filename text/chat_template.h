/* chat_template.h: a checkpoint's chat templates and the special-token variables that they use. */
#pragma once
#include "text/tokenizer/tokenizer.h"

typedef struct chat_template chat_template;

/* `templates` is a source string, or a list of {name, template} of which "default" and "tool_use"
 * are used. Returns nullptr if there is no default template. `tokens` maps names such as bos_token
 * to their text; it is copied. A parse error is logged and returned by each chat_template_encode
 * call, so raw prompts still work. */
chat_template *chat_template_create(const cJSON *templates, const cJSON *tokens);
void chat_template_destroy(chat_template *chat); /* Accepts nullptr. */

/* The source of the template that renders requests with tools. */
const char *chat_template_get_source(const chat_template *chat);

typedef struct {
    const cJSON *messages;
    const cJSON *tools;     /* may be nullptr */
    const cJSON *variables; /* an object of extra template variables; may be nullptr */
    bool add_generation_prompt;
} chat_input;

/* Appends the prompt, as transformers renders it, to *prompt, and its tokens to *ids. Only the
 * template itself can emit a `special` token: the same characters in `input` are encoded as plain
 * text. If the template raises an exception, fails with its message. */
bool chat_template_encode(const chat_template *chat, const tokenizer *t, const chat_input *input,
                          bytes *prompt, int_vec *ids, error_msg *err);

/* prompts.h: the conversations that a benchmark sends. */
#pragma once
#include "base/json.h"
#include "text/model_text.h"

constexpr size_t PROMPT_FILE_MAX_BYTES = 1 << 30;

/* Either a chat or, if `messages` is nullptr, token ids. */
typedef struct {
    cJSON *messages;   /* of the first turn */
    cJSON *follow_ups; /* strings: further user turns, each sent after the reply; may be nullptr */
    int_vec ids;
} prompt;

typedef VEC(prompt) prompt_vec;

prompt prompt_from_text(const char *text);
int32_t prompt_get_turn_count(const prompt *p);
void prompt_add_message(cJSON *messages, const char *role, const char *content);
/* Appends the token ids of `messages`, rendered with the chat template. Without a template, the
 * contents are joined with newlines. */
bool prompt_encode(const model_text *text, const cJSON *messages, bool thinking, int_vec *ids,
                   error_msg *err);
/* Returns `token_count` random non-special tokens. Different seeds give independent prompts. */
prompt prompt_create_random(const tokenizer *t, int32_t token_count, uint64_t seed);
void prompts_free(prompt_vec *prompts);

/* The functions below append at least one prompt, or fail. Errors name the file and the line. */

/* Reads JSON Lines, a JSON array, or text with one prompt per line, optionally gzipped. */
bool prompts_read_file(const char *path, prompt_vec *out, error_msg *err);
void prompts_add_builtin(prompt_vec *out);
void prompts_add_demo(prompt_vec *out); /* From the demo pair's training templates. */

/* Whether `name` is a public dataset, such as gsm8k. */
bool prompts_is_public(const char *name);
/* Returns the path of the dataset's cache file. The caller frees it. */
char *prompts_get_cache_path(const char *name);
/* Downloads the dataset unless it is cached. The prompt templates and order match the DFlash
 * authors' benchmark. */
bool prompts_read_public(const char *name, prompt_vec *out, error_msg *err);

/* Calls `parse_row` for each row of a file: a JSON value, or a line of text as a JSON string. */
typedef bool row_parser(const cJSON *row, const void *context, prompt_vec *out, error_msg *err);
bool prompts_read_rows(const char *path, row_parser *parse_row, const void *context,
                       prompt_vec *out, error_msg *err);
/* The row_parser for user-supplied files. */
bool prompts_parse_row(const cJSON *row, const void *unused, prompt_vec *out, error_msg *err);

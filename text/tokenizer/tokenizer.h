/* tokenizer.h: a byte-level BPE tokenizer. Immutable after loading, so thread-safe. */
#pragma once
#include "base/json.h"
#include "base/mem.h"

typedef struct tokenizer tokenizer;

/* Reads a tokenizer.json. An unsupported model, normalizer or pre-tokenizer is an error that
 * names it. `config` is the tokenizer_config.json, which may list more added tokens, or nullptr. */
tokenizer *tokenizer_load(const char *path, const cJSON *config, error_msg *err);
tokenizer *tokenizer_parse(const bytes *json, const cJSON *config, error_msg *err);
/* `metadata` holds the GGUF key-value pairs. */
tokenizer *tokenizer_create_from_gguf(const cJSON *metadata, error_msg *err);
void tokenizer_destroy(tokenizer *t); /* Accepts nullptr. */

typedef enum {
    TOKENIZE_PARSE_SPECIAL = 1, /* the text of a `special` token becomes that token */
    TOKENIZE_ADD_SPECIAL = 2,   /* apply the post-processor, which may add BOS */
} tokenize_flags;

/* Appends the token ids of UTF-8 `text` to *ids. `flags` is a bitwise OR of tokenize_flags. */
bool tokenizer_encode(const tokenizer *t, const char *text, size_t n, int flags, int_vec *ids,
                      error_msg *err);
/* Like TOKENIZE_PARSE_SPECIAL, but no special token may cover a byte i where is_plain[i] is 1. */
bool tokenizer_encode_mixed(const tokenizer *t, const char *text, size_t n, const char *is_plain,
                            int_vec *ids, error_msg *err);

/* The model's embedding table may have more rows than this. */
int32_t tokenizer_get_vocab_size(const tokenizer *t);
/* A token's raw bytes, which may be a partial UTF-8 character; empty for an unknown `id`. */
const char *tokenizer_get_piece(const tokenizer *t, int32_t id, size_t *n);
bool tokenizer_is_special(const tokenizer *t, int32_t id);
/* The id of the token whose bytes equal `piece`, or -1. */
int32_t tokenizer_find_token(const tokenizer *t, const char *piece);

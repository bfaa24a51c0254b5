/* tokenizer_internal.h: the tokenizer's representation, for the loaders. Zero-initialize it, add
 * the vocabulary and then the added tokens, call tokenizer_build_index, and add the merges. */
#pragma once
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/tokenizer/bpe.h"

constexpr int TOKENIZER_MAX_SPLITS = 8;
#define GPT2_SPLIT                                                                                 \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

typedef struct {
    span text;
    int32_t id;
    bool special, single_word, lstrip, rstrip, normalized;
} added_token;

typedef struct {
    VEC(added_token) tokens;  /* sorted by text */
    bool has_first_byte[256]; /* some token starts with this byte */
} added_token_set;

typedef struct tokenizer tokenizer;
struct tokenizer {
    bpe bpe;
    bool nfc;
    added_token_set raw, normalized;          /* matched before and after normalization */
    pcre2_code *splits[TOKENIZER_MAX_SPLITS]; /* each splits the output of the previous one */
    int32_t split_count;
    int_vec prefix, suffix; /* the ids that TOKENIZE_ADD_SPECIAL adds */
};

/* Set t->nfc first. The text is copied. */
bool tokenizer_add_token(tokenizer *t, added_token token, error_msg *err);
/* `pattern` uses the regex syntax of `tokenizers`. Both the matches and the text between them
 * become words (the Isolated behavior). */
bool tokenizer_add_split(tokenizer *t, const char *pattern, error_msg *err);
void tokenizer_build_index(tokenizer *t);

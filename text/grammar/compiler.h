/* compiler.h: state and helpers for compiling a schema to an expression. The expression is sound
 * but not complete: every string that it matches is valid, but properties must follow the schema's
 * order, and whitespace and digit counts are bounded. Errors longjmp through compiler_fail or
 * pool_fail. */
#pragma once
#include "base/json.h"
#include "text/grammar/expr.h"

/* A hash table from byte strings to pointers. Zero-initialized means empty. */
typedef struct {
    struct hash_table_entry **buckets;
    size_t n, bucket_count;
} hash_table;

/* How the characters of a string value are encoded. */
typedef enum {
    ENCODING_JSON, /* quoted, with only the mandatory escapes */
    ENCODING_RAW,  /* verbatim: the value of an XML parameter */
} string_encoding;

typedef struct {
    expr_pool *pool;
    VEC(void *) allocations;
    const cJSON *document;      /* the root for resolving $ref */
    const char *error_location; /* the current property or tool, for error messages */
    hash_table schemas, values, refs, discriminators; /* memoization tables */
    int32_t depth;
    expr whitespace;    /* optional whitespace between JSON tokens */
    expr any_char[2];   /* indexed by string_encoding */
    expr any_json_char; /* any_char[ENCODING_JSON] plus the optional escapes */
    expr tag_guard;     /* any text without a tag that would end a raw string */
} compiler;

/* compiler.c */
void compiler_free(compiler *c);
[[gnu::format(printf, 2, 3), noreturn]] void compiler_fail(compiler *c, const char *format, ...);
MEM_NEVER_NULL void *compiler_alloc(compiler *c, size_t count, size_t item_bytes); /* Zeroed. */
void compiler_enter(compiler *c); /* Increments c->depth; the caller decrements it. */
/* Returns a pointer to the value for `key`, which is nullptr if newly inserted. Copies `key`. */
void **hash_table_find_or_insert(compiler *c, hash_table *t, const void *key, size_t n);

/* characters.c */
constexpr int MAX_CODE_POINT = 0x10ffff;
void characters_init(compiler *c);
/* Matches one code point in [low, high]. */
expr characters_compile_range(compiler *c, int32_t low, int32_t high, string_encoding encoding);
expr characters_compile_text(compiler *c, const char *text,
                             string_encoding encoding); /* Unquoted. */
expr string_add_delimiters(compiler *c, expr characters, string_encoding encoding);
expr string_compile_literal(compiler *c, const char *text, string_encoding encoding);

/* regex.c: matches the strings that contain a match of the ECMAScript `pattern`. The result also
 * matches malformed byte sequences: intersect it with well-formed characters. */
expr regex_compile(compiler *c, const char *pattern, string_encoding encoding);
/* formats.c: the regex for `format`; "" if it does not constrain the text; nullptr if unknown. */
const char *format_get_pattern(const char *format);

/* numbers.c: intersect bounds and multiples with the result of number_compile_syntax. */
expr number_compile_syntax(compiler *c, bool is_integer, bool is_constrained);
expr number_compile_bound(compiler *c, const cJSON *bound, bool is_maximum, bool is_exclusive);
expr number_compile_multiple(compiler *c, const cJSON *divisor);
expr number_compile_literal(compiler *c, const cJSON *number); /* Needs no intersection. */

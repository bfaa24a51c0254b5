/* value.h: template values with Python semantics, and the context that owns their memory. All
 * memory comes from an arena and is freed at once. Any function that takes a context may longjmp
 * through jinja_fail to jinja_parse or jinja_render. */
#pragma once
#include <setjmp.h>

#include "base/mem.h"
#include "text/jinja/jinja.h"

typedef struct {
    VEC(void *) blocks;
    char *free_block;
    size_t free_bytes;
    int64_t remaining_bytes, remaining_work;
    int32_t depth, line;
    error_msg *err;
    jmp_buf on_failure;
} jinja_context;

constexpr int STEP_WORK = 16; /* Work units per step; one unit is one character. */

[[gnu::format(printf, 2, 3), noreturn]] void jinja_fail(jinja_context *c, const char *format, ...);
/* Returns uninitialized arena memory. */
MEM_NEVER_NULL void *jinja_alloc(jinja_context *c, size_t count, size_t item_bytes);
#define JINJA_NEW(c, type, ...)                                                                    \
    ((type *)memcpy(jinja_alloc(c, 1, sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
void jinja_charge_work(jinja_context *c, size_t work);
/* Charges one step and increments c->depth; the caller decrements it. */
void jinja_enter(jinja_context *c);
void jinja_context_free(jinja_context *c);

/* A code point plus a taint flag, RUNE_FROM_INPUT, which every operation propagates. */
typedef uint32_t rune;
constexpr uint32_t RUNE_FROM_INPUT = 0x80000000u;
#define RUNE_CODE_POINT(r) ((int32_t)((r) & 0x1fffff))

typedef enum {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
    VALUE_SPARE_CAPACITY, /* internal marker: see struct value */
} value_kind;

typedef enum {
    SUBTYPE_PLAIN,
    SUBTYPE_TUPLE,
    SUBTYPE_GENERATOR, /* a list that is truthy even when empty */
    SUBTYPE_MARKUP,    /* a string from `safe`: + escapes the other operand */
} value_subtype;

/* Strings and lists are immutable, but appending is amortized O(1): the slot after the last item
 * holds the spare capacity of the buffer, until the first append claims it. */
typedef struct value value;
struct value {
    uint8_t kind, subtype;
    uint32_t n; /* runes or items; a loop's length */
    union {
        int64_t integer; /* bool, int; a loop's index */
        double real;
        rune *runes;
        value *items;
        struct dict *dict; /* dict, namespace */
        const struct node *macro;
        const struct builtin *builtin;
    };
    union {
        /* undefined: the missing name; builtin: the receiver; loop: the items */
        const value *subject;
        struct scope *scope; /* macro */
        const char *digits;  /* float: the source text of an integer that overflows int64_t */
    };
};

typedef struct dict {
    value keys, values; /* lists, in insertion order */
    uint32_t *slots;    /* a hash index; nullptr up to MAX_UNINDEXED_KEYS keys */
    uint32_t mask;
} dict;

constexpr value UNDEFINED = {.kind = VALUE_UNDEFINED};
constexpr value NONE = {.kind = VALUE_NONE};
constexpr value EMPTY_STRING = {.kind = VALUE_STRING};
constexpr value EMPTY_LIST = {.kind = VALUE_LIST};
#define BOOL_VALUE(x) ((value){.kind = VALUE_BOOL, .integer = (x) ? 1 : 0})
#define INT_VALUE(x) ((value){.kind = VALUE_INT, .integer = (x)})
#define FLOAT_VALUE(x) ((value){.kind = VALUE_FLOAT, .real = (x)})

static inline bool value_is_integer(value v) {
    return v.kind == VALUE_BOOL || v.kind == VALUE_INT;
}
static inline bool value_is_number(value v) {
    return value_is_integer(v) || v.kind == VALUE_FLOAT;
}
static inline bool value_is_present(value v) {
    return v.kind != VALUE_UNDEFINED && v.kind != VALUE_NONE;
}

void string_append(jinja_context *c, value *s, value tail);
void string_push(jinja_context *c, value *s, rune r);
/* Appends UTF-8, with `taint_flag` set on each rune. */
void string_append_utf8(jinja_context *c, value *s, const char *text, size_t n, rune taint_flag);
value string_create(jinja_context *c, const char *text);
value string_slice(value s, size_t start, size_t end);
/* A copy without spare capacity, which threads can share. */
value string_freeze(jinja_context *c, value s);
bool string_equals(value s, const char *ascii);
bool string_matches_at(jinja_context *c, value s, size_t at, value part);
int64_t string_find(jinja_context *c, value s, value part, size_t from); /* Or -1. */
const char *string_to_utf8(jinja_context *c, value s);
bool rune_is_space(rune r);

void list_push(jinja_context *c, value *list, value item);
value list_create_pair(jinja_context *c, value first, value second); /* A tuple. */

value dict_create(jinja_context *c);
const value *dict_find(jinja_context *c, value d, value key); /* Or nullptr. */
void dict_set(jinja_context *c, value d, value key, value item);
void dict_clear(value d); /* `d` must not be visible to template code. */
value dict_get_pairs(jinja_context *c, value d);

/* Fails with "<action> <type of v>" or, if `v` is undefined, with the name of the missing
 * variable. */
[[noreturn]] void value_fail_type(jinja_context *c, const char *action, value v);
bool value_is_truthy(value v);
bool value_equal(jinja_context *c, value a, value b);
int value_compare(jinja_context *c, value a, value b);
/* These fail if `v` has another type. */
int64_t value_as_integer(jinja_context *c, value v);
double value_as_float(jinja_context *c, value v);
value value_as_string(jinja_context *c, value v);
/* The items that iterating over `v` yields, as a list. */
value value_to_list(jinja_context *c, value v);

/* print.c */
value value_to_str(jinja_context *c, value v);
value value_to_repr(jinja_context *c, value v);
/* HTML-escapes `v` unless it is already markup. */
value value_escape_html(jinja_context *c, value v);
typedef struct {
    value indent; /* a string, or undefined for single-line output */
    value item_separator, key_separator;
    bool ensure_ascii, sort_keys;
} json_style;
value value_to_json(jinja_context *c, value v, const json_style *style);

/* operators.c */
typedef enum {
    OP_EQ,
    OP_NE,
    OP_LT,
    OP_LE,
    OP_GT,
    OP_GE,
    OP_IN,
    OP_NOT_IN,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCAT,
} value_operator;
value value_apply_operator(jinja_context *c, value_operator op, value a, value b);
value value_get_item(jinja_context *c, value v, value key);       /* v[key] */
value value_get_attribute(jinja_context *c, value v, value name); /* v.name */
value value_slice(jinja_context *c, value v, value start, value stop, value step);
/* Returns `items` stable-sorted by `keys`, a list of the same length. */
value list_sort_by_keys(jinja_context *c, value items, value keys, bool reverse);

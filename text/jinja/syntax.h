/* syntax.h: a template's lexemes and abstract syntax tree. */
#pragma once
#include "text/jinja/value.h"

typedef enum {
    LEXEME_END, /* of the template */
    LEXEME_TEXT,
    LEXEME_OUTPUT,    /* {{ */
    LEXEME_STATEMENT, /* {% */
    LEXEME_CLOSE,     /* }} or %} */
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_LITERAL,
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    int32_t line;
    value value;               /* its text, or a literal's value */
    const struct lexeme *next; /* LEXEME_END points to itself */
} lexeme;

const lexeme *jinja_lex(jinja_context *c, const char *source, size_t n);

/* The comments list the node fields that each kind uses. "..." marks a list linked by `next`. */
typedef enum {
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* value */
    NODE_LIST,        /* a...; variant: the value_subtype */
    NODE_DICT,        /* a...: alternating keys and values */
    NODE_ATTRIBUTE,   /* a.value */
    NODE_ITEM,        /* a[b] */
    NODE_SLICE,       /* a[b...]: start, stop and step */
    NODE_CALL,        /* a(b...) */
    NODE_FILTER,      /* a | value(b...) */
    NODE_TEST,        /* a is value(b...) */
    NODE_NAMED,       /* value=a: a keyword argument, or a parameter with optional default a */
    NODE_NOT,         /* a */
    NODE_AND,         /* a, b */
    NODE_OR,          /* a, b */
    NODE_OPERATORS,   /* a, then b..., left-associative; variant: true for comparisons */
    NODE_OPERATION,   /* variant: the operator; a: its right operand */
    NODE_CONDITIONAL, /* b if a else c, which may be nullptr */
    NODE_CAPTURE,     /* the output of the statements a... */
    NODE_MACRO,       /* value: its name; parameters a...; body b... */

    NODE_OUTPUT,   /* a */
    NODE_IF,       /* if a: b..., else c... */
    NODE_FOR,      /* for a in b if d: c..., else e... */
    NODE_SET,      /* a = b */
    NODE_SCOPE,    /* a..., in a new scope */
    NODE_BREAK,    /* no fields */
    NODE_CONTINUE, /* no fields */
} node_kind;

typedef struct node {
    node_kind kind;
    int32_t line, variant;
    value value;
    struct node *a, *b, *c, *d, *e, *next;
} node;

struct jinja_template {
    jinja_context memory;
    const node *body; /* statements */
};

/* builtin.h: the filters, tests, methods and functions that templates call. */
#pragma once
#include "text/jinja/value.h"

constexpr int BUILTIN_MAX_PARAMETERS = 4;

typedef struct {
    value positional; /* a list */
    value named;      /* a dict, or undefined */
} call_arguments;

typedef struct {
    value self;                        /* the operand of a filter or test, or a method's receiver */
    value arg[BUILTIN_MAX_PARAMETERS]; /* undefined if omitted */
    call_arguments raw_arguments;
    int variant;
} builtin_call;

typedef struct builtin {
    const char *name;
    value (*run)(jinja_context *c, const builtin_call *call);
    /* space-separated names; "*" passes all arguments in `raw_arguments` */
    const char *parameters;
    int variant; /* selects the behavior when several builtins share `run` */
} builtin;

/* Each table ends with an entry whose `name` is nullptr. */
extern const builtin JINJA_FILTERS[], JINJA_STRING_FILTERS[], JINJA_TESTS[], JINJA_FUNCTIONS[],
    JINJA_STRING_METHODS[], JINJA_DICT_METHODS[], JINJA_LOOP_METHODS[];

const builtin *builtin_find(const builtin *table, value name); /* Or nullptr. */
value builtin_run(jinja_context *c, const builtin *b, value self, call_arguments arguments);
value builtin_run_filter(jinja_context *c, value name, value self, call_arguments arguments);
value builtin_run_test(jinja_context *c, value name, value self, call_arguments arguments);

value string_format_percent(jinja_context *c, value format,
                            value arguments); /* format % arguments */
value string_to_lower(jinja_context *c, value s);

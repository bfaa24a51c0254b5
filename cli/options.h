/* options.h: table-driven command-line options. One row defines an option's type, aliases and help
 * text. */
#pragma once
#include <stddef.h>

#include "base/error.h"
#include "base/mem.h"

typedef VEC(const char *) text_vec;

typedef enum {
    OPTION_FLAG,      /* bool */
    OPTION_TEXT,      /* const char *, pointing into argv */
    OPTION_TEXT_LIST, /* text_vec: the option may be repeated */
    OPTION_INT,       /* int32_t in [min, max] */
    OPTION_INT_LIST,  /* int_vec, as 1,2,4, each in [min, max] */
    OPTION_REAL,      /* double in [min, max] */
    OPTION_SIZE,      /* int64_t bytes, as 80GiB or 500M; below min a unit is required */
    OPTION_CHOICE,    /* int32_t: the index in `value`, a list such as "auto|cpu|cuda" */
    /* A vLLM or SGLang option that has no effect in gallop. `value` is nullptr for no value, "*"
     * for any one value, "..." for a list, or else the accepted values; `help` is then the error
     * message for any other value. */
    OPTION_IGNORED,
} option_type;

typedef struct {
    const char *names; /* space-separated, canonical name first; positional if it has no dashes */
    option_type type;
    size_t offset;     /* of its field in the group's struct */
    const char *value; /* the value's placeholder in --help */
    const char *help;
    double min, max;
} option;

typedef struct {
    const char *title;
    const option *options; /* terminated by a zeroed row */
    void *values;          /* initialized with the defaults by the caller */
    /* If not nullptr, receives the arguments that this group consumed, for a child process. */
    text_vec *consumed_arguments;
} option_group;

typedef enum { PARSE_OK, PARSE_HELP_PRINTED, PARSE_ERROR } parse_result;

/* Parses argv[1..argc), where argv[0] is the subcommand. An option in an earlier group shadows one
 * of the same name in a later group. Prints the help text or the error. */
parse_result options_parse(const char *summary, const option_group *groups, int32_t group_count,
                           int argc, char **argv);

typedef VEC(char *) argument_vec; /* owns its strings */

/* The inverse of options_parse, for a group whose defaults are all zeros: appends the arguments
 * that reproduce its values, under each option's first name. */
void options_format(option_group group, argument_vec *out);

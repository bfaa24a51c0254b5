/* jinja.h: the Jinja subset that chat templates use, configured as in transformers.
 * docs/chat-templates.md lists the subset. A parsed template is immutable, so rendering is
 * thread-safe. Every error message starts with the template line number. */
#pragma once
#include "base/json.h"

constexpr int JINJA_MAX_SOURCE_BYTES = 1 << 20;
constexpr int JINJA_MAX_DEPTH = 400; /* combined nesting of syntax, macro calls and values */
/* The budget of a render is the BASE amount plus the PER_INPUT amount per character or value in
 * its input variables. A step is one expression or statement, or 16 characters processed. */
constexpr int JINJA_BASE_STEPS = 10000000;
constexpr int JINJA_STEPS_PER_INPUT = 32;
constexpr int JINJA_BASE_BYTES = 64 << 20;
constexpr int JINJA_BYTES_PER_INPUT = 256;
constexpr int JINJA_MAX_BYTES = 1 << 30;

typedef struct jinja_template jinja_template;

jinja_template *jinja_parse(const char *source, size_t n, error_msg *err);
void jinja_destroy(jinja_template *t); /* Accepts nullptr. */

typedef struct {
    const cJSON *trusted; /* an object of variables whose text counts as template text */
    const cJSON *input;   /* an object of untrusted variables, which shadow `trusted` */
    /* Optional, nullptr-terminated. An input string equal to one of these is trusted. */
    const char *const *trusted_strings;
} jinja_variables;

/* Appends the output to *out, and one taint flag per output byte to *from_input: 1 if the byte
 * derives from variables->input through any operation, else 0. */
bool jinja_render(const jinja_template *t, const jinja_variables *variables, bytes *out,
                  bytes *from_input, error_msg *err);

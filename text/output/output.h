/* output.h: an incremental parser that splits model output into reasoning, text and tool calls,
 * and ends it at a stop string. Parts are append-only and grow by whole UTF-8 characters. The
 * result is independent of chunk boundaries, so streamed deltas concatenate to the non-streamed
 * response. */
#pragma once
#include "base/mem.h"
#include "text/output/tool_call.h"

#define THINK_OPEN "<think>"
#define THINK_CLOSE "</think>"

typedef enum {
    THINKING_OFF,
    THINKING_MAY_OPEN, /* the output may begin with <think> */
    THINKING_OPEN,     /* the prompt ends with <think> */
} thinking_mode;

/* The thinking mode at the start of the response to this rendered `prompt`. */
thinking_mode output_detect_thinking_mode(const char *template_source, const bytes *prompt);

/* Zero-initialized rules select plain text. The pointers must outlive the `output`. */
typedef struct {
    thinking_mode thinking;
    tool_format tool_format;
    const cJSON *tools;
    bool has_one_call;        /* end the output after the first call */
    const char *const *stops; /* non-empty; matched only in PART_TEXT */
    size_t stop_count;
    bool keeps_stop;   /* leave the stop string in the text */
    bool text_is_json; /* the text is JSON, so a tag inside it does not start a call */
} output_rules;

typedef enum { PART_REASONING, PART_TEXT, PART_CALL } part_kind;

typedef struct {
    part_kind kind;
    char *name; /* PART_CALL: the function name */
    bytes text; /* PART_CALL: the arguments as JSON */
} output_part;

/* Set `rules` and zero-initialize the other fields. */
typedef struct {
    output_rules rules;
    VEC(output_part) parts; /* only the last one grows */
    const char *stop;       /* the matched stop string, or nullptr */
    int32_t call_count;

    int32_t state;
    bytes partial_character;  /* an incomplete UTF-8 sequence */
    bytes pending_text;       /* text that needs more input to be classified */
    bytes pending_whitespace; /* dropped if a tag follows */
    bytes candidate_call;     /* emitted as text if no function name follows */
    tool_call call;
    bool call_is_open, parses_call_tags;
} output;

/* Replaces invalid UTF-8 with U+FFFD. Returns false once the output has ended. */
bool output_feed(output *o, const char *data, size_t n);
/* Marks the end of input and flushes the buffered text. */
void output_finish(output *o);
bool output_is_reasoning(const output *o);
/* Whether `piece` starts with a tag that the parser needs. Some tokenizers mark these tags as
 * special tokens. */
bool output_is_parsed_tag(const output *o, const char *piece, size_t n);
/* Appends every part of `kind` to *out. Returns whether there was any. */
bool output_join_parts(const output *o, part_kind kind, bytes *out);
void output_free(output *o);

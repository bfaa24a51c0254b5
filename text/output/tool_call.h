/* tool_call.h: incrementally parses one tool call from model output into a name and JSON
 * arguments. */
#pragma once
#include "base/json.h"

#define TOOL_CALL_OPEN "<tool_call>"
#define TOOL_CALL_CLOSE "</tool_call>"

typedef enum {
    TOOLS_NONE,
    TOOLS_JSON,  /* <tool_call>{"name": N, "arguments": {...}}</tool_call> */
    TOOLS_XML,   /* <tool_call><function=N><parameter=K>V</parameter></function></tool_call> */
    TOOLS_LLAMA, /* the whole response is {"name": N, "parameters": {...}} */
} tool_format;

/* The tool call format that a chat template uses; TOOLS_JSON if it uses none. */
tool_format tool_call_detect_format(const char *template_source);

/* The "function" object with that name in a list of OpenAI-style tools, or nullptr. */
const cJSON *tool_find_function(const cJSON *tools, const char *name);

/* Set `format` and `tools`, and zero-initialize the other fields. */
typedef struct {
    tool_format format;
    const cJSON *tools;

    char *name;      /* nullptr until parsed; the call is confirmed once it is set */
    bytes arguments; /* appended to; once `name` is set, the caller may drain it */

    int32_t state, depth;
    bool in_string, is_escaped, has_arguments;
    bytes key, value;
    int value_types;
} tool_call;

/* Parses `text`, whole UTF-8 characters that follow the opening tag, and sets *consumed_length;
 * the caller must pass the remainder again. Returns true when parsing has ended. If `name` is
 * then nullptr, the text was not a tool call. */
bool tool_call_feed(tool_call *call, const char *text, size_t n, size_t *consumed_length);
/* Frees the buffers and resets the parser for the next call. */
void tool_call_reset(tool_call *call);

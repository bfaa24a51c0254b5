/* grammar_spec.h: the description of a constraint on a response, before compilation. */
#pragma once
#include "text/output/tool_call.h"

/* The response is an instance of `schema` or calls to `tools`; if both are set, either is
 * allowed. */
typedef struct {
    const cJSON *schema;   /* may be nullptr; for any object, give {"type": "object"} */
    const cJSON *tools;    /* may be nullptr: a list of {"function": {"name", "parameters"}} */
    const char *tool_name; /* if not nullptr, only this tool */
    tool_format tool_format;
    bool has_one_call; /* if false, one or more calls where tool_format permits */
} grammar_spec;

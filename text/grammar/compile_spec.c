#include "text/grammar/compile_spec.h"

#include "text/grammar/schema.h"

/* Whitespace is bounded because a degenerate model would otherwise generate it indefinitely. */
constexpr int MAX_INDENT = 40;

static expr compile_document(compiler *c, const cJSON *document, value_form form) {
    c->document = document;
    c->refs = (hash_table){};
    conjunction all = {};
    conjunction_add(c, &all, document);
    return compile_value(c, &all, form);
}

/* Compiles one tool call, starting at the function name. */
static expr compile_call(compiler *c, const cJSON *function, tool_format format) {
    static const cJSON NONE = {.type = cJSON_Object, .string = "properties"};
    static const cJSON NO_PARAMETERS = {.type = cJSON_Object, .child = (cJSON *)&NONE};
    expr_pool *p = c->pool;
    const char *name = c->error_location = json_get_text(function, "name");
    const cJSON *parameters = json_get(function, "parameters");
    expr arguments = compile_document(c, parameters ? parameters : &NO_PARAMETERS,
                                      format == TOOLS_XML ? FORM_XML_OBJECT : FORM_OBJECT);
    if (format == TOOLS_XML) {
        if (strchr(name, '>'))
            compiler_fail(c,
                          "this model's XML tool call format does not allow > in a function name");
        return SEQ(p, expr_text(p, name), expr_text(p, ">\n"), arguments,
                   expr_text(p, "</function>"));
    }
    return SEQ(p, compile_key(c, name), compile_comma(c),
               compile_key(c, format == TOOLS_LLAMA ? "parameters" : "arguments"), compile_colon(c),
               arguments, c->whitespace, expr_text(p, "}"));
}

static expr compile_calls(compiler *c, const grammar_spec *spec) {
    expr_pool *p = c->pool;
    expr call = EXPR_NOTHING, newline = expr_text(p, "\n");
    bool has_tool = false;
    const cJSON *tool;
    cJSON_ArrayForEach (tool, spec->tools) {
        const cJSON *function = json_get(tool, "function");
        const char *name = json_get_text(function, "name");
        if (!name || (spec->tool_name && strcmp(name, spec->tool_name) != 0)) continue;
        call = expr_merge(p, call, compile_call(c, function, spec->tool_format));
        has_tool = true;
    }
    c->error_location = nullptr;
    if (!has_tool) compiler_fail(c, "tools has no matching function to call");
    call = spec->tool_format == TOOLS_XML ? SEQ(p, expr_text(p, "<function="), call)
                                          : SEQ(p, expr_text(p, "{"), c->whitespace,
                                                compile_key(c, "name"), compile_colon(c), call);
    if (spec->tool_format == TOOLS_LLAMA) return call;
    call =
        SEQ(p, expr_text(p, TOOL_CALL_OPEN), newline, call, newline, expr_text(p, TOOL_CALL_CLOSE));
    return SEQ(p, call,
               expr_repeat(p, SEQ(p, newline, call), 0, spec->has_one_call ? 0 : UNBOUNDED));
}

expr compile_spec(compiler *c, const grammar_spec *spec) {
    expr_pool *p = c->pool;
    expr newline = expr_text(p, "\n"),
         indent = expr_repeat(p, expr_byte_set(p, " \t"), 0, MAX_INDENT);
    c->whitespace = OR(p, EXPR_EMPTY, expr_text(p, " "), SEQ(p, newline, indent));
    characters_init(c);
    expr value = spec->schema ? compile_document(c, spec->schema, FORM_JSON) : EXPR_NOTHING;
    expr calls = spec->tools ? compile_calls(c, spec) : EXPR_NOTHING;
    expr response = SEQ(p, expr_repeat(p, expr_byte_set(p, " \n"), 0, 2), OR(p, value, calls));
    pool_seal(p, response);
    if (!expr_is_live(p, response)) compiler_fail(c, "no value can satisfy the schema");
    return response;
}

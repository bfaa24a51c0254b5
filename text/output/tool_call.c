#include "text/output/tool_call.h"

#include "base/json_printf.h"
#include "base/mem.h"
#include "text/output/scan.h"

enum { START, BEFORE_KEY, IN_KEY, AFTER_KEY, BEFORE_VALUE, IN_VALUE, IN_NAME, ENDED };

tool_format tool_call_detect_format(const char *template_source) {
    if (strstr(template_source, "<function=") && strstr(template_source, "<parameter=")) {
        return TOOLS_XML;
    }
    if (strstr(template_source, TOOL_CALL_OPEN)) return TOOLS_JSON;
    return strstr(template_source, "<|start_header_id|>") ? TOOLS_LLAMA : TOOLS_JSON;
}

const cJSON *tool_find_function(const cJSON *tools, const char *name) {
    const cJSON *tool;
    cJSON_ArrayForEach (tool, tools) {
        const cJSON *function = json_get(tool, "function");
        const char *function_name = json_get_text(function, "name");
        if (function_name && !strcmp(function_name, name)) return function;
    }
    return nullptr;
}

static bool text_equals(const bytes *text, const char *word) {
    return !strcmp(bytes_text(text), word);
}

static cJSON *parse_json(const bytes *text) {
    return json_parse(bytes_text(text), text->n, &(error_msg){});
}

/* The JSON formats are parsed byte by byte. The arguments object is passed through verbatim. */

static bool is_arguments_key(const tool_call *c) {
    return !c->has_arguments &&
           (text_equals(&c->key, "arguments") || text_equals(&c->key, "parameters"));
}

static void end_json_value(tool_call *c) {
    cJSON *value = parse_json(&c->value);
    const char *text = cJSON_GetStringValue(value);
    c->state = BEFORE_KEY;
    if (is_arguments_key(c)) {
        if (text) bytes_add(&c->arguments, text); /* Some models quote the object. */
        c->has_arguments = !c->value.n || (text && *text);
    } else if (!c->name && text_equals(&c->key, "name")) {
        /* TOOLS_LLAMA has no tag: only a known tool name distinguishes a call from a JSON
         * answer. */
        bool is_call =
            text && *text && (c->format != TOOLS_LLAMA || tool_find_function(c->tools, text));
        if (is_call) c->name = mem_strdup(text);
        if (!is_call) c->state = ENDED;
    }
    cJSON_Delete(value);
}

/* Returns whether `byte` is part of the value. */
static bool feed_json_value(tool_call *c, char byte) {
    bool ends_scalar = !c->in_string && c->depth == 0 && (byte == ',' || byte == '}');
    if (ends_scalar) {
        end_json_value(c);
        return false;
    }
    bool is_streamed = is_arguments_key(c) && !c->value.n && (c->depth > 0 || byte == '{');
    bytes *out = is_streamed ? &c->arguments : &c->value;
    if (c->in_string && !c->is_escaped && (unsigned char)byte < ' ') {
        json_write_unquoted(out, &byte, 1); /* Models emit unescaped newlines in strings. */
    } else {
        bytes_append(out, &byte, 1);
    }
    bool closes = false;
    if (c->in_string) {
        closes = byte == '"' && !c->is_escaped;
        c->in_string = !closes;
        c->is_escaped = byte == '\\' && !c->is_escaped;
    } else if (byte == '"') {
        c->in_string = true;
    } else if (byte == '{' || byte == '[') {
        c->depth++;
    } else if ((byte == '}' || byte == ']') && c->depth > 0) {
        c->depth--;
        closes = true;
    }
    if (closes && c->depth == 0) end_json_value(c);
    return true;
}

/* Returns whether `byte` was consumed. */
static bool feed_json_byte(tool_call *c, char byte) {
    if (c->state == IN_KEY) {
        if (byte != '"') bytes_append(&c->key, &byte, 1);
        if (byte == '"') c->state = AFTER_KEY;
        return true;
    }
    if (byte == '<' && !c->in_string) { /* A premature closing tag. */
        c->state = ENDED;
        return false;
    }
    if (c->state == IN_VALUE) return feed_json_value(c, byte);
    if (scan_is_space(byte) || (c->state == BEFORE_KEY && byte == ',')) return true;
    if (c->state == BEFORE_VALUE) {
        bytes_truncate(&c->value, 0);
        c->state = IN_VALUE;
        return false;
    }
    bool is_known_key =
        text_equals(&c->key, "name") || text_equals(&c->key, "type") || is_arguments_key(c);
    if (c->state == START && byte == '{') {
        c->state = BEFORE_KEY;
    } else if (c->state == BEFORE_KEY && byte == '"') {
        bytes_truncate(&c->key, 0);
        c->state = IN_KEY;
    } else if (c->state == AFTER_KEY && byte == ':' &&
               (is_known_key || c->name || c->format != TOOLS_LLAMA)) {
        c->state = BEFORE_VALUE;
    } else {
        c->state = ENDED;
        return byte == '}';
    }
    return true;
}

/* In the XML format values are unquoted text; the tool's schema determines which are strings. */

constexpr int ANY_TYPE = 0xff;
constexpr int MAX_SCHEMA_VISITS = 256;

/* The cJSON type bits of `value`; a boolean has both cJSON_True and cJSON_False. */
static int get_type_bits(const cJSON *value) {
    return cJSON_IsBool(value) ? cJSON_True | cJSON_False : value->type & ANY_TYPE;
}

static int parse_type_name(const cJSON *name) {
    static const struct {
        const char *name;
        int type;
    } TYPES[] = {{"string", cJSON_String},
                 {"number", cJSON_Number},
                 {"integer", cJSON_Number},
                 {"array", cJSON_Array},
                 {"object", cJSON_Object},
                 {"null", cJSON_NULL},
                 {"boolean", cJSON_True | cJSON_False}};
    for (size_t i = 0; cJSON_IsString(name) && i < COUNT_OF(TYPES); i++) {
        if (!strcmp(name->valuestring, TYPES[i].name)) return TYPES[i].type;
    }
    return ANY_TYPE;
}

/* The target of a reference such as "#/$defs/Name", or nullptr. */
static const cJSON *resolve_ref(const cJSON *root, const char *ref) {
    if (!ref || ref[0] != '#') return nullptr;
    char *path = mem_strdup(ref + 1), *rest = path;
    for (const char *key; (key = strtok_r(rest, "/", &rest));) root = json_get(root, key);
    free(path);
    return root;
}

/* The cJSON type bits that `schema` may allow. $ref is resolved against `root`. */
static int get_allowed_types(const cJSON *root, const cJSON *schema, int32_t *visit_count) {
    if (!schema || ++*visit_count > MAX_SCHEMA_VISITS) return ANY_TYPE;
    const cJSON *type = json_get(schema, "type"), *constant = json_get(schema, "const"), *item;
    int declared_types = 0, enum_types = 0, branch_types = 0, allowed_types = ANY_TYPE;
    cJSON_ArrayForEach (item, type) declared_types |= parse_type_name(item);
    cJSON_ArrayForEach (item, json_get(schema, "enum")) enum_types |= get_type_bits(item);
    cJSON_ArrayForEach (item, json_get(schema, json_get(schema, "anyOf") ? "anyOf" : "oneOf")) {
        branch_types |= get_allowed_types(root, item, visit_count);
    }
    cJSON_ArrayForEach (item, json_get(schema, "allOf"))
        allowed_types &= get_allowed_types(root, item, visit_count);
    allowed_types &=
        get_allowed_types(root, resolve_ref(root, json_get_text(schema, "$ref")), visit_count);
    allowed_types &= declared_types ? declared_types : parse_type_name(type);
    allowed_types &= enum_types ? enum_types : constant ? get_type_bits(constant) : ANY_TYPE;
    allowed_types &= branch_types ? branch_types : ANY_TYPE;
    return cJSON_IsTrue(json_get(schema, "nullable")) ? allowed_types | cJSON_NULL : allowed_types;
}

static bool is_string_only(const tool_call *c) {
    return c->value_types == cJSON_String;
}

static bool is_allowed_value(const tool_call *c, const cJSON *value) {
    if (cJSON_IsString(value)) return false; /* The quotes are part of the raw text. */
    return c->value_types & get_type_bits(value) || !(c->value_types & cJSON_String);
}

static void end_xml_value(tool_call *c) {
    if (is_string_only(c)) {
        bytes_add(&c->arguments, "\"");
        return;
    }
    /* Chat templates render earlier calls with Python's str(), and models imitate that. */
    cJSON *value = text_equals(&c->value, "True")    ? cJSON_CreateTrue()
                   : text_equals(&c->value, "False") ? cJSON_CreateFalse()
                   : text_equals(&c->value, "None")  ? cJSON_CreateNull()
                                                     : parse_json(&c->value);
    if (value && is_allowed_value(c, value)) {
        json_write_value(&c->arguments, value);
    } else {
        json_write_string(&c->arguments, bytes_text(&c->value), c->value.n);
    }
    cJSON_Delete(value);
}

static size_t feed_xml_value(tool_call *c, const char *text, size_t n) {
    /* If the model omits </parameter>, the next tag ends the value. */
    static const char *const TERMINATORS[] = {"\n</parameter>", "</parameter>", "\n</function>",
                                              "\n<parameter="};
    scan_result end = scan_find_first(text, n, TERMINATORS, COUNT_OF(TERMINATORS));
    if (is_string_only(c)) {
        json_write_unquoted(&c->arguments, text, end.safe_length);
    } else {
        bytes_append(&c->value, text, end.safe_length);
    }
    if (!end.found) return end.safe_length;
    end_xml_value(c);
    c->state = BEFORE_KEY;
    return end.safe_length +
           (end.found == TERMINATORS[0] || end.found == TERMINATORS[1] ? strlen(end.found) : 0);
}

static void end_xml_tag(tool_call *c) {
    const char *word = bytes_text(&c->key);
    if (c->state == IN_NAME) {
        if (*word) c->name = mem_strdup(word);
        c->state = *word ? BEFORE_KEY : ENDED;
        return;
    }
    const cJSON *parameters = json_get(tool_find_function(c->tools, c->name), "parameters");
    const cJSON *schema = json_get(json_get(parameters, "properties"), word);
    c->value_types = get_allowed_types(parameters, schema, &(int32_t){});
    json_printf(&c->arguments, c->has_arguments ? ", %s: " : "{%s: ", word);
    if (is_string_only(c)) bytes_add(&c->arguments, "\"");
    c->has_arguments = true;
    bytes_truncate(&c->value, 0);
    c->state = BEFORE_VALUE;
}

/* Returns the number of bytes consumed. Zero with an unchanged state means that more input is
 * needed. */
static size_t feed_xml(tool_call *c, const char *text, size_t n) {
    if (c->state == IN_VALUE) return feed_xml_value(c, text, n);
    if (c->state == BEFORE_VALUE) {
        c->state = IN_VALUE;
        return text[0] == '\n';
    }
    if (c->state == IN_NAME || c->state == IN_KEY) {
        if (text[0] == '>') end_xml_tag(c);
        if (text[0] != '>') bytes_append(&c->key, text, 1);
        return 1;
    }
    if (scan_is_space(text[0])) return 1;
    const char *tag = c->state == START ? "<function=" : "<parameter=";
    prefix_match open_match = scan_match_prefix(text, n, tag),
                 closes = scan_match_prefix(text, n, "</function>");
    if (open_match == PREFIX_FULL) {
        bytes_truncate(&c->key, 0);
        c->state = c->state == START ? IN_NAME : IN_KEY;
        return strlen(tag);
    }
    if (open_match == PREFIX_PARTIAL || closes == PREFIX_PARTIAL) return 0;
    if (c->has_arguments) bytes_add(&c->arguments, "}");
    c->state = ENDED;
    return closes == PREFIX_FULL ? strlen("</function>") : 0;
}

bool tool_call_feed(tool_call *call, const char *text, size_t n, size_t *consumed_length) {
    size_t at = 0;
    while (at < n && call->state != ENDED) {
        int32_t state_before = call->state;
        size_t consumed = call->format == TOOLS_XML ? feed_xml(call, text + at, n - at)
                                                    : feed_json_byte(call, text[at]);
        if (consumed == 0 && call->state == state_before) break;
        at += consumed;
    }
    *consumed_length = at;
    return call->state == ENDED;
}

void tool_call_reset(tool_call *call) {
    free(call->name);
    bytes_free(&call->arguments);
    bytes_free(&call->key);
    bytes_free(&call->value);
    *call = (tool_call){call->format, call->tools};
}

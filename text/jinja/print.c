/* Converts values to text like Python's str, repr and json.dumps. An escape sequence inherits
 * the taint flag of its rune. */
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

#include "text/jinja/value.h"

typedef struct {
    jinja_context *c;
    value out;
    const json_style *json; /* nullptr for repr */
} printer;

static void write_ascii(printer *p, const char *ascii, rune taint_flag) {
    string_append_utf8(p->c, &p->out, ascii, strlen(ascii), taint_flag);
}

static void write_hex_escape(printer *p, char letter, int width, int32_t code_point,
                             rune taint_flag) {
    char text[16];
    snprintf(text, sizeof text, "\\%c%0*x", letter, width, (unsigned)code_point);
    write_ascii(p, text, taint_flag);
}

/* Writes the shortest round-trip decimal, in the notation of Python's repr. */
static void write_float(printer *p, double real) {
    if (!isfinite(real)) {
        write_ascii(p, real < 0 ? "-" : "", 0);
        write_ascii(p, isnan(real) ? (p->json ? "NaN" : "nan") : (p->json ? "Infinity" : "inf"), 0);
        return;
    }
    char text[48];
    int decimals = -1;
    do {
        jinja_charge_work(p->c, (size_t)8 * STEP_WORK);
        snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (decimals < 16 && strtod(text, nullptr) != real);
    int exponent = (int)strtol(strchr(text, 'e') + 1, nullptr, 10);
    if (exponent >= -4 && exponent < 16) {
        snprintf(text, sizeof text, "%.*f", MAX(decimals - exponent, 1), real);
    }
    write_ascii(p, text, 0);
}

static bool is_printable(int32_t code_point) {
    if (code_point < 0x80) return code_point >= ' ' && code_point < 0x7f;
    utf8proc_category_t category = utf8proc_category(code_point);
    return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

static bool has_code_point(value s, int32_t code_point) {
    for (size_t i = 0; i < s.n; i++) {
        if (RUNE_CODE_POINT(s.runes[i]) == code_point) return true;
    }
    return false;
}

static void write_quoted(printer *p, value s) {
    int32_t quote = p->json || (has_code_point(s, '\'') && !has_code_point(s, '"')) ? '"' : '\'';
    const char *named = p->json ? "\\\n\r\t\b\f" : "\\\n\r\t";
    string_push(p->c, &p->out, (rune)quote);
    for (size_t i = 0; i < s.n; i++) {
        int32_t code_point = RUNE_CODE_POINT(s.runes[i]);
        rune taint_flag = s.runes[i] & RUNE_FROM_INPUT;
        const char *name = code_point && (code_point < ' ' || code_point == '\\')
                               ? strchr(named, code_point)
                               : nullptr;
        if (name || code_point == quote) {
            write_ascii(p, (char[]){'\\', (char)(name ? "\\nrtbf"[name - named] : quote), '\0'},
                        taint_flag);
        } else if (p->json ? code_point >= ' ' && (code_point < 0x7f || !p->json->ensure_ascii)
                           : is_printable(code_point)) {
            string_push(p->c, &p->out, s.runes[i]);
        } else if (!p->json && code_point < 0x100) {
            write_hex_escape(p, 'x', 2, code_point, taint_flag);
        } else if (code_point < 0x10000) {
            write_hex_escape(p, 'u', 4, code_point, taint_flag);
        } else if (p->json) {
            write_hex_escape(p, 'u', 4, 0xd7c0 + (code_point >> 10), taint_flag);
            write_hex_escape(p, 'u', 4, 0xdc00 + (code_point & 0x3ff), taint_flag);
        } else {
            write_hex_escape(p, 'U', 8, code_point, taint_flag);
        }
    }
    string_push(p->c, &p->out, (rune)quote);
}

static void write_line_break(printer *p, int32_t level) {
    if (!p->json || p->json->indent.kind != VALUE_STRING) return;
    write_ascii(p, "\n", 0);
    for (int32_t i = 0; i < level; i++) string_append(p->c, &p->out, p->json->indent);
}

static void write_separator(printer *p, bool after_key) {
    if (p->json) {
        string_append(p->c, &p->out, after_key ? p->json->key_separator : p->json->item_separator);
    } else {
        write_ascii(p, after_key ? ": " : ", ", 0);
    }
}

static void write_value(printer *p, value v, int32_t level);

static void write_container(printer *p, value v, int32_t level) {
    bool is_dict = v.kind == VALUE_DICT, is_tuple = v.subtype == SUBTYPE_TUPLE && !p->json;
    value keys = is_dict ? v.dict->keys : v, items = is_dict ? v.dict->values : v;
    if (is_dict && p->json && p->json->sort_keys) {
        items = list_sort_by_keys(p->c, items, keys, false);
        keys = list_sort_by_keys(p->c, keys, keys, false);
    }
    write_ascii(p, is_dict ? "{" : is_tuple ? "(" : "[", 0);
    for (size_t i = 0; i < items.n; i++) {
        if (i) write_separator(p, false);
        write_line_break(p, level + 1);
        if (is_dict) {
            value key = keys.items[i];
            if (p->json && key.kind != VALUE_STRING) key = value_to_json(p->c, key, p->json);
            write_value(p, key, level + 1);
            write_separator(p, true);
        }
        write_value(p, items.items[i], level + 1);
    }
    if (items.n) write_line_break(p, level);
    write_ascii(p, is_dict ? "}" : !is_tuple ? "]" : items.n == 1 ? ",)" : ")", 0);
}

static void write_value(printer *p, value v, int32_t level) {
    jinja_enter(p->c);
    char digits[24];
    switch (v.kind) {
    case VALUE_NONE: write_ascii(p, p->json ? "null" : "None", 0); break;
    case VALUE_BOOL:
        write_ascii(p, v.integer ? (p->json ? "true" : "True") : (p->json ? "false" : "False"), 0);
        break;
    case VALUE_INT:
        snprintf(digits, sizeof digits, "%lld", (long long)v.integer);
        write_ascii(p, digits, 0);
        break;
    case VALUE_FLOAT: v.digits ? write_ascii(p, v.digits, 0) : write_float(p, v.real); break;
    case VALUE_STRING: write_quoted(p, v); break;
    case VALUE_LIST:
    case VALUE_DICT: write_container(p, v, level); break;
    default:
        if (p->json || v.kind != VALUE_UNDEFINED) value_fail_type(p->c, "cannot print", v);
        write_ascii(p, "Undefined", 0);
    }
    p->c->depth--;
}

value value_to_json(jinja_context *c, value v, const json_style *style) {
    printer p = {c, EMPTY_STRING, style};
    write_value(&p, v, 0);
    return p.out;
}

value value_to_repr(jinja_context *c, value v) {
    return value_to_json(c, v, nullptr);
}

value value_to_str(jinja_context *c, value v) {
    return v.kind == VALUE_STRING      ? v
           : v.kind == VALUE_UNDEFINED ? EMPTY_STRING
                                       : value_to_repr(c, v);
}

value value_escape_html(jinja_context *c, value v) {
    static const char PLAIN[] = "&<>'\"";
    static const char *const ENTITIES[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    v = value_to_str(c, v);
    if (v.subtype == SUBTYPE_MARKUP) return v;
    printer p = {c, {.kind = VALUE_STRING, .subtype = SUBTYPE_MARKUP}};
    for (size_t i = 0; i < v.n; i++) {
        int32_t code_point = RUNE_CODE_POINT(v.runes[i]);
        const char *plain = code_point && code_point < 0x80 ? strchr(PLAIN, code_point) : nullptr;
        if (plain) {
            write_ascii(&p, ENTITIES[plain - PLAIN], v.runes[i] & RUNE_FROM_INPUT);
        } else {
            string_push(c, &p.out, v.runes[i]);
        }
    }
    return p.out;
}

/* Compiles code points to expressions over their UTF-8 or JSON-escaped bytes. */
#include <stdio.h>
#include <utf8proc.h>

#include "text/grammar/compiler.h"

static expr compile_utf8_range(expr_pool *p, int32_t low, int32_t high) {
    if (low > high) return EXPR_NOTHING;
    /* Split the range until `low` and `high` have the same UTF-8 length and each byte position
     * is an independent range. */
    static const int32_t LAST_OF_LENGTH[] = {0x7f, 0x7ff, 0xffff};
    int32_t split = -1;
    for (int i = 0; i < 3 && split < 0; i++) {
        if (low <= LAST_OF_LENGTH[i] && high > LAST_OF_LENGTH[i]) split = LAST_OF_LENGTH[i];
    }
    for (int32_t tail = 0x3f; split < 0 && low > 0x7f && (low | tail) < high;
         tail = tail << 6 | 0x3f) {
        if (low & tail) {
            split = low | tail;
        } else if ((high & tail) != tail) {
            split = (high & ~tail) - 1;
        }
    }
    if (split >= 0)
        return OR(p, compile_utf8_range(p, low, split), compile_utf8_range(p, split + 1, high));
    uint8_t from[4], to[4];
    utf8proc_encode_char(low, from);
    expr e = EXPR_EMPTY;
    for (ssize_t i = utf8proc_encode_char(high, to); i--;) {
        e = expr_concat(p, expr_range(p, from[i], to[i]), e);
    }
    return e;
}

static expr compile_escape(expr_pool *p, int32_t code_point) {
    static const char PLAIN[] = "\"\\\n\r\t\b\f", ESCAPED[] = "\"\\nrtbf";
    const char *plain = strchr(PLAIN, code_point);
    char text[16];
    if (plain) {
        snprintf(text, sizeof text, "\\%c", ESCAPED[plain - PLAIN]);
    } else {
        snprintf(text, sizeof text, "\\u%04x", (unsigned)code_point);
    }
    return expr_text(p, text);
}

/* Excludes surrogates, which UTF-8 cannot encode, and U+0000, which many JSON parsers reject. */
expr characters_compile_range(compiler *c, int32_t low, int32_t high, string_encoding encoding) {
    expr_pool *p = c->pool;
    size_t base = p->operand_stack.n;
    for (int32_t code_point = MAX(low, 1); code_point <= MIN(high, 0x7f); code_point++) {
        bool is_escaped = encoding == ENCODING_JSON &&
                          (code_point < ' ' || code_point == '"' || code_point == '\\');
        expr_push(p, is_escaped ? compile_escape(p, code_point)
                                : expr_range(p, code_point, code_point));
    }
    expr_push(p, compile_utf8_range(p, MAX(low, 0x80), MIN(high, 0xd7ff)));
    expr_push(p, compile_utf8_range(p, MAX(low, 0xe000), high));
    return expr_join(p, KIND_OR, base);
}

expr characters_compile_text(compiler *c, const char *text, string_encoding encoding) {
    expr_pool *p = c->pool;
    size_t base = p->operand_stack.n;
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        expr_push(p, *at < 0x80 ? characters_compile_range(c, *at, *at, encoding)
                                : expr_range(p, *at, *at));
    }
    return expr_join(p, KIND_SEQUENCE, base);
}

/* Any of these would end a raw string. */
static const char *const TAGS[] = {"</parameter>", "</function>", "<parameter="};

expr string_add_delimiters(compiler *c, expr characters, string_encoding encoding) {
    expr_pool *p = c->pool;
    expr quote = expr_text(p, "\"");
    return encoding == ENCODING_JSON ? SEQ(p, quote, characters, quote)
                                     : AND(p, characters, c->tag_guard);
}

expr string_compile_literal(compiler *c, const char *text, string_encoding encoding) {
    pool_charge_work(c->pool, strlen(text) / 16);
    if (encoding == ENCODING_JSON)
        return string_add_delimiters(c, characters_compile_text(c, text, encoding), encoding);
    for (size_t i = 0; i < COUNT_OF(TAGS); i++) {
        if (strstr(text, TAGS[i])) return EXPR_NOTHING;
    }
    return characters_compile_text(c, text, encoding);
}

void characters_init(compiler *c) {
    expr_pool *p = c->pool;
    c->any_char[ENCODING_JSON] = characters_compile_range(c, 0, MAX_CODE_POINT, ENCODING_JSON);
    c->any_char[ENCODING_RAW] = characters_compile_range(c, 0, MAX_CODE_POINT, ENCODING_RAW);

    expr hex = expr_byte_set(p, "0123456789abcdefABCDEF"), d = expr_byte_set(p, "dD");
    expr u = expr_text(p, "\\u"), zero = expr_text(p, "0");
    expr not_zero = expr_byte_set(p, "123456789abcdefABCDEF"), rest = EXPR_EMPTY,
         rest_not_zero = EXPR_NOTHING;
    for (int i = 0; i < 3; i++) {
        rest_not_zero = OR(p, SEQ(p, not_zero, rest), SEQ(p, zero, rest_not_zero));
        rest = SEQ(p, hex, rest);
    }
    expr unit =
        OR(p, SEQ(p, zero, rest_not_zero), SEQ(p, expr_byte_set(p, "123456789abcefABCEF"), rest),
           SEQ(p, d, expr_range(p, '0', '7'), hex, hex));
    expr pair = SEQ(p, d, expr_byte_set(p, "89abAB"), hex, hex, u, d, expr_byte_set(p, "cdefCDEF"),
                    hex, hex);
    c->any_json_char =
        OR(p, c->any_char[ENCODING_JSON], expr_text(p, "\\/"), SEQ(p, u, OR(p, unit, pair)));

    expr tag = EXPR_NOTHING;
    for (size_t i = 0; i < COUNT_OF(TAGS); i++) tag = OR(p, tag, expr_text(p, TAGS[i]));
    c->tag_guard = expr_not(p, SEQ(p, EXPR_ANYTHING, tag, EXPR_ANYTHING));

    p->nodes.items[c->tag_guard].is_tag_guard = true;
    p->nodes.items[c->any_char[ENCODING_JSON]].is_any_char = true;
    p->nodes.items[c->any_char[ENCODING_RAW]].is_any_char = true;
    p->nodes.items[c->any_json_char].is_any_char = true;
}

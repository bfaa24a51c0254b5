/* Splits a template into lexemes, with Jinja's trim_blocks and lstrip_blocks enabled. */
#include <ctype.h>
#include <errno.h>

#include "text/jinja/syntax.h"

typedef struct {
    jinja_context *c;
    value source;
    size_t at, line_cursor; /* c->line is the line of source[counted] */
    const lexeme **tail;
} lexer;

/* The character at `offset` from the cursor: 0 past the end, 0x80 if it is not ASCII. */
static int peek_char(const lexer *x, size_t offset) {
    if (x->at + offset >= x->source.n) return 0;
    return MIN(RUNE_CODE_POINT(x->source.runes[x->at + offset]), 0x80);
}

static bool skip_text(lexer *x, const char *text) {
    size_t n = 0;
    for (; text[n]; n++) {
        if (peek_char(x, n) != text[n]) return false;
    }
    x->at += n;
    return true;
}

static void skip_spaces(lexer *x) {
    while (x->at < x->source.n && rune_is_space(x->source.runes[x->at])) x->at++;
}

static void count_lines(lexer *x) {
    for (; x->line_cursor < x->at; x->line_cursor++)
        x->c->line += x->source.runes[x->line_cursor] == '\n';
}

static lexeme *emit_lexeme(lexer *x, lexeme_kind kind, value v) {
    count_lines(x);
    lexeme *added = JINJA_NEW(x->c, lexeme, kind, x->c->line, v);
    *x->tail = added;
    x->tail = &added->next;
    return added;
}

static value slice_from(const lexer *x, size_t start) {
    return string_slice(x->source, start, x->at);
}

static rune read_code_point(lexer *x, int base, int min_digits, int max_digits) {
    char digits[9] = "";
    int n = 0;
    for (;
         n < max_digits && (base == 16 ? isxdigit(peek_char(x, 0)) : (peek_char(x, 0) | 7) == '7');
         n++) {
        digits[n] = (char)x->source.runes[x->at++];
    }
    unsigned long code_point = strtoul(digits, nullptr, base);
    if (n < min_digits || code_point > 0x10ffff || (code_point >= 0xd800 && code_point < 0xe000)) {
        jinja_fail(x->c, "a string has a malformed escape");
    }
    return (rune)code_point;
}

static value read_string(lexer *x) {
    static const char ESCAPE_LETTERS[] = "\\'\"abfnrtv", ESCAPE_VALUES[] = "\\'\"\a\b\f\n\r\t\v";
    value s = EMPTY_STRING;
    for (rune quote = x->source.runes[x->at++];;) {
        if (x->at == x->source.n) jinja_fail(x->c, "a string is not closed");
        rune r = x->source.runes[x->at++];
        if (r == quote) return string_freeze(x->c, s);
        if (r == '\\' && peek_char(x, 0)) {
            const char *name = strchr(ESCAPE_LETTERS, peek_char(x, 0));
            if (skip_text(x, "\n")) continue;
            if (name) {
                r = (rune)ESCAPE_VALUES[name - ESCAPE_LETTERS];
                x->at++;
            } else if (skip_text(x, "x") || skip_text(x, "u") || skip_text(x, "U")) {
                rune letter = x->source.runes[x->at - 1];
                int digit_count = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
                r = read_code_point(x, 16, digit_count, digit_count);
            } else if ((peek_char(x, 0) | 7) == '7') {
                r = read_code_point(x, 8, 1, 3);
            }
        }
        string_push(x->c, &s, r);
    }
}

static void skip_digits(lexer *x) {
    while (isdigit(peek_char(x, 0)) || (peek_char(x, 0) == '_' && isdigit(peek_char(x, 1))))
        x->at++;
}

static value read_number(lexer *x) {
    size_t start = x->at;
    bool is_index = x->source.runes[start - 1] == '.'; /* as in rows.0.1 */
    skip_digits(x);
    size_t integer_end = x->at;
    if (!is_index && peek_char(x, 0) == '.' && isdigit(peek_char(x, 1))) x->at++, skip_digits(x);
    size_t sign = peek_char(x, 1) == '-' || peek_char(x, 1) == '+';
    if (!is_index && tolower(peek_char(x, 0)) == 'e' && isdigit(peek_char(x, 1 + sign))) {
        x->at += 1 + sign;
        skip_digits(x);
    }
    value digits = EMPTY_STRING;
    for (size_t i = start; i < x->at; i++) {
        if (x->source.runes[i] != '_') string_push(x->c, &digits, x->source.runes[i]);
    }
    const char *text = string_to_utf8(x->c, digits);
    if (x->at > integer_end) return FLOAT_VALUE(strtod(text, nullptr));
    errno = 0;
    int64_t integer = strtoll(text, nullptr, 10);
    if (errno) jinja_fail(x->c, "an integer overflows 64 bits");
    return INT_VALUE(integer);
}

/* Consumes a closing delimiter such as "%}", and the whitespace that it strips. */
static bool skip_close(lexer *x, const char *close) {
    size_t start = x->at;
    bool is_block = close[0] != '}', strip = skip_text(x, "-"),
         keep = !strip && is_block && skip_text(x, "+");
    if (!skip_text(x, close)) {
        x->at = start;
        return false;
    }
    if (strip) skip_spaces(x);
    if (is_block && !strip && !keep) skip_text(x, "\n");
    return true;
}

static void read_tag(lexer *x, const char *close) {
    for (int32_t brace_depth = 0;;) {
        skip_spaces(x);
        count_lines(x);
        size_t start = x->at;
        int first = peek_char(x, 0);
        if (brace_depth <= 0 && skip_close(x, close)) break;
        if (x->at == x->source.n) jinja_fail(x->c, "a tag is not closed with %s", close);
        if (first == '"' || first == '\'' || isdigit(first)) {
            emit_lexeme(x, LEXEME_LITERAL, isdigit(first) ? read_number(x) : read_string(x));
        } else if (isalpha(first) || first == '_' || first == 0x80) {
            while (isalnum(peek_char(x, 0)) || peek_char(x, 0) == '_' ||
                   (peek_char(x, 0) == 0x80 && !rune_is_space(x->source.runes[x->at]))) {
                x->at++;
            }
            emit_lexeme(x, LEXEME_NAME, slice_from(x, start));
        } else {
            brace_depth += (first == '{') - (first == '}');
            x->at += 1 + (first && ((strchr("*/", first) && peek_char(x, 1) == first) ||
                                    (strchr("=!<>", first) && peek_char(x, 1) == '=')));
            emit_lexeme(x, LEXEME_SYMBOL, slice_from(x, start));
        }
    }
    int32_t line = x->c->line; /* of the tag, not of the text after stripped whitespace */
    emit_lexeme(x, LEXEME_CLOSE, EMPTY_STRING)->line = line;
}

/* Emits source[start..x->at) without the whitespace that the tag at x->at strips. */
static void emit_text(lexer *x, size_t start) {
    const rune *runes = x->source.runes;
    size_t end = x->at;
    if (peek_char(x, 2) == '-') {
        while (end > start && rune_is_space(runes[end - 1])) end--;
    } else if (peek_char(x, 0) && peek_char(x, 1) != '{' && peek_char(x, 2) != '+') {
        while (end > start && runes[end - 1] != '\n' && rune_is_space(runes[end - 1])) end--;
        if (end && runes[end - 1] != '\n') end = x->at;
    }
    if (end > start) emit_lexeme(x, LEXEME_TEXT, string_slice(x->source, start, end));
}

/* Consumes "{% name" if the tag at x->at is that statement without arguments. */
static bool skip_bare_statement(lexer *x, const char *name) {
    size_t start = x->at;
    if (!skip_text(x, "{%")) return false;
    x->at += peek_char(x, 0) == '-' || peek_char(x, 0) == '+';
    skip_spaces(x);
    if (skip_text(x, name)) {
        skip_spaces(x);
        if (skip_close(&(lexer){x->c, x->source, x->at}, "%}")) return true;
    }
    x->at = start;
    return false;
}

static void read_raw(lexer *x) {
    if (!skip_text(x, "%}")) skip_close(x, "%}"); /* trim_blocks does not apply here. */
    size_t start = x->at;
    for (; !skip_bare_statement(&(lexer){x->c, x->source, x->at}, "endraw"); x->at++) {
        if (x->at == x->source.n) jinja_fail(x->c, "raw is not closed with endraw");
    }
    emit_text(x, start);
    skip_bare_statement(x, "endraw");
    skip_close(x, "%}");
}

/* Removes a BOM, converts line endings to \n, and drops one trailing newline. */
static value normalize_newlines(jinja_context *c, const char *source, size_t n) {
    value s = EMPTY_STRING;
    string_append_utf8(c, &s, source, n, 0);
    size_t kept = 0;
    for (size_t i = s.n && s.runes[0] == 0xfeff; i < s.n; i++) {
        bool is_return = s.runes[i] == '\r';
        s.runes[kept++] = is_return ? '\n' : s.runes[i];
        i += is_return && s.runes[i + 1] == '\n';
    }
    return string_freeze(c, string_slice(s, 0, kept - (kept && s.runes[kept - 1] == '\n')));
}

const lexeme *jinja_lex(jinja_context *c, const char *source, size_t n) {
    const lexeme *first = nullptr;
    lexer x = {c, normalize_newlines(c, source, n), .tail = &first};
    while (x.at < x.source.n) {
        size_t start = x.at;
        while (x.at < x.source.n &&
               !(peek_char(&x, 0) == '{' && peek_char(&x, 1) && strchr("{%#", peek_char(&x, 1)))) {
            x.at++;
        }
        emit_text(&x, start);
        count_lines(&x);
        if (x.at == x.source.n) break;
        if (skip_bare_statement(&x, "raw")) {
            read_raw(&x);
            continue;
        }
        int kind = peek_char(&x, 1);
        x.at += peek_char(&x, 2) == '-' || peek_char(&x, 2) == '+' ? 3 : 2;
        if (kind != '#') {
            emit_lexeme(&x, kind == '{' ? LEXEME_OUTPUT : LEXEME_STATEMENT, EMPTY_STRING);
            read_tag(&x, kind == '{' ? "}}" : "%}");
            continue;
        }
        for (; !skip_close(&x, "#}"); x.at++) {
            if (x.at == x.source.n) jinja_fail(c, "a comment is not closed");
        }
    }
    lexeme *end = emit_lexeme(&x, LEXEME_END, EMPTY_STRING);
    end->next = end;
    return first;
}

/* ECMAScript regexes. A lookahead constrains everything after it, so a pattern is parsed to an
 * AST and compiled from right to left, passing each node its continuation (`rest`). */
#include <ctype.h>
#include <utf8proc.h>

#include "text/grammar/compiler.h"

typedef enum {
    REGEX_EXPR, /* contains no assertion; already compiled to `expression` */
    REGEX_START_ANCHOR,
    REGEX_END_ANCHOR,
    REGEX_LOOKAHEAD,
    REGEX_NEGATIVE_LOOKAHEAD,
    REGEX_SEQUENCE,
    REGEX_ALTERNATION,
} regex_node_kind;

typedef struct regex_node {
    regex_node_kind kind;
    expr expression;
    struct regex_node *last_child, *previous;
} regex_node;

typedef struct {
    int32_t low, high;
} code_point_range;

constexpr int MAX_RANGES = 4096;

typedef struct {
    compiler *c;
    const char *pattern, *at;
    string_encoding encoding;
    code_point_range *ranges; /* [MAX_RANGES]: the character class being parsed */
    size_t range_count;
} regex_parser;

[[noreturn]] static void reject_pattern(const regex_parser *r, const char *cause) {
    compiler_fail(r->c, "\"pattern\" %s: %.200s", cause, r->pattern);
}

static bool consume_text(regex_parser *r, const char *text) {
    size_t n = strlen(text);
    if (strncmp(r->at, text, n) != 0) return false;
    r->at += n;
    return true;
}

static int32_t consume_code_point(regex_parser *r) {
    int32_t code_point;
    ssize_t width = utf8proc_iterate((const uint8_t *)r->at, -1, &code_point);
    if (width < 0 || !code_point) reject_pattern(r, "ends unexpectedly");
    r->at += width;
    return code_point;
}

static void add_range(regex_parser *r, int32_t low, int32_t high) {
    if (r->range_count == MAX_RANGES) reject_pattern(r, "has too many ranges in a character class");
    r->ranges[r->range_count++] = (code_point_range){low, high};
}

static int compare_ranges(const void *a, const void *b) {
    return ((const code_point_range *)a)->low - ((const code_point_range *)b)->low;
}

/* Replaces the ranges from index `first` on with their complement. */
static void invert_ranges(regex_parser *r, size_t first) {
    qsort(r->ranges + first, r->range_count - first, sizeof *r->ranges, compare_ranges);
    size_t n = r->range_count;
    int32_t next = 0;
    r->range_count = first;
    for (size_t i = first; i < n; i++) {
        code_point_range range = r->ranges[i];
        if (range.low > next) add_range(r, next, range.low - 1);
        next = MAX(next, range.high + 1);
    }
    if (next <= MAX_CODE_POINT) add_range(r, next, MAX_CODE_POINT);
}

static void add_category(regex_parser *r) {
    size_t n = consume_text(r, "{") ? strcspn(r->at, "}") : 0, first = r->range_count;
    pool_charge_work(r->c->pool, MAX_CODE_POINT / 4);
    for (int32_t code_point = 0; code_point <= MAX_CODE_POINT && n && n <= 2 && r->at[n];
         code_point++) {
        const char *name = utf8proc_category_string(code_point);
        if (name[0] != r->at[0] || (n == 2 && name[1] != r->at[1])) continue;
        if (r->range_count > first && r->ranges[r->range_count - 1].high == code_point - 1) {
            r->ranges[r->range_count - 1].high = code_point;
        } else {
            add_range(r, code_point, code_point);
        }
    }
    if (r->range_count == first)
        reject_pattern(r, "has a \\p that is not a general category such as L or Nd");
    r->at += n + 1;
}

/* Called after a backslash. If a class escape such as \d follows, adds its ranges and returns
 * true. */
static bool add_class(regex_parser *r) {
    static const code_point_range WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const code_point_range SPACE[] = {
        {'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
        {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    if (!*r->at || !strchr("dDwWsSpP", *r->at)) return false;
    int letter = (unsigned char)*r->at++, name = tolower(letter);
    size_t first = r->range_count;
    size_t n = name == 'd' ? 1 : name == 'w' ? COUNT_OF(WORD) : name == 's' ? COUNT_OF(SPACE) : 0;
    const code_point_range *ranges = name == 's' ? SPACE : WORD;
    for (size_t i = 0; i < n; i++) add_range(r, ranges[i].low, ranges[i].high);
    if (name == 'p') add_category(r);
    if (letter != name) invert_ranges(r, first);
    return true;
}

static int32_t parse_hex(regex_parser *r, int min_digits, int max_digits) {
    char digits[8] = "";
    int n = 0;
    while (n < max_digits && isxdigit((unsigned char)*r->at)) digits[n++] = *r->at++;
    long code_point = strtol(digits, nullptr, 16);
    if (n < min_digits || code_point > MAX_CODE_POINT) reject_pattern(r, "has a malformed escape");
    return (int32_t)code_point;
}

/* Called after a backslash. Returns the escaped code point. */
static int32_t parse_escape(regex_parser *r, bool is_in_class) {
    static const char ESCAPE_LETTERS[] = "nrtfv0", ESCAPE_VALUES[] = "\n\r\t\f\v";
    if (consume_text(r, "x")) return parse_hex(r, 2, 2);
    if (consume_text(r, "u{")) {
        int32_t code_point = parse_hex(r, 1, 6);
        if (!consume_text(r, "}")) reject_pattern(r, "has a malformed escape");
        return code_point;
    }
    if (consume_text(r, "u")) {
        int32_t unit = parse_hex(r, 4, 4);
        if (unit >> 10 != 0xd800 >> 10 || !consume_text(r, "\\u")) return unit;
        return 0x10000 + ((unit & 0x3ff) << 10 | (parse_hex(r, 4, 4) & 0x3ff));
    }
    if (is_in_class && consume_text(r, "b")) return '\b';
    int32_t code_point = consume_code_point(r);
    if (code_point > 0x7f || !isalnum(code_point)) return code_point;
    const char *name = strchr(ESCAPE_LETTERS, code_point);
    if (!name) reject_pattern(r, "has an escape, such as \\b or \\1, that cannot be enforced");
    return ESCAPE_VALUES[name - ESCAPE_LETTERS];
}

/* Returns one code point, or -1 after adding the ranges of a class escape. */
static int32_t parse_class_atom(regex_parser *r, bool is_in_class) {
    if (!consume_text(r, "\\")) return consume_code_point(r);
    return add_class(r) ? -1 : parse_escape(r, is_in_class);
}

static void parse_class(regex_parser *r) {
    bool is_inverted = consume_text(r, "^");
    while (!consume_text(r, "]")) {
        if (consume_text(r, "[:")) reject_pattern(r, "has a POSIX class, which ECMAScript lacks");
        int32_t low = parse_class_atom(r, true), high = low;
        if (low < 0) continue;
        if (r->at[0] == '-' && r->at[1] != ']') {
            r->at++;
            high = parse_class_atom(r, true);
            if (high < low) reject_pattern(r, "has a malformed range");
        }
        add_range(r, low, high);
    }
    if (is_inverted) invert_ranges(r, 0);
}

static expr parse_characters(regex_parser *r) {
    r->range_count = 0;
    if (consume_text(r, "[")) {
        parse_class(r);
    } else if (consume_text(r, ".")) {
        add_range(r, '\n', '\n');
        add_range(r, '\r', '\r');
        add_range(r, 0x2028, 0x2029);
        invert_ranges(r, 0);
    } else {
        int32_t code_point = parse_class_atom(r, false);
        if (code_point >= 0) add_range(r, code_point, code_point);
    }
    expr_pool *p = r->c->pool;
    size_t base = p->operand_stack.n;
    for (size_t i = 0; i < r->range_count; i++) {
        expr_push(p,
                  characters_compile_range(r->c, r->ranges[i].low, r->ranges[i].high, r->encoding));
    }
    return expr_join(p, KIND_OR, base);
}

static regex_node *create_node(regex_parser *r, regex_node_kind kind, expr expression,
                               regex_node *last_child) {
    regex_node *node = compiler_alloc(r->c, 1, sizeof *node);
    *node = (regex_node){kind, expression, last_child};
    return node;
}

/* Creates a sequence or alternation. Without assertions it collapses to REGEX_EXPR. */
static regex_node *create_group(regex_parser *r, regex_node_kind kind, regex_node *last_child) {
    expr_pool *p = r->c->pool;
    for (const regex_node *child = last_child; child; child = child->previous) {
        if (child->kind != REGEX_EXPR) return create_node(r, kind, 0, last_child);
    }
    size_t base = p->operand_stack.n;
    expr sequence = EXPR_EMPTY;
    for (const regex_node *child = last_child; child; child = child->previous) {
        if (kind == REGEX_ALTERNATION) expr_push(p, child->expression);
        if (kind == REGEX_SEQUENCE) sequence = expr_concat(p, child->expression, sequence);
    }
    return create_node(r, REGEX_EXPR,
                       kind == REGEX_ALTERNATION ? expr_join(p, KIND_OR, base) : sequence, nullptr);
}

static regex_node *parse_alternation(regex_parser *r);

static regex_node *parse_atom(regex_parser *r) {
    if (consume_text(r, "^") || consume_text(r, "\\A"))
        return create_node(r, REGEX_START_ANCHOR, 0, nullptr);
    if (consume_text(r, "$") || consume_text(r, "\\z") || consume_text(r, "\\Z"))
        return create_node(r, REGEX_END_ANCHOR, 0, nullptr);
    if (strchr("*+?", *r->at)) reject_pattern(r, "has a quantifier without an operand");
    if (!consume_text(r, "(")) return create_node(r, REGEX_EXPR, parse_characters(r), nullptr);
    regex_node_kind kind = consume_text(r, "?=")   ? REGEX_LOOKAHEAD
                           : consume_text(r, "?!") ? REGEX_NEGATIVE_LOOKAHEAD
                                                   : REGEX_EXPR;
    if (consume_text(r, "?<=") || consume_text(r, "?<!"))
        reject_pattern(r, "has a lookbehind, which cannot be enforced");
    if (consume_text(r, "?<") || consume_text(r, "?P<")) {
        while (consume_code_point(r) != '>') continue;
    } else if (!consume_text(r, "?:") && *r->at == '?') {
        reject_pattern(r, "has flags, which cannot be enforced");
    }
    regex_node *inner = parse_alternation(r);
    if (!consume_text(r, ")")) reject_pattern(r, "has a ( that is not closed");
    return kind == REGEX_EXPR ? inner : create_node(r, kind, 0, inner);
}

static uint32_t parse_count(regex_parser *r, uint32_t default_value) {
    if (!isdigit((unsigned char)*r->at)) return default_value;
    unsigned long count = strtoul(r->at, (char **)&r->at, 10);
    return (uint32_t)MIN(count, INT32_MAX);
}

static bool parse_quantifier(regex_parser *r, uint32_t *min, uint32_t *max) {
    *min = *r->at == '+';
    *max = *r->at == '?' ? 1 : UNBOUNDED;
    if (consume_text(r, "*") || consume_text(r, "+") || consume_text(r, "?")) return true;
    const char *start = r->at;
    if (consume_text(r, "{") && *r->at != '}') {
        *min = parse_count(r, 0);
        *max = consume_text(r, ",") ? parse_count(r, UNBOUNDED) : *min;
        if (consume_text(r, "}")) return true;
    }
    r->at = start;
    return false;
}

static regex_node *parse_term(regex_parser *r) {
    regex_node *atom = parse_atom(r);
    uint32_t min, max;
    if (!parse_quantifier(r, &min, &max)) return atom;
    consume_text(r, "?"); /* A lazy repeat matches the same strings. */
    if (atom->kind == REGEX_EXPR) {
        atom->expression = expr_repeat(r->c->pool, atom->expression, min, max);
        return atom;
    }
    if (min != 0 || max != 1)
        reject_pattern(r, "repeats an anchor or lookahead, which cannot be enforced");
    atom->previous = create_node(r, REGEX_EXPR, EXPR_EMPTY, nullptr);
    return create_node(r, REGEX_ALTERNATION, 0, atom);
}

static regex_node *parse_alternation(regex_parser *r) {
    compiler_enter(r->c);
    regex_node *last_branch = nullptr;
    do {
        regex_node *last = nullptr;
        while (*r->at && *r->at != '|' && *r->at != ')') {
            regex_node *term = parse_term(r);
            term->previous = last;
            last = term;
        }
        regex_node *branch = create_group(r, REGEX_SEQUENCE, last);
        branch->previous = last_branch;
        last_branch = branch;
    } while (consume_text(r, "|"));
    r->c->depth--;
    return create_group(r, REGEX_ALTERNATION, last_branch);
}

/* Whether a node starts at the beginning of the string, after it, or either, depending on the
 * input. */
typedef enum { AT_START, PAST_START, MAYBE_AT_START } position;

static position get_position_after(const expr_pool *p, const regex_node *x, position before) {
    if (before == PAST_START || (x->kind != REGEX_EXPR && x->kind < REGEX_SEQUENCE)) return before;
    return x->kind == REGEX_EXPR && !p->nodes.items[x->expression].is_nullable ? PAST_START
                                                                               : MAYBE_AT_START;
}

static expr compile_node(regex_parser *r, const regex_node *x, position at, expr rest);

static expr compile_sequence(regex_parser *r, const regex_node *last, position at, expr rest) {
    size_t n = 0;
    for (const regex_node *x = last; x; x = x->previous) n++;
    struct {
        const regex_node *x;
        position at;
    } *terms = compiler_alloc(r->c, n, sizeof *terms);
    for (size_t i = n; last; last = last->previous) terms[--i].x = last;
    for (size_t i = 0; i < n; i++) {
        terms[i].at = i ? get_position_after(r->c->pool, terms[i - 1].x, terms[i - 1].at) : at;
    }
    while (n--) rest = compile_node(r, terms[n].x, terms[n].at, rest);
    return rest;
}

static expr compile_node(regex_parser *r, const regex_node *x, position at, expr rest) {
    expr_pool *p = r->c->pool;
    size_t base = p->operand_stack.n;
    switch (x->kind) {
    case REGEX_EXPR: return expr_concat(p, x->expression, rest);
    case REGEX_START_ANCHOR:
        if (at == MAYBE_AT_START)
            reject_pattern(r, "has a ^ after optional text, which cannot be enforced");
        return at == AT_START ? rest : EXPR_NOTHING;
    case REGEX_END_ANCHOR: return AND(p, EXPR_EMPTY, rest);
    case REGEX_SEQUENCE: return compile_sequence(r, x->last_child, at, rest);
    case REGEX_ALTERNATION:
        for (x = x->last_child; x; x = x->previous) expr_push(p, compile_node(r, x, at, rest));
        return expr_join(p, KIND_OR, base);
    default: {
        expr lookahead = compile_node(r, x->last_child, at, EXPR_ANYTHING);
        return AND(p, x->kind == REGEX_LOOKAHEAD ? lookahead : expr_not(p, lookahead), rest);
    }
    }
}

expr regex_compile(compiler *c, const char *pattern, string_encoding encoding) {
    code_point_range ranges[MAX_RANGES];
    regex_parser r = {c, pattern, pattern, encoding, ranges};
    expr_pool *p = c->pool;
    pool_charge_work(p, strlen(pattern));
    const regex_node *root = parse_alternation(&r);
    if (*r.at) reject_pattern(&r, "has an unmatched )");
    expr skipped = expr_repeat(p, c->any_char[encoding], 1, UNBOUNDED);
    expr later = expr_concat(p, skipped, compile_node(&r, root, PAST_START, EXPR_ANYTHING));
    return OR(p, later, compile_node(&r, root, AT_START, EXPR_ANYTHING));
}

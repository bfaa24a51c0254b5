/* A recursive descent parser that builds a template's AST, with Jinja's operator precedence. */
#include "text/jinja/syntax.h"

constexpr int MAX_PARSE_BYTES = 256 << 20;

typedef struct {
    jinja_context *c;
    const lexeme *at;
    bool in_loop;
} parser;

#define NEW_NODE(p, node_kind, ...)                                                                \
    JINJA_NEW((p)->c, node, .kind = (node_kind), .line = (p)->c->line, __VA_ARGS__)

/* Links `item` in at `tail`, and returns the new tail. */
static node **append_node(node **tail, node *item) {
    *tail = item;
    return &item->next;
}

static value advance(parser *p) {
    const lexeme *taken = p->at;
    p->c->line = taken->line;
    p->at = taken->next;
    return taken->value;
}

static bool is_word(const lexeme *x, const char *text) {
    return (x->kind == LEXEME_NAME || x->kind == LEXEME_SYMBOL) && string_equals(x->value, text);
}

static bool accept(parser *p, const char *text) {
    if (!is_word(p->at, text)) return false;
    advance(p);
    return true;
}

[[noreturn]] static void fail_expecting(parser *p, const char *expected) {
    lexeme_kind kind = p->at->kind;
    value found = advance(p);
    jinja_fail(p->c, "expected %s, found %.60s", expected,
               kind == LEXEME_END     ? "the end of the template"
               : kind == LEXEME_CLOSE ? "the end of the tag"
                                      : string_to_utf8(p->c, value_to_repr(p->c, found)));
}

static void expect(parser *p, const char *text) {
    if (!accept(p, text)) fail_expecting(p, text);
}

static value expect_name(parser *p) {
    if (p->at->kind != LEXEME_NAME) fail_expecting(p, "a name");
    return advance(p);
}

static void expect_close(parser *p) {
    if (p->at->kind != LEXEME_CLOSE) fail_expecting(p, "the end of the tag");
    advance(p);
}

/* Whether another item follows in a bracketed list whose first item is `first`. */
static bool has_item(parser *p, const node *first, const char *close) {
    if (accept(p, close)) return false;
    if (first && !accept(p, ",")) fail_expecting(p, close);
    return !first || !accept(p, close);
}

static node *parse_expression(parser *p);

/* "a, b" is a tuple; a single item without a comma is not. */
static node *parse_tuple(parser *p, node *(*item)(parser *)) {
    node *first = item(p), **tail = &first->next;
    if (!is_word(p->at, ",")) return first;
    while (accept(p, ",") && p->at->kind != LEXEME_CLOSE && !is_word(p->at, ")") &&
           !is_word(p->at, "in")) {
        tail = append_node(tail, item(p));
    }
    return NEW_NODE(p, NODE_LIST, .variant = SUBTYPE_TUPLE, .a = first);
}

static node *create_literal(parser *p, value v) {
    return NEW_NODE(p, NODE_LITERAL, .value = v);
}

static node *parse_primary(parser *p) {
    if (accept(p, "true") || accept(p, "True")) return create_literal(p, BOOL_VALUE(true));
    if (accept(p, "false") || accept(p, "False")) return create_literal(p, BOOL_VALUE(false));
    if (accept(p, "none") || accept(p, "None")) return create_literal(p, NONE);
    if (p->at->kind == LEXEME_NAME) {
        value name = advance(p);
        return NEW_NODE(p, NODE_NAME, .value = name);
    }
    if (p->at->kind == LEXEME_LITERAL) {
        value v = advance(p);
        if (v.kind != VALUE_STRING) return create_literal(p, v);
        while (p->at->kind == LEXEME_LITERAL && p->at->value.kind == VALUE_STRING) {
            string_append(p->c, &v, advance(p));
        }
        return create_literal(p, string_freeze(p->c, v));
    }
    if (accept(p, "(")) {
        if (accept(p, ")")) return NEW_NODE(p, NODE_LIST, .variant = SUBTYPE_TUPLE);
        node *inner = parse_tuple(p, parse_expression);
        expect(p, ")");
        return inner;
    }
    bool is_dict = accept(p, "{");
    if (!is_dict && !accept(p, "[")) fail_expecting(p, "an expression");
    node *n = NEW_NODE(p, is_dict ? NODE_DICT : NODE_LIST, .a = nullptr), **tail = &n->a;
    while (has_item(p, n->a, is_dict ? "}" : "]")) {
        tail = append_node(tail, parse_expression(p));
        if (!is_dict) continue;
        expect(p, ":");
        tail = append_node(tail, parse_expression(p));
    }
    return n;
}

/* Called after the opening parenthesis. */
static node *parse_arguments(parser *p) {
    node *first = nullptr, **tail = &first;
    while (has_item(p, first, ")")) {
        if (p->at->kind == LEXEME_NAME && is_word(p->at->next, "=")) {
            value name = advance(p);
            advance(p);
            node *operand = parse_expression(p);
            tail = append_node(tail, NEW_NODE(p, NODE_NAMED, .value = name, .a = operand));
        } else {
            tail = append_node(tail, parse_expression(p));
        }
    }
    return first;
}

static node *parse_slice_bound(parser *p) {
    return is_word(p->at, ":") || is_word(p->at, "]") ? create_literal(p, NONE)
                                                      : parse_expression(p);
}

static node *parse_subscript(parser *p, node *object) {
    node *index = is_word(p->at, ":") ? create_literal(p, NONE) : parse_expression(p);
    bool is_slice = accept(p, ":");
    if (is_slice) {
        index->next = parse_slice_bound(p);
        index->next->next = accept(p, ":") ? parse_slice_bound(p) : create_literal(p, NONE);
    }
    expect(p, "]");
    return NEW_NODE(p, is_slice ? NODE_SLICE : NODE_ITEM, .a = object, .b = index);
}

static node *parse_postfix(parser *p, node *n) {
    for (;;) {
        if (accept(p, "[")) {
            n = parse_subscript(p, n);
        } else if (accept(p, "(")) {
            n = NEW_NODE(p, NODE_CALL, .a = n);
            n->b = parse_arguments(p);
        } else if (accept(p, ".")) {
            value name = p->at->value.kind == VALUE_INT ? advance(p) : expect_name(p);
            n = NEW_NODE(p, NODE_ATTRIBUTE, .a = n, .value = name);
        } else {
            return n;
        }
    }
}

static node *parse_filter(parser *p, node *input) {
    value name = expect_name(p);
    node *n = NEW_NODE(p, NODE_FILTER, .a = input, .value = name);
    if (accept(p, "(")) n->b = parse_arguments(p);
    return n;
}

static node *parse_test(parser *p, node *input) {
    bool negated = accept(p, "not");
    value name = expect_name(p);
    node *n = NEW_NODE(p, NODE_TEST, .a = input, .value = name);
    const lexeme *x = p->at;
    if (accept(p, "(")) {
        n->b = parse_arguments(p);
    } else if (x->kind == LEXEME_LITERAL || is_word(x, "[") || is_word(x, "{") ||
               (x->kind == LEXEME_NAME && !is_word(x, "else") && !is_word(x, "or") &&
                !is_word(x, "and"))) {
        n->b = parse_postfix(p, parse_primary(p));
    }
    return negated ? NEW_NODE(p, NODE_NOT, .a = n) : n;
}

static node *parse_unary(parser *p) {
    int sign = accept(p, "-") ? -1 : accept(p, "+");
    if (!sign) return parse_postfix(p, parse_primary(p));
    jinja_enter(p->c);
    node *operation = NEW_NODE(p, NODE_OPERATION, .variant = OP_MULTIPLY);
    operation->a = parse_unary(p);
    p->c->depth--;
    return NEW_NODE(p, NODE_OPERATORS, .a = create_literal(p, INT_VALUE(sign)), .b = operation);
}

static node *parse_operand(parser *p) {
    for (node *n = parse_unary(p);;) {
        if (accept(p, "|")) {
            n = parse_filter(p, n);
        } else if (accept(p, "is")) {
            n = parse_test(p, n);
        } else {
            return n;
        }
    }
}

constexpr int PRECEDENCE_COUNT = 5;
static const struct {
    const char *symbol;
    int precedence; /* higher binds tighter */
} OPERATORS[] = {
    [OP_EQ] = {"==", 0},    [OP_NE] = {"!=", 0},
    [OP_LT] = {"<", 0},     [OP_LE] = {"<=", 0},
    [OP_GT] = {">", 0},     [OP_GE] = {">=", 0},
    [OP_IN] = {"in", 0},    [OP_NOT_IN] = {"not", 0},
    [OP_ADD] = {"+", 1},    [OP_SUBTRACT] = {"-", 1},
    [OP_CONCAT] = {"~", 2}, [OP_MULTIPLY] = {"*", 3},
    [OP_DIVIDE] = {"/", 3}, [OP_FLOOR_DIVIDE] = {"//", 3},
    [OP_MODULO] = {"%", 3}, [OP_POWER] = {"**", 4},
};

static int accept_operator(parser *p, int precedence) {
    for (int op = 0; op < (int)COUNT_OF(OPERATORS); op++) {
        if (OPERATORS[op].precedence != precedence || !accept(p, OPERATORS[op].symbol)) continue;
        if (op == OP_NOT_IN) expect(p, "in");
        return op;
    }
    return -1;
}

static node *parse_operators(parser *p, int precedence) {
    if (precedence == PRECEDENCE_COUNT) return parse_operand(p);
    node *left = parse_operators(p, precedence + 1), *operations = nullptr, **tail = &operations;
    for (int op; (op = accept_operator(p, precedence)) >= 0;) {
        node *operation = NEW_NODE(p, NODE_OPERATION, .variant = op);
        operation->a = parse_operators(p, precedence + 1);
        tail = append_node(tail, operation);
    }
    return operations
               ? NEW_NODE(p, NODE_OPERATORS, .variant = precedence == 0, .a = left, .b = operations)
               : left;
}

static node *parse_not(parser *p) {
    jinja_enter(p->c);
    node *n = accept(p, "not") ? NEW_NODE(p, NODE_NOT, .a = parse_not(p)) : parse_operators(p, 0);
    p->c->depth--;
    return n;
}

static node *parse_and(parser *p) {
    node *n = parse_not(p);
    while (accept(p, "and")) n = NEW_NODE(p, NODE_AND, .a = n, .b = parse_not(p));
    return n;
}

static node *parse_or(parser *p) {
    node *n = parse_and(p);
    while (accept(p, "or")) n = NEW_NODE(p, NODE_OR, .a = n, .b = parse_and(p));
    return n;
}

static node *parse_expression(parser *p) {
    jinja_enter(p->c);
    node *n = parse_or(p);
    while (accept(p, "if")) {
        n = NEW_NODE(p, NODE_CONDITIONAL, .a = parse_or(p), .b = n);
        if (accept(p, "else")) n->c = parse_expression(p);
    }
    p->c->depth--;
    return n;
}

static node *parse_target(parser *p) {
    jinja_enter(p->c);
    node *n;
    if (accept(p, "(")) {
        n = parse_tuple(p, parse_target);
        expect(p, ")");
    } else {
        n = NEW_NODE(p, NODE_NAME, .value = expect_name(p));
        if (accept(p, ".")) n = NEW_NODE(p, NODE_ATTRIBUTE, .a = n, .value = expect_name(p));
    }
    p->c->depth--;
    return n;
}

static node *parse_statements(parser *p);

/* Consumes the end of the opening tag and parses the body, stopping at the keyword of the next
 * end, else or elif tag. */
static node *parse_block(parser *p, bool in_loop) {
    expect_close(p);
    bool outer = p->in_loop;
    p->in_loop = in_loop;
    node *body = parse_statements(p);
    p->in_loop = outer;
    advance(p);
    return body;
}

static node *parse_if(parser *p) {
    node *first = nullptr, **slot = &first;
    do {
        node *branch = *slot = NEW_NODE(p, NODE_IF, .a = parse_tuple(p, parse_expression));
        branch->b = parse_block(p, p->in_loop);
        slot = &branch->c;
    } while (accept(p, "elif"));
    if (accept(p, "else")) *slot = parse_block(p, p->in_loop);
    expect(p, "endif");
    return first;
}

static node *parse_for(parser *p) {
    node *n = NEW_NODE(p, NODE_FOR, .a = parse_tuple(p, parse_target));
    expect(p, "in");
    n->b = parse_tuple(p, parse_or);
    if (accept(p, "if")) n->d = parse_expression(p);
    if (accept(p, "recursive")) jinja_fail(p->c, "recursive loops are not supported");
    n->c = parse_block(p, true);
    if (accept(p, "else")) n->e = parse_block(p, p->in_loop);
    expect(p, "endfor");
    return n;
}

/* Parses a block whose output, passed through the filters in its opening tag, becomes a value. */
static node *parse_capture(parser *p, bool starts_with_filter, const char *end) {
    node *capture = NEW_NODE(p, NODE_CAPTURE, .a = nullptr);
    node *n = starts_with_filter ? parse_filter(p, capture) : capture;
    while (accept(p, "|")) n = parse_filter(p, n);
    capture->a = parse_block(p, false);
    expect(p, end);
    return n;
}

static node *parse_set(parser *p) {
    node *n = NEW_NODE(p, NODE_SET, .a = parse_tuple(p, parse_target));
    n->b = accept(p, "=") ? parse_tuple(p, parse_expression) : parse_capture(p, false, "endset");
    return n;
}

/* Called after the opening parenthesis. */
static node *parse_parameters(parser *p) {
    node *first = nullptr, **tail = &first;
    while (has_item(p, first, ")")) {
        node *parameter = NEW_NODE(p, NODE_NAMED, .value = expect_name(p));
        if (accept(p, "=")) parameter->a = parse_expression(p);
        tail = append_node(tail, parameter);
    }
    return first;
}

static node *parse_macro(parser *p) {
    node *macro = NEW_NODE(p, NODE_MACRO, .value = expect_name(p));
    expect(p, "(");
    macro->a = parse_parameters(p);
    macro->b = parse_block(p, false);
    expect(p, "endmacro");
    return NEW_NODE(p, NODE_SET, .a = NEW_NODE(p, NODE_NAME, .value = macro->value), .b = macro);
}

/* The block becomes a macro, passed as the argument `caller`. */
static node *parse_call(parser *p) {
    node *caller =
        NEW_NODE(p, NODE_MACRO, .value = string_freeze(p->c, string_create(p->c, "caller")));
    if (accept(p, "(")) caller->a = parse_parameters(p);
    node *call = parse_expression(p);
    if (call->kind != NODE_CALL) jinja_fail(p->c, "call needs a macro call");
    caller->b = parse_block(p, false);
    expect(p, "endcall");
    call->b = NEW_NODE(p, NODE_NAMED, .value = caller->value, .a = caller, .next = call->b);
    return NEW_NODE(p, NODE_OUTPUT, .a = call);
}

static node *parse_with(parser *p) {
    node *names = NEW_NODE(p, NODE_LIST, .a = nullptr),
         *values = NEW_NODE(p, NODE_LIST, .a = nullptr);
    for (node **name = &names->a, **operand = &values->a; p->at->kind != LEXEME_CLOSE;) {
        if (name != &names->a) expect(p, ",");
        name = append_node(name, parse_target(p));
        expect(p, "=");
        operand = append_node(operand, parse_expression(p));
    }
    node *body = NEW_NODE(p, NODE_SET, .a = names, .b = values);
    body->next = parse_block(p, p->in_loop);
    expect(p, "endwith");
    return NEW_NODE(p, NODE_SCOPE, .a = body);
}

static node *parse_statement(parser *p) {
    if (accept(p, "if")) return parse_if(p);
    if (accept(p, "for")) return parse_for(p);
    if (accept(p, "set")) return parse_set(p);
    if (accept(p, "macro")) return parse_macro(p);
    if (accept(p, "call")) return parse_call(p);
    if (accept(p, "with")) return parse_with(p);
    if (accept(p, "filter"))
        return NEW_NODE(p, NODE_OUTPUT, .a = parse_capture(p, true, "endfilter"));
    /* transformers uses this tag to mark assistant text for training masks. */
    if (accept(p, "generation")) {
        return NEW_NODE(p, NODE_OUTPUT, .a = parse_capture(p, false, "endgeneration"));
    }
    value name = expect_name(p);
    if (!string_equals(name, "break") && !string_equals(name, "continue")) {
        jinja_fail(p->c, "the tag '%s' is not supported", string_to_utf8(p->c, name));
    }
    if (!p->in_loop) jinja_fail(p->c, "%s is outside a loop", string_to_utf8(p->c, name));
    return NEW_NODE(p, string_equals(name, "break") ? NODE_BREAK : NODE_CONTINUE, .a = nullptr);
}

static bool ends_block(const lexeme *x) {
    const lexeme *word = x->next;
    return x->kind == LEXEME_END ||
           (x->kind == LEXEME_STATEMENT && word->kind == LEXEME_NAME &&
            (is_word(word, "elif") || is_word(word, "else") ||
             string_equals(string_slice(word->value, 0, MIN(word->value.n, 3)), "end")));
}

static node *parse_statements(parser *p) {
    jinja_enter(p->c);
    node *first = nullptr, **tail = &first;
    while (!ends_block(p->at)) {
        lexeme_kind kind = p->at->kind;
        value text = advance(p);
        if (kind == LEXEME_TEXT) {
            tail = append_node(tail, NEW_NODE(p, NODE_OUTPUT, .a = create_literal(p, text)));
            continue;
        }
        tail =
            append_node(tail, kind == LEXEME_OUTPUT
                                  ? NEW_NODE(p, NODE_OUTPUT, .a = parse_tuple(p, parse_expression))
                                  : parse_statement(p));
        expect_close(p);
    }
    p->c->depth--;
    return first;
}

static bool try_parse(jinja_template *t, const char *source, size_t n) {
    if (setjmp(t->memory.on_failure)) return false;
    if (n > JINJA_MAX_SOURCE_BYTES) jinja_fail(&t->memory, "the template is over 1 MiB");
    parser p = {&t->memory, jinja_lex(&t->memory, source, n)};
    t->body = parse_statements(&p);
    advance(&p);
    if (p.at->kind != LEXEME_END) fail_expecting(&p, "a tag that does not end a block");
    return true;
}

jinja_template *jinja_parse(const char *source, size_t n, error_msg *err) {
    jinja_template *t = mem_alloc(1, sizeof *t);
    t->memory = (jinja_context){
        .remaining_bytes = MAX_PARSE_BYTES, .remaining_work = INT64_MAX, .line = 1, .err = err};
    if (try_parse(t, source, n)) return t;
    jinja_destroy(t);
    return nullptr;
}

void jinja_destroy(jinja_template *t) {
    if (t) jinja_context_free(&t->memory);
    free(t);
}

/* Derivatives and liveness analysis. A token that leads to a dead expression must be masked,
 * because the response could never be completed. */
#include "text/grammar/expr.h"

#define NODE(e) (p->nodes.items[e])
constexpr int MAX_DEPTH = 2000; /* one JSON nesting level uses about 4 */

static void increment_depth(expr_pool *p) {
    pool_charge_work(p, 1);
    if (++p->depth > MAX_DEPTH) pool_fail(p, "the schema or the response is nested too deeply");
}

static expr derive(expr_pool *p, expr e, uint8_t byte);

/* Iterates over alternatives and nullable prefixes instead of recursing, because chains can be
 * long. */
static expr derive_alternatives(expr_pool *p, expr e, uint8_t byte) {
    size_t base = p->operand_stack.n;
    while (byte_set_has(&NODE(e).first, byte)) {
        expr_kind kind = NODE(e).kind;
        bool is_chain = kind == KIND_OR || kind == KIND_SEQUENCE;
        expr head = is_chain ? NODE(e).a : e, tail = NODE(e).b, next = derive(p, head, byte);
        if (kind == KIND_SEQUENCE) next = expr_concat(p, next, tail);
        if (next != EXPR_NOTHING) expr_push(p, next);
        if (!is_chain || (kind == KIND_SEQUENCE && !NODE(head).is_nullable)) break;
        pool_charge_work(p, 1);
        e = tail;
    }
    return expr_join(p, KIND_OR, base);
}

static expr compute_derivative(expr_pool *p, expr e, uint8_t byte) {
    uint32_t a = NODE(e).a, b = NODE(e).b, c = NODE(e).c;
    switch (NODE(e).kind) {
    case KIND_BYTE: return EXPR_EMPTY;
    case KIND_NOT: return expr_not(p, derive(p, a, byte));
    case KIND_RULE: return derive(p, p->rules.items[b], byte);
    case KIND_AND:
        a = derive(p, a, byte);
        return a == EXPR_NOTHING ? a : AND(p, a, derive(p, b, byte));
    case KIND_REPEAT: {
        expr rest = expr_repeat(p, a, b - (b > 0), c - (c != UNBOUNDED));
        return expr_concat(p, derive(p, a, byte), rest);
    }
    case KIND_MULTIPLE:
        return byte < '0' || byte > '9' ? e : expr_multiple(p, b, (10 * c + byte - '0') % b);
    default: return derive_alternatives(p, e, byte);
    }
}

static void add_transition_row(expr_pool *p) {
    vec_reserve(&p->transitions, p->transitions.n + p->class_count);
    memset(p->transitions.items + p->transitions.n, 0, p->class_count * sizeof(expr));
    p->transitions.n += p->class_count;
}

static expr get_cached_derivative(expr_pool *p, expr e, uint8_t byte) {
    if (!NODE(e).transition_offset) {
        pool_charge_work(p, p->class_count / 4);
        NODE(e).transition_offset = (uint32_t)p->transitions.n;
        add_transition_row(p);
    }
    size_t at = NODE(e).transition_offset + p->byte_to_class[byte];
    if (!p->transitions.items[at]) {
        increment_depth(p);
        expr next = compute_derivative(p, e, byte);
        p->transitions.items[at] = next;
        p->depth--;
    }
    return p->transitions.items[at];
}

static expr derive(expr_pool *p, expr e, uint8_t byte) {
    const expr_node *node = &NODE(e);
    if (!byte_set_has(&node->first, byte)) return EXPR_NOTHING;
    /* Deriving literal text is faster than a cache lookup. */
    if (node->kind == KIND_BYTE) return EXPR_EMPTY;
    if (node->kind == KIND_SEQUENCE && NODE(node->a).kind == KIND_BYTE) return node->b;
    return get_cached_derivative(p, e, byte);
}

static void push_search_node(expr_pool *p, expr e, uint32_t parent, size_t first_sibling) {
    NODE(e).visit_epoch = p->search_count;
    vec_push(&p->search_nodes, (search_node){e, parent});
    vec_push(&p->frontier, 0);
    /* Insertion sort: the sibling with the smallest distance goes on top. */
    size_t at = p->frontier.n - 1;
    for (; at > first_sibling; at--) {
        if (NODE(p->search_nodes.items[p->frontier.items[at - 1]].state).distance >
            NODE(e).distance)
            break;
        p->frontier.items[at] = p->frontier.items[at - 1];
    }
    p->frontier.items[at] = (uint32_t)p->search_nodes.n - 1;
}

/* Liveness of an intersection or complement cannot be computed from its operands, so run a
 * depth-first search over its derivatives for a live state. */
static bool search_live_state(expr_pool *p, expr start) {
    p->search_count++;
    p->search_nodes.n = p->frontier.n = 0;
    push_search_node(p, start, 0, 0);
    while (p->frontier.n) {
        uint32_t at = p->frontier.items[--p->frontier.n];
        size_t first_sibling = p->frontier.n;
        pool_charge_work(p, p->class_count / 4);
        for (uint32_t i = 0; i < p->class_count; i++) {
            expr next = derive(p, p->search_nodes.items[at].state, p->class_to_byte[i]);
            if (NODE(next).liveness == LIVENESS_LIVE) {
                for (; at; at = p->search_nodes.items[at].parent) {
                    NODE(p->search_nodes.items[at].state).liveness = LIVENESS_LIVE;
                }
                return true;
            }
            if (NODE(next).liveness == LIVENESS_UNKNOWN &&
                NODE(next).visit_epoch != p->search_count) {
                push_search_node(p, next, at, first_sibling);
            }
        }
    }
    for (size_t i = 0; i < p->search_nodes.n; i++)
        NODE(p->search_nodes.items[i].state).liveness = LIVENESS_DEAD;
    return false;
}

static bool needs_search(expr_kind kind) {
    return kind == KIND_AND || kind == KIND_NOT || kind == KIND_MULTIPLE;
}

static bool is_known_live(expr_pool *p, expr e) {
    return NODE(e).liveness == LIVENESS_LIVE;
}

static bool infer_liveness(expr_pool *p, expr e, bool (*is_live)(expr_pool *, expr)) {
    expr a = NODE(e).a, b = NODE(e).b;
    switch (NODE(e).kind) {
    case KIND_SEQUENCE: return is_live(p, b) && is_live(p, a);
    case KIND_OR:
        for (; NODE(e).kind == KIND_OR; e = NODE(e).b) {
            pool_charge_work(p, 1);
            if (is_live(p, NODE(e).a)) return true;
            if (NODE(NODE(e).b).liveness != LIVENESS_UNKNOWN) return is_known_live(p, NODE(e).b);
        }
        return is_live(p, e);
    case KIND_RULE: return is_live(p, p->rules.items[b]);
    default: return is_live(p, a);
    }
}

bool expr_is_live(expr_pool *p, expr e) {
    if (NODE(e).liveness == LIVENESS_UNKNOWN) {
        increment_depth(p);
        bool is_live = needs_search(NODE(e).kind) ? search_live_state(p, e)
                                                  : infer_liveness(p, e, expr_is_live);
        NODE(e).liveness = is_live ? LIVENESS_LIVE : LIVENESS_DEAD;
        p->depth--;
    }
    return is_known_live(p, e);
}

expr expr_advance_slow_path(expr_pool *p, expr e, uint8_t byte) {
    expr next = get_cached_derivative(p, e, byte);
    return expr_is_live(p, next) ? next : EXPR_NOTHING;
}

static void split_classes(expr_pool *p, const byte_set *set) {
    uint16_t new_classes[256][2] = {};
    p->class_count = 0;
    pool_charge_work(p, 64);
    for (int byte = 0; byte < 256; byte++) {
        uint16_t *new_class =
            &new_classes[p->byte_to_class[byte]][byte_set_has(set, (uint8_t)byte)];
        if (!*new_class) {
            p->class_to_byte[p->class_count] = (uint8_t)byte;
            *new_class = (uint16_t)++p->class_count;
        }
        p->byte_to_class[byte] = (uint8_t)(*new_class - 1);
    }
}

/* Marks the nodes reachable from `root`, except the operands of needs_search nodes, whose
 * liveness is never queried. */
static void mark_reachable(expr_pool *p, expr root) {
    size_t base = p->operand_stack.n;
    for (expr_push(p, root); p->operand_stack.n > base;) {
        expr e = p->operand_stack.items[--p->operand_stack.n];
        if (NODE(e).is_reachable) continue;
        NODE(e).is_reachable = true;
        expr_kind kind = NODE(e).kind;
        if (kind == KIND_RULE) expr_push(p, p->rules.items[NODE(e).b]);
        if (kind == KIND_SEQUENCE || kind == KIND_OR) expr_push(p, NODE(e).b);
        if (kind == KIND_SEQUENCE || kind == KIND_OR || kind == KIND_REPEAT)
            expr_push(p, NODE(e).a);
    }
}

void pool_seal(expr_pool *p, expr root) {
    for (int digit = '0'; digit <= '9'; digit++) expr_range(p, digit, digit);
    size_t n = p->sealed_node_count = (uint32_t)p->nodes.n;
    for (expr e = 1; e < n; e++) {
        if (NODE(e).kind == KIND_BYTE) split_classes(p, &NODE(e).first);
    }
    add_transition_row(p); /* row 0, shared by the nodes without cached derivatives */

    /* Least fixed point: a rule is live only if it matches a finite string. */
    mark_reachable(p, root);
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        pool_charge_work(p, n / 4);
        for (expr e = 1; e < n; e++) {
            if (!NODE(e).is_reachable || NODE(e).liveness != LIVENESS_UNKNOWN) continue;
            if (needs_search(NODE(e).kind) ? expr_is_live(p, e)
                                           : infer_liveness(p, e, is_known_live)) {
                NODE(e).liveness = LIVENESS_LIVE;
                has_changed = true;
            }
        }
    }
    for (expr e = 1; e < n; e++) {
        if (NODE(e).is_reachable && NODE(e).liveness == LIVENESS_UNKNOWN)
            NODE(e).liveness = LIVENESS_DEAD;
    }
}

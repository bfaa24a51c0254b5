/* Smart constructors: expressions are normalized and interned so that equal derivatives share an
 * id. */
#include "text/grammar/expr.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/bytes.h"

#define NODE(e) (p->nodes.items[e])
constexpr byte_set EVERY_BYTE = {{~0ull, ~0ull, ~0ull, ~0ull}};
/* recursion limit of expr_merge and expr_relax_repeats, which are only optimizations */
constexpr int MAX_REWRITE_DEPTH = 256;
constexpr uint32_t MAX_DISTANCE = 1u << 30;

void pool_fail(expr_pool *p, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(p->err->text, sizeof p->err->text, format, args);
    va_end(args);
    p->err->text[utf8_get_valid_length(p->err->text, strlen(p->err->text))] = '\0';
    p->operand_stack.n = p->depth = 0;
    longjmp(p->on_failure, 1);
}

void pool_charge_work(expr_pool *p, size_t work) {
    p->remaining_work -= (int64_t)work;
    if (p->remaining_work < 0 || p->remaining_nodes < 0)
        pool_fail(p, "the schema is too complex to enforce");
}

static expr *find_slot(expr_pool *p, const expr_node *node) {
    uint64_t hash = node->kind;
    const uint64_t parts[] = {node->a, node->b, node->c};
    bool is_byte = node->kind == KIND_BYTE;
    for (size_t i = 0; i < (is_byte ? 4 : COUNT_OF(parts)); i++) {
        hash = (hash + (is_byte ? node->first.bits[i] : parts[i])) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    for (;; hash++) {
        expr *slot = &p->slots[hash & p->slot_mask];
        const expr_node *other = &NODE(*slot);
        if (!*slot ||
            (other->kind == node->kind && other->a == node->a && other->b == node->b &&
             other->c == node->c &&
             (!is_byte || memcmp(&other->first, &node->first, sizeof node->first) == 0))) {
            return slot;
        }
    }
}

static bool is_binary(const expr_node *node) {
    return node->kind == KIND_SEQUENCE || node->kind == KIND_OR || node->kind == KIND_AND;
}

/* Computes is_nullable, first, distance and liveness from the node's operands. */
static void compute_attributes(const expr_pool *p, expr_node *node) {
    const expr_node *a = &NODE(node->a), *b = &NODE(is_binary(node) ? node->b : 0);
    uint64_t distance = (uint64_t)a->distance + b->distance;
    bool is_live = false;
    switch (node->kind) {
    case KIND_BYTE:
        is_live =
            node->first.bits[0] | node->first.bits[1] | node->first.bits[2] | node->first.bits[3];
        break;
    case KIND_EMPTY: node->is_nullable = true; break;
    case KIND_SEQUENCE:
        node->is_nullable = a->is_nullable && b->is_nullable;
        is_live = a->liveness == LIVENESS_LIVE && b->liveness == LIVENESS_LIVE;
        for (int i = 0; i < 4; i++) {
            node->first.bits[i] = a->first.bits[i] | (a->is_nullable ? b->first.bits[i] : 0);
        }
        break;
    case KIND_OR:
        node->is_nullable = a->is_nullable || b->is_nullable;
        is_live = a->liveness == LIVENESS_LIVE || b->liveness == LIVENESS_LIVE;
        distance = MIN(a->distance, b->distance);
        for (int i = 0; i < 4; i++) node->first.bits[i] = a->first.bits[i] | b->first.bits[i];
        break;
    case KIND_AND:
        node->is_nullable = a->is_nullable && b->is_nullable;
        for (int i = 0; i < 4; i++) node->first.bits[i] = a->first.bits[i] & b->first.bits[i];
        break;
    case KIND_REPEAT:
        node->is_nullable = node->b == 0;
        is_live = a->liveness == LIVENESS_LIVE;
        distance *= node->b;
        node->first = a->first;
        break;
    default:
        node->is_nullable =
            node->kind == KIND_NOT ? !a->is_nullable : node->kind == KIND_MULTIPLE && node->c == 0;
        distance = 1;
        node->first = EVERY_BYTE;
    }
    node->distance = node->is_nullable ? 0 : (uint32_t)MAX(MIN(distance, MAX_DISTANCE), 1);
    node->liveness = is_live || node->is_nullable ? LIVENESS_LIVE : LIVENESS_UNKNOWN;
}

static void rebuild_index(expr_pool *p) {
    for (p->slot_mask = 4095; p->slot_mask < 3 * p->nodes.n;) p->slot_mask = 2 * p->slot_mask + 1;
    free(p->slots);
    p->slots = mem_alloc((size_t)p->slot_mask + 1, sizeof *p->slots);
    for (expr e = 1; e < p->nodes.n; e++) *find_slot(p, &NODE(e)) = e;
}

static expr intern_node(expr_pool *p, expr_node node) {
    pool_charge_work(p, 1);
    if (2 * p->nodes.n > p->slot_mask) rebuild_index(p);
    expr *slot = find_slot(p, &node);
    if (*slot) return *slot;
    compute_attributes(p, &node);
    vec_push(&p->nodes, node);
    p->remaining_nodes--;
    return *slot = (expr)p->nodes.n - 1;
}

void pool_init(expr_pool *p) {
    *p = (expr_pool){.remaining_work = EXPR_ANYTHING, .remaining_nodes = EXPR_ANYTHING};
    vec_push(&p->nodes, (expr_node){});
    intern_node(p, (expr_node){KIND_BYTE});
    NODE(EXPR_NOTHING).liveness = LIVENESS_DEAD;
    intern_node(p, (expr_node){KIND_EMPTY});
    intern_node(p, (expr_node){KIND_NOT, .a = EXPR_NOTHING});
}

void pool_free(expr_pool *p) {
    vec_free(&p->nodes);
    vec_free(&p->rules);
    vec_free(&p->operand_stack);
    vec_free(&p->transitions);
    vec_free(&p->search_nodes);
    vec_free(&p->frontier);
    free(p->slots);
}

size_t pool_get_bytes(const expr_pool *p) {
    return p->nodes.n * sizeof(expr_node) + (p->slot_mask + p->transitions.n) * sizeof(expr);
}

/* Mark-compact: operands precede their node, and compaction preserves the order. */
void pool_collect_garbage(expr_pool *p, expr *const *roots, size_t root_count) {
    size_t n = p->nodes.n;
    expr *new_ids = mem_alloc(n, sizeof *new_ids); /* the mark flag, then the new id */
    for (size_t i = 0; i < root_count; i++) new_ids[*roots[i]] = true;
    for (size_t e = n; e-- > p->sealed_node_count;) {
        if (new_ids[e]) new_ids[NODE(e).a] = new_ids[is_binary(&NODE(e)) ? NODE(e).b : 0] = true;
    }
    p->nodes.n = 0;
    for (size_t e = 0; e < n; e++) {
        if (e >= p->sealed_node_count && !new_ids[e]) continue;
        new_ids[e] = (expr)p->nodes.n++;
        expr_node *node = &NODE(new_ids[e]);
        *node = NODE(e);
        node->a = new_ids[node->a];
        if (is_binary(node)) node->b = new_ids[node->b];
        node->transition_offset = node->mask = 0;
    }
    for (size_t i = 0; i < root_count; i++) *roots[i] = new_ids[*roots[i]];
    free(new_ids);
    p->transitions.n = p->class_count;
    rebuild_index(p);
}

expr expr_range(expr_pool *p, int low, int high) {
    expr_node node = {KIND_BYTE};
    for (int byte = low; byte <= high; byte++) node.first.bits[byte / 64] |= 1ull << byte % 64;
    return intern_node(p, node);
}

expr expr_byte_set(expr_pool *p, const char *members) {
    size_t base = p->operand_stack.n;
    for (; *members; members++) expr_push(p, expr_range(p, (uint8_t)*members, (uint8_t)*members));
    return expr_join(p, KIND_OR, base);
}

expr expr_text(expr_pool *p, const char *text) {
    size_t base = p->operand_stack.n;
    for (; *text; text++) expr_push(p, expr_range(p, (uint8_t)*text, (uint8_t)*text));
    return expr_join(p, KIND_SEQUENCE, base);
}

/* Sequences are not reassociated: a value that several alternatives expect stays one shared
 * operand, whereas flattened sequences would double in number with each nesting level. */
expr expr_concat(expr_pool *p, expr a, expr b) {
    if (a == EXPR_NOTHING || b == EXPR_NOTHING) return EXPR_NOTHING;
    if (a == EXPR_EMPTY || b == EXPR_EMPTY) return a == EXPR_EMPTY ? b : a;
    if (b == EXPR_ANYTHING && NODE(a).is_nullable) return b;
    return intern_node(p, (expr_node){KIND_SEQUENCE, .a = a, .b = b});
}

expr expr_not(expr_pool *p, expr a) {
    return NODE(a).kind == KIND_NOT ? NODE(a).a : intern_node(p, (expr_node){KIND_NOT, .a = a});
}

expr expr_repeat(expr_pool *p, expr a, uint32_t min, uint32_t max) {
    if (min > max) return EXPR_NOTHING;
    if (a == EXPR_NOTHING) return min ? EXPR_NOTHING : EXPR_EMPTY;
    if (max == 0 || a == EXPR_EMPTY) return EXPR_EMPTY;
    return intern_node(
        p, (expr_node){KIND_REPEAT, .a = a, .b = NODE(a).is_nullable ? 0 : min, .c = max});
}

expr expr_multiple(expr_pool *p, uint32_t divisor, uint32_t remainder) {
    if (divisor == 1) return EXPR_ANYTHING;
    return intern_node(p, (expr_node){KIND_MULTIPLE, .b = divisor, .c = remainder});
}

expr expr_rule(expr_pool *p) {
    vec_push(&p->rules, EXPR_NOTHING);
    return intern_node(p, (expr_node){KIND_RULE, .b = (uint32_t)p->rules.n - 1});
}

void expr_define_rule(expr_pool *p, expr rule, expr definition) {
    p->rules.items[NODE(rule).b] = definition;
    NODE(rule).first = NODE(definition).first;
}

static int compare_exprs(const void *a, const void *b) {
    return (*(const expr *)a > *(const expr *)b) - (*(const expr *)a < *(const expr *)b);
}

/* Flattens nested operands of the same `kind`, merges single-byte alternatives into one byte
 * set, and sorts the operands by id. */
static void flatten_operands(expr_pool *p, expr_kind kind, size_t base) {
    expr_node any_byte = {KIND_BYTE};
    size_t kept = base;
    for (size_t i = base; i < p->operand_stack.n; i++) {
        expr e = p->operand_stack.items[i];
        const expr_node *node = &NODE(e);
        if (node->kind == kind) {
            expr_push(p, node->b);
            e = node->a;
            node = &NODE(e);
        }
        if (kind == KIND_OR && node->kind == KIND_BYTE) {
            for (int j = 0; j < 4; j++) any_byte.first.bits[j] |= node->first.bits[j];
        } else {
            p->operand_stack.items[kept++] = e;
        }
        pool_charge_work(p, 1);
    }
    p->operand_stack.n = kept;
    if (kind == KIND_OR) expr_push(p, intern_node(p, any_byte));
    qsort(p->operand_stack.items + base, p->operand_stack.n - base, sizeof(expr), compare_exprs);
}

expr expr_join(expr_pool *p, expr_kind kind, size_t base) {
    expr identity = kind == KIND_SEQUENCE ? EXPR_EMPTY
                    : kind == KIND_OR     ? EXPR_NOTHING
                                          : EXPR_ANYTHING;
    expr absorbing = kind == KIND_OR ? EXPR_ANYTHING : EXPR_NOTHING, all = identity,
         last = identity;
    if (kind != KIND_SEQUENCE && p->operand_stack.n > base + 1) flatten_operands(p, kind, base);
    while (p->operand_stack.n > base) {
        expr e = p->operand_stack.items[--p->operand_stack.n];
        if (kind == KIND_SEQUENCE) {
            all = expr_concat(p, e, all);
        } else if (e == absorbing || all == identity) {
            all = e;
        } else if (kind == KIND_AND && e == EXPR_EMPTY) {
            all = NODE(all).is_nullable ? EXPR_EMPTY : EXPR_NOTHING;
        } else if (e != identity && e != last) {
            all = intern_node(p, (expr_node){(uint8_t)kind, .a = e, .b = all});
        }
        last = e;
        if (all == absorbing) p->operand_stack.n = base;
    }
    return all;
}

expr expr_join_list(expr_pool *p, expr_kind kind, const expr *operands, size_t n) {
    vec_append(&p->operand_stack, operands, n);
    return expr_join(p, kind, p->operand_stack.n - n);
}

/* The KIND_BYTE node that `e` starts with, or 0. */
static expr get_head(const expr_pool *p, expr e) {
    for (int i = 0; i < 8 && NODE(e).kind == KIND_SEQUENCE; i++) e = NODE(e).a;
    return NODE(e).kind == KIND_BYTE ? e : 0;
}

static expr remove_head(expr_pool *p, expr e) {
    expr a = NODE(e).a, b = NODE(e).b;
    return NODE(e).kind == KIND_BYTE ? EXPR_EMPTY : expr_concat(p, remove_head(p, a), b);
}

static expr merge_alternative(expr_pool *p, expr all, expr alternative, int32_t depth) {
    expr head =
        depth < MAX_REWRITE_DEPTH && alternative != EXPR_NOTHING ? get_head(p, alternative) : 0;
    size_t base = p->operand_stack.n;
    while (all) {
        bool is_last = NODE(all).kind != KIND_OR;
        expr choice = is_last ? all : NODE(all).a;
        all = is_last ? 0 : NODE(all).b;
        if (head && get_head(p, choice) == head) {
            expr rest = remove_head(p, choice);
            alternative = expr_concat(
                p, head, merge_alternative(p, rest, remove_head(p, alternative), depth + 1));
            head = 0;
        } else {
            expr_push(p, choice);
        }
    }
    expr_push(p, alternative);
    return expr_join(p, KIND_OR, base);
}

expr expr_merge(expr_pool *p, expr all, expr alternative) {
    return merge_alternative(p, all, alternative, 0);
}

static expr relax_repeat(expr_pool *p, expr e, const token_limits *limits) {
    const expr_node *node = &NODE(e);
    expr text = expr_strip_tag_guard(p->nodes.items, e);
    if (text != e && NODE(text).kind == KIND_REPEAT && NODE(NODE(text).a).is_any_char) {
        expr guard = node->a == text ? node->b : node->a;
        return AND(p, guard, relax_repeat(p, text, limits));
    }
    if (node->kind != KIND_REPEAT || (node->b == 0 && node->c == UNBOUNDED)) return e;
    uint32_t repeat_count = 0; /* repetitions that one token can start */
    for (int i = 0; i < 4 && repeat_count < limits->max_length; i++) {
        for (uint64_t bits = node->first.bits[i]; bits && repeat_count < limits->max_length;
             bits &= bits - 1) {
            repeat_count += limits->max_occurrences[64 * i + __builtin_ctzll(bits)];
        }
    }
    repeat_count = MIN(repeat_count, limits->max_length);
    return node->c <= repeat_count
               ? e
               : expr_repeat(p, node->a, MIN(node->b, repeat_count + 1), UNBOUNDED);
}

static expr relax_sequence(expr_pool *p, expr e, const token_limits *limits, int32_t depth) {
    if (NODE(e).kind != KIND_SEQUENCE || depth == MAX_REWRITE_DEPTH)
        return relax_repeat(p, e, limits);
    expr head = relax_sequence(p, NODE(e).a, limits, depth + 1),
         tail = relax_repeat(p, NODE(e).b, limits);
    return head == NODE(e).a && tail == NODE(e).b ? e : expr_concat(p, head, tail);
}

expr expr_relax_repeats(expr_pool *p, expr e, const token_limits *limits) {
    return relax_sequence(p, e, limits, 0);
}

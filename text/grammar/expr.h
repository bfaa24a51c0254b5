/* expr.h: expressions that denote sets of byte strings, matched with Brzozowski derivatives. The
 * derivative of an expression by a byte matches the suffixes that may follow that byte.
 * Expressions are hash-consed, so their ids are the states of a lazily built automaton. Unlike a
 * regular expression, an expression may be recursive, as nested JSON requires. Any function here
 * may longjmp through pool_fail, which leaves the pool consistent. Not thread-safe. */
#pragma once
#include <setjmp.h>

#include "base/error.h"
#include "base/mem.h"

typedef uint32_t expr;
/* These match no string, only "", and every string, respectively. */
enum { EXPR_NOTHING = 1, EXPR_EMPTY, EXPR_ANYTHING };
constexpr uint32_t UNBOUNDED = UINT32_MAX;

typedef struct {
    uint64_t bits[4];
} byte_set;

typedef enum {
    KIND_BYTE, /* one byte of `first` */
    KIND_EMPTY,
    KIND_SEQUENCE, /* a, then b */
    KIND_OR,       /* a or b; b may be a further KIND_OR, in order of id */
    KIND_AND,      /* a and b; chained like KIND_OR */
    KIND_NOT,      /* a */
    KIND_REPEAT,   /* a, from b to c times */
    KIND_RULE,     /* refers to rules[b], which never matches "" and may be recursive */
    KIND_MULTIPLE, /* strings whose digits, continuing from remainder c, form a multiple of b */
} expr_kind;

/* An expression is live if it matches at least one string. */
typedef enum { LIVENESS_UNKNOWN, LIVENESS_LIVE, LIVENESS_DEAD } expr_liveness;

typedef struct {
    uint8_t kind, liveness;
    bool is_nullable : 1;
    bool is_reachable : 1;      /* from the root passed to pool_seal */
    bool is_any_char : 1;       /* matches any one character of a string value */
    bool is_tag_guard : 1;      /* matches any text without certain tags, which all start with < */
    uint32_t transition_offset; /* offset of its derivatives in pool.transitions, or 0 */
    uint32_t a, b, c;
    uint32_t distance;    /* estimated length of its shortest string; the search heuristic */
    uint32_t visit_epoch; /* search_count of the last search that visited it */
    uint32_t mask;        /* reserved for the pool's owner; pool_collect_garbage resets it to 0 */
    byte_set first;       /* FIRST set: a superset of the bytes that its strings start with */
} expr_node;

typedef struct {
    expr state;
    uint32_t parent;
} search_node;

typedef struct {
    VEC(expr_node) nodes;
    expr *slots; /* a hash index of the nodes */
    uint32_t slot_mask;
    VEC(expr) rules, operand_stack;

    /* Byte equivalence classes: bytes that no expression distinguishes share a class. */
    uint8_t byte_to_class[256], class_to_byte[256];
    uint32_t class_count, sealed_node_count;
    VEC(expr) transitions; /* class_count derivatives per row; 0 if not yet computed */
    VEC(search_node) search_nodes;
    VEC(uint32_t) frontier;
    uint32_t search_count, depth;

    /* The owner sets these before each use. */
    int64_t remaining_work, remaining_nodes;
    error_msg *err;
    jmp_buf on_failure;
} expr_pool;

void pool_init(expr_pool *p);
void pool_free(expr_pool *p);
size_t pool_get_bytes(const expr_pool *p);
/* Drops all cached derivatives, and the nodes created since pool_seal that are unreachable from
 * `roots`. Updates `roots` to the new ids. */
void pool_collect_garbage(expr_pool *p, expr *const *roots, size_t root_count);
[[gnu::format(printf, 2, 3), noreturn]] void pool_fail(expr_pool *p, const char *format, ...);
void pool_charge_work(expr_pool *p, size_t work);

static inline bool byte_set_has(const byte_set *set, uint8_t byte) {
    return set->bits[byte / 64] >> byte % 64 & 1;
}

expr expr_range(expr_pool *p, int low, int high); /* One byte. */
expr expr_byte_set(expr_pool *p, const char *members);
expr expr_text(expr_pool *p, const char *text);
expr expr_concat(expr_pool *p, expr a, expr b);
expr expr_not(expr_pool *p, expr a);
expr expr_repeat(expr_pool *p, expr a, uint32_t min, uint32_t max);
expr expr_multiple(expr_pool *p, uint32_t divisor, uint32_t remainder);
expr expr_rule(expr_pool *p); /* A forward reference; define it with expr_define_rule. */
void expr_define_rule(expr_pool *p, expr rule, expr definition);
/* Pops the operands at index `base` and above from p->operand_stack, and combines them by
 * `kind`. */
expr expr_join(expr_pool *p, expr_kind kind, size_t base);
expr expr_join_list(expr_pool *p, expr_kind kind, const expr *operands, size_t n);

/* The union of `all` and `alternative`, with common prefixes factored out as in a trie, so that
 * the cost of a derivative does not grow with the number of alternatives. */
expr expr_merge(expr_pool *p, expr all, expr alternative);

/* If `e` is the intersection of an expression and a tag guard, returns that expression; else
 * `e`. */
static inline expr expr_strip_tag_guard(const expr_node *nodes, expr e) {
    if (nodes[e].kind != KIND_AND) return e;
    return nodes[nodes[e].a].is_tag_guard   ? nodes[e].b
           : nodes[nodes[e].b].is_tag_guard ? nodes[e].a
                                            : e;
}

/* Maximum length of a token, and maximum occurrences of each byte value in one token. */
typedef struct {
    uint32_t max_length, max_occurrences[256];
} token_limits;
/* Returns an expression that allows the same next tokens as `e`, with repeat bounds that no
 * single token can reach relaxed. */
expr expr_relax_repeats(expr_pool *p, expr e, const token_limits *limits);

#define EXPR_JOIN(p, kind, ...)                                                                    \
    expr_join_list(p, kind, (expr[]){__VA_ARGS__}, sizeof((expr[]){__VA_ARGS__}) / sizeof(expr))
#define SEQ(p, ...) EXPR_JOIN(p, KIND_SEQUENCE, __VA_ARGS__)
#define OR(p, ...) EXPR_JOIN(p, KIND_OR, __VA_ARGS__)
#define AND(p, ...) EXPR_JOIN(p, KIND_AND, __VA_ARGS__)
#define OPTIONAL(p, a) OR(p, a, EXPR_EMPTY)

static inline void expr_push(expr_pool *p, expr operand) {
    vec_push(&p->operand_stack, operand);
}

/* derive.c. Call pool_seal after all rules are defined and before the functions below. */
void pool_seal(expr_pool *p, expr root);
bool expr_is_live(expr_pool *p, expr e);
expr expr_advance_slow_path(expr_pool *p, expr e, uint8_t byte);

/* The derivative of `e` by `byte`, or EXPR_NOTHING if it is not live. */
static inline expr expr_advance(expr_pool *p, expr e, uint8_t byte) {
    const expr_node *node = &p->nodes.items[e];
    if (!byte_set_has(&node->first, byte)) return EXPR_NOTHING;
    expr next = p->transitions.items[node->transition_offset + p->byte_to_class[byte]];
    return p->nodes.items[next].liveness == LIVENESS_LIVE ? next
                                                          : expr_advance_slow_path(p, e, byte);
}

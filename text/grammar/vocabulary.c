/* Tokens are traversed as a trie, so one rejected byte prunes all tokens with that prefix.
 * Pruning does not help inside JSON strings, which allow nearly every token. "Plain" tokens
 * (whole characters, none of which starts an escape or a tag) therefore have a separate trie,
 * which is replaced by precomputed masks inside a string. */
#include "text/grammar/vocabulary.h"

constexpr int MAX_PLAIN_CHARS = 32;
constexpr int MAX_TOKEN_BYTES = 1024; /* A longer token is never allowed. */

typedef struct {
    uint8_t byte;
    uint16_t depth; /* number of ancestors */
    uint32_t end;   /* index of the node after its subtree */
    int32_t token;  /* the token that ends here, or -1 */
} trie_node;

typedef VEC(trie_node) trie; /* in preorder */

struct vocabulary {
    const tokenizer *tokenizer;
    size_t word_count;
    token_limits limits;
    uint32_t *is_text, *is_eos; /* token bitmasks */
    /* [MAX_PLAIN_CHARS + 1, word_count]; row i: the plain tokens of at most i characters */
    uint32_t *plain_masks;
    trie plain, others;
};

typedef struct {
    uint64_t prefix; /* the first 8 bytes, which decide most comparisons */
    const char *text;
    uint32_t n;
    int32_t token;
} piece;

typedef VEC(piece) piece_list;

static void set_bit(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1u << token % 32;
}

static bool has_bit(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static int compare_pieces(const void *left, const void *right) {
    const piece *a = left, *b = right;
    if (a->prefix != b->prefix) return a->prefix < b->prefix ? -1 : 1;
    int order = memcmp(a->text, b->text, MIN(a->n, b->n));
    return order ? order : (int)a->n - (int)b->n;
}

static void build_trie(trie *t, piece_list *pieces) {
    if (pieces->n) qsort(pieces->items, pieces->n, sizeof(piece), compare_pieces);
    uint32_t path[MAX_TOKEN_BYTES], depth = 0;
    for (size_t i = 0; i < pieces->n; i++) {
        const piece *next = &pieces->items[i];
        /* Each token gets its own final node, even if another token has the same bytes. */
        uint32_t common_length = 0;
        while (common_length < MIN(depth, next->n - 1) &&
               t->items[path[common_length]].byte == (uint8_t)next->text[common_length]) {
            common_length++;
        }
        while (depth > common_length) t->items[path[--depth]].end = (uint32_t)t->n;
        for (; depth < next->n; depth++) {
            path[depth] = (uint32_t)t->n;
            vec_push(t, (trie_node){(uint8_t)next->text[depth], (uint16_t)depth,
                                    .token = depth + 1 == next->n ? next->token : -1});
        }
    }
    while (depth) t->items[path[--depth]].end = (uint32_t)t->n;
    vec_free(pieces);
}

/* The length of `text` in characters, or SIZE_MAX if it is not plain. */
static size_t count_plain_chars(const char *text, size_t n) {
    size_t char_count = 0;
    for (size_t i = 0; i < n; i++) {
        if ((uint8_t)text[i] < ' ' || strchr("\"\\<", text[i])) return SIZE_MAX;
        char_count += (text[i] & 0xc0) != 0x80;
    }
    return utf8_get_valid_length(text, n) == n ? char_count : SIZE_MAX;
}

static void update_token_limits(token_limits *limits, const uint8_t *text, size_t n) {
    uint16_t counts[256] = {};
    limits->max_length = MAX(limits->max_length, (uint32_t)n);
    for (size_t i = 0; i < n; i++) {
        counts[text[i]]++;
        limits->max_occurrences[text[i]] = MAX(limits->max_occurrences[text[i]], counts[text[i]]);
    }
}

vocabulary *vocabulary_create(const tokenizer *t, int32_t vocab_size, const int_vec *eos_ids) {
    vocabulary *v = mem_alloc(1, sizeof *v);
    v->tokenizer = t;
    v->word_count = CEIL_DIV((size_t)vocab_size, 32);
    v->is_text = mem_alloc(v->word_count, sizeof(uint32_t));
    v->is_eos = mem_alloc(v->word_count, sizeof(uint32_t));
    v->plain_masks = mem_alloc((MAX_PLAIN_CHARS + 1) * v->word_count, sizeof(uint32_t));
    for (size_t i = 0; i < eos_ids->n; i++) {
        if (eos_ids->items[i] < vocab_size) set_bit(v->is_eos, eos_ids->items[i]);
    }
    piece_list plain = {}, others = {};
    for (int32_t token = 0; token < vocab_size; token++) {
        size_t n;
        const char *text = tokenizer_get_piece(t, token, &n);
        if (!n || n > MAX_TOKEN_BYTES || tokenizer_is_special(t, token) ||
            has_bit(v->is_eos, token)) {
            continue;
        }
        set_bit(v->is_text, token);
        update_token_limits(&v->limits, (const uint8_t *)text, n);
        piece next = {0, text, (uint32_t)n, token};
        for (size_t i = 0; i < 8; i++)
            next.prefix = next.prefix << 8 | (i < n ? (uint8_t)text[i] : 0);
        size_t char_count = count_plain_chars(text, n);
        if (char_count <= MAX_PLAIN_CHARS)
            set_bit(v->plain_masks + char_count * v->word_count, token);
        piece_list *list = char_count <= MAX_PLAIN_CHARS ? &plain : &others;
        vec_push(list, next);
    }
    for (size_t i = 0; i < MAX_PLAIN_CHARS * v->word_count; i++) {
        v->plain_masks[i + v->word_count] |= v->plain_masks[i];
    }
    build_trie(&v->plain, &plain);
    build_trie(&v->others, &others);
    return v;
}

void vocabulary_destroy(vocabulary *v) {
    if (!v) return;
    free(v->is_text);
    free(v->is_eos);
    free(v->plain_masks);
    vec_free(&v->plain);
    vec_free(&v->others);
    free(v);
}

const token_limits *vocabulary_get_token_limits(const vocabulary *v) {
    return &v->limits;
}

expr vocabulary_advance(const vocabulary *v, expr_pool *p, expr state, int32_t token) {
    if ((size_t)token >= 32 * v->word_count) return EXPR_NOTHING;
    if (has_bit(v->is_eos, token) && p->nodes.items[state].is_nullable) return EXPR_EMPTY;
    if (!has_bit(v->is_text, token)) return EXPR_NOTHING;
    size_t n;
    const char *text = tokenizer_get_piece(v->tokenizer, token, &n);
    for (size_t i = 0; i < n; i++) state = expr_advance(p, state, (uint8_t)text[i]);
    return state;
}

static bool ends_string(const expr_node *next) {
    const byte_set quote = {{1ull << '"'}}, newline = {{1ull << '\n'}};
    return !next->is_nullable && (memcmp(&next->first, &quote, sizeof quote) == 0 ||
                                  memcmp(&next->first, &newline, sizeof newline) == 0);
}

/* Returns k if `state` allows exactly the plain tokens of at most k characters, else -1. */
static int32_t get_plain_char_limit(const expr_node *nodes, expr state, int32_t remaining_depth) {
    for (; nodes[state].kind == KIND_SEQUENCE; state = nodes[state].a) {
        const expr_node *head = &nodes[expr_strip_tag_guard(nodes, nodes[state].a)];
        const expr_node *tail = &nodes[nodes[state].b];
        if (tail->liveness != LIVENESS_LIVE) return -1;
        if (head->kind == KIND_REPEAT && nodes[head->a].is_any_char && ends_string(tail)) {
            return (int32_t)MIN(head->c, MAX_PLAIN_CHARS);
        }
        if (head->is_nullable) return -1;
    }
    /* One alternative that allows all plain tokens is sufficient. */
    bool allows_all =
        nodes[state].kind == KIND_OR && remaining_depth &&
        (get_plain_char_limit(nodes, nodes[state].a, remaining_depth - 1) == MAX_PLAIN_CHARS ||
         get_plain_char_limit(nodes, nodes[state].b, remaining_depth - 1) == MAX_PLAIN_CHARS);
    return allows_all ? MAX_PLAIN_CHARS : -1;
}

static void traverse_trie(const trie *t, expr_pool *p, expr state, uint32_t *mask) {
    expr states[MAX_TOKEN_BYTES + 1];
    states[0] = state;
    for (size_t at = 0; at < t->n;) {
        const trie_node *node = &t->items[at];
        expr next = expr_advance(p, states[node->depth], node->byte);
        if (next == EXPR_NOTHING) {
            at = node->end;
            continue;
        }
        states[node->depth + 1] = next;
        if (node->token >= 0) set_bit(mask, node->token);
        at++;
    }
}

void vocabulary_fill_mask(const vocabulary *v, expr_pool *p, expr state, uint32_t *mask) {
    bool is_complete = p->nodes.items[state].is_nullable;
    int32_t char_limit = is_complete ? -1 : get_plain_char_limit(p->nodes.items, state, 8);
    const uint32_t *start = v->plain_masks + (size_t)MAX(char_limit, 0) * v->word_count;
    memcpy(mask, is_complete ? v->is_eos : start, v->word_count * sizeof *mask);
    if (char_limit < 0) traverse_trie(&v->plain, p, state, mask);
    traverse_trie(&v->others, p, state, mask);
}

/* An LRU cache of compiled grammars shared between requests, and the per-request matchers. */
#include "text/grammar/grammar.h"

#include <pthread.h>
#include <stdatomic.h>
#include <utlist.h>

#include "text/grammar/compile_spec.h"
#include "text/grammar/vocabulary.h"

constexpr int MAX_SPEC_BYTES = 1 << 20;
constexpr int MAX_COMPILE_WORK = 40000000; /* One work unit takes 5 to 20 ns. */
constexpr int MAX_COMPILE_NODES = 1000000;
/* Computing a mask blocks the engine thread, so work is rate-limited with a token bucket: each
 * call adds WORK_PER_CALL to the matcher's budget, up to MAX_WORK_BUDGET. */
constexpr int WORK_PER_CALL = 200000;
constexpr int MAX_WORK_BUDGET = 4000000;
constexpr int MAX_CALL_NODES = 500000;
/* Growth of a grammar's cached states and masks that triggers garbage collection. */
constexpr int GC_THRESHOLD_BYTES = 48 << 20;
constexpr int MAX_CACHED_BYTES = 128 << 20;
constexpr int MAX_CACHED_GRAMMARS = 64;

typedef struct {
    bytes key;
    expr start;
    _Atomic int32_t ref_count;
    _Atomic size_t byte_count;
    pthread_mutex_t lock; /* guards the fields below */
    expr_pool pool;
    size_t retained_bytes; /* byte_count after the last garbage collection */
    grammar_matcher *matchers;
    VEC(uint32_t *) masks; /* expr_node.mask is an index into this plus 1 */
} grammar;

struct grammar_cache {
    const tokenizer *tokenizer;
    int32_t vocab_size;
    int_vec eos_ids;
    pthread_mutex_t lock; /* guards the fields below */
    vocabulary *vocabulary;
    VEC(grammar *) grammars; /* LRU order: the most recently used is last */
};

struct grammar_matcher {
    const vocabulary *vocabulary;
    size_t mask_bytes;
    grammar *grammar;
    expr state; /* state, prev and next are guarded by grammar->lock */
    grammar_matcher *prev, *next;
    int64_t work_budget;
    error_msg error; /* empty if there is none */
};

static void free_masks(grammar *g) {
    while (g->masks.n) free(g->masks.items[--g->masks.n]);
}

static void release_grammar(grammar *g) {
    if (--g->ref_count) return;
    free_masks(g);
    vec_free(&g->masks);
    pool_free(&g->pool);
    bytes_free(&g->key);
    pthread_mutex_destroy(&g->lock);
    free(g);
}

grammar_cache *grammar_cache_create(const tokenizer *t, int32_t vocab_size,
                                    const int_vec *eos_ids) {
    grammar_cache *cache = mem_alloc(1, sizeof *cache);
    *cache = (grammar_cache){t, vocab_size, .lock = PTHREAD_MUTEX_INITIALIZER};
    vec_append(&cache->eos_ids, eos_ids->items, eos_ids->n);
    return cache;
}

void grammar_cache_destroy(grammar_cache *cache) {
    if (!cache) return;
    for (size_t i = 0; i < cache->grammars.n; i++) release_grammar(cache->grammars.items[i]);
    vec_free(&cache->grammars);
    vec_free(&cache->eos_ids);
    vocabulary_destroy(cache->vocabulary);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

/* Appends an injective encoding of `item`, about as long as its JSON text. */
static void add_to_key(bytes *key, const cJSON *item) {
    bytes_append(key, &(char){(char)(item ? item->type & 0x7f : 0)}, 1);
    if (!item) return;
    if (item->valuestring) {
        bytes_append(key, item->valuestring, strlen(item->valuestring) + 1);
    } else if (cJSON_IsNumber(item)) {
        bytes_printf(key, "%a%c", item->valuedouble, 0);
    }
    for (const cJSON *child = item->child; child; child = child->next) {
        add_to_key(key, child);
        if (cJSON_IsObject(item)) bytes_append(key, child->string, strlen(child->string) + 1);
    }
    bytes_append(key, "", 1);
}

static bool try_compile(grammar *g, compiler *c, const grammar_spec *spec) {
    if (setjmp(g->pool.on_failure)) return false;
    g->start = compile_spec(c, spec);
    return true;
}

/* Takes ownership of `key`. The result has a ref_count of 1. */
static grammar *compile_grammar(const grammar_spec *spec, bytes *key, error_msg *err) {
    grammar *g = mem_alloc(1, sizeof *g);
    *g = (grammar){*key, .ref_count = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
    *key = (bytes){};
    pool_init(&g->pool);
    g->pool.remaining_work = MAX_COMPILE_WORK;
    g->pool.remaining_nodes = MAX_COMPILE_NODES;
    g->pool.err = err;
    compiler c = {&g->pool};
    bool ok = try_compile(g, &c, spec);
    compiler_free(&c);
    g->byte_count = g->retained_bytes = g->key.n + pool_get_bytes(&g->pool);
    if (ok) return g;
    release_grammar(g);
    return nullptr;
}

static grammar *remove_grammar(grammar_cache *cache, size_t at) {
    grammar **items = cache->grammars.items, *g = items[at];
    memmove(items + at, items + at + 1, (--cache->grammars.n - at) * sizeof *items);
    return g;
}

/* Requires cache->lock. An evicted grammar stays allocated while matchers reference it. */
static void evict_grammars(grammar_cache *cache) {
    size_t byte_count = 0, kept_count = 0;
    for (size_t i = cache->grammars.n; i--;) {
        byte_count += cache->grammars.items[i]->byte_count;
        if (++kept_count > MAX_CACHED_GRAMMARS || byte_count > MAX_CACHED_BYTES)
            release_grammar(remove_grammar(cache, i));
    }
}

static grammar *find_or_compile(grammar_cache *cache, const grammar_spec *spec, bytes *key,
                                error_msg *err) {
    grammar *g = nullptr;
    pthread_mutex_lock(&cache->lock);
    if (!cache->vocabulary) {
        cache->vocabulary = vocabulary_create(cache->tokenizer, cache->vocab_size, &cache->eos_ids);
    }
    evict_grammars(cache);
    for (size_t i = 0; i < cache->grammars.n && !g; i++) {
        const bytes *other = &cache->grammars.items[i]->key;
        if (other->n == key->n && memcmp(other->data, key->data, key->n) == 0)
            g = remove_grammar(cache, i);
    }
    if (!g) {
        pthread_mutex_unlock(&cache->lock);
        g = compile_grammar(spec, key, err);
        pthread_mutex_lock(&cache->lock);
    }
    if (g) {
        g->ref_count++;
        vec_push(&cache->grammars, g);
    }
    pthread_mutex_unlock(&cache->lock);
    return g;
}

grammar_matcher *grammar_matcher_create(grammar_cache *cache, const grammar_spec *spec,
                                        error_msg *err) {
    bytes key = {};
    add_to_key(&key, spec->schema);
    add_to_key(&key, spec->tools);
    bytes_printf(&key, "%d %d %d %s", spec->tool_format, spec->has_one_call, !spec->tool_name,
                 spec->tool_name ? spec->tool_name : "");
    grammar *g = nullptr;
    if (key.n > MAX_SPEC_BYTES) {
        error_format(err, "the schema exceeds the limit of 1 MiB");
    } else {
        g = find_or_compile(cache, spec, &key, err);
    }
    bytes_free(&key);
    if (!g) return nullptr;
    size_t mask_bytes = CEIL_DIV((size_t)cache->vocab_size, 32) * sizeof(uint32_t);
    grammar_matcher *m =
        grammar_matcher_copy(&(grammar_matcher){cache->vocabulary, mask_bytes, g, g->start});
    release_grammar(g);
    return m;
}

grammar_matcher *grammar_matcher_copy(const grammar_matcher *m) {
    grammar *g = m->grammar;
    grammar_matcher *copy = mem_alloc(1, sizeof *copy);
    g->ref_count++;
    pthread_mutex_lock(&g->lock);
    *copy = *m;
    copy->work_budget = MAX_WORK_BUDGET;
    DL_APPEND(g->matchers, copy);
    pthread_mutex_unlock(&g->lock);
    return copy;
}

void grammar_matcher_destroy(grammar_matcher *m) {
    if (!m) return;
    pthread_mutex_lock(&m->grammar->lock);
    DL_DELETE(m->grammar->matchers, m);
    pthread_mutex_unlock(&m->grammar->lock);
    release_grammar(m->grammar);
    free(m);
}

static void collect_garbage(grammar *g) {
    VEC(expr *) states = {};
    grammar_matcher *m;
    DL_FOREACH (g->matchers, m) vec_push(&states, &m->state);
    free_masks(g);
    pool_collect_garbage(&g->pool, states.items, states.n);
    g->retained_bytes = g->key.n + pool_get_bytes(&g->pool);
    vec_free(&states);
}

static void write_mask(const grammar_matcher *m, expr state, uint32_t *mask) {
    grammar *g = m->grammar;
    /* States that differ only in a repeat count far from maxLength or maxItems share one mask. */
    state = expr_relax_repeats(&g->pool, state, vocabulary_get_token_limits(m->vocabulary));
    uint32_t mask_id = g->pool.nodes.items[state].mask;
    if (mask_id) {
        memcpy(mask, g->masks.items[mask_id - 1], m->mask_bytes);
        return;
    }
    vocabulary_fill_mask(m->vocabulary, &g->pool, state, mask);
    vec_push(&g->masks, mem_copy(mask, m->mask_bytes, 1));
    g->pool.nodes.items[state].mask = (uint32_t)g->masks.n;
}

static expr match_tokens(const grammar_matcher *m, const int32_t *tokens, int32_t n,
                         uint32_t *mask) {
    expr state = m->state;
    for (int32_t i = 0; i < n; i++) {
        state = vocabulary_advance(m->vocabulary, &m->grammar->pool, state, tokens[i]);
    }
    if (mask && state != EXPR_NOTHING) write_mask(m, state, mask);
    return state;
}

/* Returns whether `tokens` are allowed. Writes the mask that follows them or, if `mask` is
 * nullptr, advances the matcher. The work budget is per matcher, so a response that exceeds it
 * does not fail other requests that share the grammar. */
static bool try_match_tokens(grammar_matcher *m, const int32_t *tokens, int32_t n, uint32_t *mask) {
    grammar *g = m->grammar;
    expr_pool *p = &g->pool;
    pthread_mutex_lock(&g->lock);
    if (g->byte_count > g->retained_bytes + GC_THRESHOLD_BYTES) collect_garbage(g);
    p->remaining_work = MIN(m->work_budget + WORK_PER_CALL, MAX_WORK_BUDGET);
    p->remaining_nodes = MAX_CALL_NODES;
    p->err = &m->error;
    volatile expr state = EXPR_NOTHING;
    if (!setjmp(p->on_failure)) state = match_tokens(m, tokens, n, mask);
    if (!mask || m->error.text[0]) m->state = state;
    m->work_budget = p->remaining_work;
    g->byte_count = g->key.n + pool_get_bytes(p) + g->masks.n * m->mask_bytes;
    pthread_mutex_unlock(&g->lock);
    return state != EXPR_NOTHING;
}

bool grammar_matcher_accept(grammar_matcher *m, int32_t token) {
    return try_match_tokens(m, &token, 1, nullptr);
}

mask_status grammar_matcher_fill_token_mask(grammar_matcher *m, const int32_t *draft_path,
                                            int32_t draft_path_length, uint32_t *mask) {
    return try_match_tokens(m, draft_path, draft_path_length, mask) ? MASK_WRITTEN : MASK_REJECTED;
}

const char *grammar_matcher_get_error(const grammar_matcher *m) {
    return m->error.text[0] ? m->error.text : nullptr;
}

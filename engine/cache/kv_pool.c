#include "engine/cache/kv_pool.h"

#include <assert.h>
#include <utlist.h>

#include "base/hash_table.h"
#include "base/mem.h"

typedef struct cached_page {
    UT_hash_handle hh;
    struct cached_page *prev, *next; /* in lru_list while the page is unreferenced */
    int32_t page;
    prefix_id id;
    unsigned char key[]; /* the parent's prefix_id, then the page's tokens */
} cached_page;

struct kv_pool {
    int32_t page_count, free_count;
    size_t key_bytes;
    int32_t *ref_counts;  /* [page_count] */
    cached_page **cached; /* [page_count]; nullptr for a page that is not in the prefix cache */
    int_vec free_list;    /* uncached free pages; LIFO, so that resident memory is reused first */
    cached_page *by_key, *lru_list;
    prefix_id last_id;
    unsigned char *key;
};

kv_pool *kv_pool_create(int32_t page_count, int32_t page_size) {
    kv_pool *pool = mem_alloc(1, sizeof *pool);
    pool->page_count = pool->free_count = page_count;
    pool->key_bytes = sizeof(prefix_id) + (size_t)page_size * sizeof(int32_t);
    pool->ref_counts = mem_alloc((size_t)page_count, sizeof *pool->ref_counts);
    pool->cached = mem_alloc((size_t)page_count, sizeof *pool->cached);
    pool->key = mem_alloc(pool->key_bytes, 1);
    kv_pool_flush(pool);
    return pool;
}

static void clear_prefix_cache(kv_pool *pool) {
    HASH_CLEAR(hh, pool->by_key);
    pool->lru_list = nullptr;
    for (int32_t page = 0; page < pool->page_count; page++) {
        if (!pool->cached[page]) continue;
        free(pool->cached[page]);
        pool->cached[page] = nullptr;
    }
}

void kv_pool_destroy(kv_pool *pool) {
    if (!pool) return;
    clear_prefix_cache(pool);
    free(pool->ref_counts);
    free(pool->cached);
    vec_free(&pool->free_list);
    free(pool->key);
    free(pool);
}

void kv_pool_flush(kv_pool *pool) {
    assert(pool->free_count == pool->page_count);
    clear_prefix_cache(pool);
    pool->free_list.n = 0;
    for (int32_t page = pool->page_count - 1; page >= 0; page--) vec_push(&pool->free_list, page);
}

int32_t kv_pool_get_free_count(const kv_pool *pool) {
    return pool->free_count;
}

static int32_t retain_page(kv_pool *pool, int32_t page) {
    if (pool->ref_counts[page]++ == 0) pool->free_count--;
    return page;
}

int32_t kv_pool_allocate_page(kv_pool *pool) {
    if (pool->free_list.n) return retain_page(pool, pool->free_list.items[--pool->free_list.n]);
    cached_page *evicted = pool->lru_list;
    assert(evicted && pool->by_key);
    int32_t page = evicted->page;
    DL_DELETE(pool->lru_list, evicted);
    HASH_DELETE(hh, pool->by_key, evicted);
    free(evicted);
    pool->cached[page] = nullptr;
    return retain_page(pool, page);
}

void kv_pool_release_page(kv_pool *pool, int32_t page) {
    assert(pool->ref_counts[page] > 0);
    if (--pool->ref_counts[page]) return;
    pool->free_count++;
    if (pool->cached[page]) {
        DL_APPEND(pool->lru_list, pool->cached[page]);
    } else {
        vec_push(&pool->free_list, page);
    }
}

/* Also leaves the lookup key in pool->key. */
static cached_page *find_cached_page(kv_pool *pool, prefix_id prefix, const int32_t *tokens) {
    memcpy(pool->key, &prefix, sizeof prefix);
    memcpy(pool->key + sizeof prefix, tokens, pool->key_bytes - sizeof prefix);
    cached_page *found;
    HASH_FIND(hh, pool->by_key, pool->key, pool->key_bytes, found);
    return found;
}

int32_t kv_pool_match_prefix(kv_pool *pool, prefix_id *prefix, const int32_t *tokens) {
    cached_page *found = find_cached_page(pool, *prefix, tokens);
    if (!found) return -1;
    if (!pool->ref_counts[found->page]) DL_DELETE(pool->lru_list, found);
    *prefix = found->id;
    return retain_page(pool, found->page);
}

void kv_pool_cache_page(kv_pool *pool, int32_t page, prefix_id *prefix, const int32_t *tokens) {
    assert(pool->ref_counts[page] > 0 && !pool->cached[page]);
    cached_page *entry = find_cached_page(pool, *prefix, tokens);
    if (!entry) {
        entry = pool->cached[page] = mem_alloc(1, sizeof *entry + pool->key_bytes);
        entry->page = page;
        entry->id = ++pool->last_id;
        memcpy(entry->key, pool->key, pool->key_bytes);
        HASH_ADD_KEYPTR(hh, pool->by_key, entry->key, pool->key_bytes, entry);
    } else if (!pool->ref_counts[entry->page]) {
        /* An unreferenced page with the same key is already cached, and later pages chain from its
         * prefix_id. Move it to the most recently used end of the LRU list. */
        DL_DELETE(pool->lru_list, entry);
        DL_APPEND(pool->lru_list, entry);
    }
    *prefix = entry->id;
}

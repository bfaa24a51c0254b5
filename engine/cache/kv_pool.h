/* kv_pool.h: the KV page allocator, with reference counts, a prefix cache and LRU eviction.
 *
 * A page is an id in [0, page_count) that indexes the target's and the draft's KV cache on every
 * stage. The pool holds only metadata, so it needs no device. Not thread-safe. */
#pragma once
#include <stdint.h>

typedef struct kv_pool kv_pool;

/* Identifies the tokens of a sequence's leading full pages. 0 is the empty prefix. Ids are never
 * reused. */
typedef uint64_t prefix_id;

kv_pool *kv_pool_create(int32_t page_count, int32_t page_size);
void kv_pool_destroy(kv_pool *pool); /* Accepts nullptr. */

/* The number of unreferenced pages, including evictable cached pages. */
int32_t kv_pool_get_free_count(const kv_pool *pool);
/* Returns a page with a reference count of 1; the free count must be positive. Evicts the least
 * recently used cached page only if no uncached page is free. */
int32_t kv_pool_allocate_page(kv_pool *pool);
/* Decrements the reference count. Release a sequence's pages in reverse order, so that its leading
 * pages are evicted last. */
void kv_pool_release_page(kv_pool *pool, int32_t page);

/* Looks up the page that follows *prefix with tokens[0..page_size). On a hit, increments its
 * reference count, advances *prefix and returns it; otherwise returns -1. The key contains all
 * tokens, so a hash collision cannot cause a false hit. */
int32_t kv_pool_match_prefix(kv_pool *pool, prefix_id *prefix, const int32_t *tokens);
/* Adds a referenced, full page to the prefix cache and advances *prefix. The page is read-only from
 * then on. */
void kv_pool_cache_page(kv_pool *pool, int32_t page, prefix_id *prefix, const int32_t *tokens);
/* Empties the prefix cache. No page may be referenced. */
void kv_pool_flush(kv_pool *pool);

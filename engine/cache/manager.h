/* manager.h: allocates each sequence's KV pages and recurrent state, with prefix caching.
 *
 * In a hybrid model, a cached prefix is reusable only up to a state checkpoint: a snapshot of the
 * recurrent state at a page boundary. The manager chooses where to write checkpoints.
 * Not thread-safe: the scheduler owns it. */
#pragma once
#include "engine/cache/state_pool.h"
#include "engine/sequence.h"

typedef struct {
    kv_pool *pool;
    state_pool *states; /* nullptr unless the model has recurrent layers */
    int32_t page_size;
    bool prefix_cache;
} kv_cache_manager;

/* For admission: matches the longest cached prefix, sets computed_token_count to its length, and
 * allocates pages for the other tokens and a state slot. False, with nothing allocated, if fewer
 * than reserved_page_count pages would remain free or the state is not available. */
bool kv_cache_manager_allocate_sequence(kv_cache_manager *manager, sequence *seq,
                                        int32_t reserved_page_count);
/* Releases all pages and state slots of the sequence. Its cached pages become evictable. */
void kv_cache_manager_free_sequence(kv_cache_manager *manager, sequence *seq);

/* Extends the page table to cover token_count tokens. False, changing nothing, if fewer than
 * reserved_page_count pages would remain free. */
bool kv_cache_manager_allocate_pages(kv_cache_manager *manager, sequence *seq, int32_t token_count,
                                     int32_t reserved_page_count);
/* Releases the pages that held only rejected draft tokens or a draft block. */
void kv_cache_manager_free_speculative_pages(kv_cache_manager *manager, sequence *seq);
/* Adds the full pages below computed_token_count to the prefix cache. */
void kv_cache_manager_cache_full_pages(kv_cache_manager *manager, sequence *seq);

/* Reduces row_count, if necessary, so that the next prefill chunk writes at most one checkpoint. */
int32_t kv_cache_manager_limit_chunk_rows(const kv_cache_manager *manager, const sequence *seq,
                                          int32_t row_count);
/* The state slots that the sequence reads and writes in the batch being built; allocates a
 * checkpoint if one is due. chunk_row_count is the prefill chunk's length, or 0 for decode. */
batch_state kv_cache_manager_prepare_state(kv_cache_manager *manager, sequence *seq,
                                           int32_t chunk_row_count);

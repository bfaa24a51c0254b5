/* state_pool.h: allocates recurrent state slots, and caches state checkpoints with LRU eviction.
 *
 * To resume from a cached prefix, a hybrid model needs the KV pages and a checkpoint: the recurrent
 * state at the end of the prefix. A slot is an id in [0, slot_count) on every stage. The pool holds
 * only metadata. Not thread-safe.
 *
 * The sequences of a batch run concurrently. Until the next batch begins, a checkpoint that the
 * current batch reads or writes cannot be evicted, and one that it writes cannot be read. */
#pragma once
#include "engine/cache/kv_pool.h"

typedef struct state_pool state_pool;

state_pool *state_pool_create(int32_t slot_count);
void state_pool_destroy(state_pool *pool); /* Accepts nullptr. */
void state_pool_begin_batch(state_pool *pool);

/* Returns a slot with a reference count of 1, evicting the least recently used checkpoint if
 * necessary; -1 if none is available. */
int32_t state_pool_allocate_slot(state_pool *pool);
/* Decrements the reference count. */
void state_pool_release_slot(state_pool *pool, int32_t slot);

/* The slot of the checkpoint at the end of `prefix`, or -1. */
int32_t state_pool_find_checkpoint(const state_pool *pool, prefix_id prefix);
/* Increments a checkpoint's reference count. False if the current batch is still writing it. */
bool state_pool_retain_checkpoint(state_pool *pool, int32_t slot);
/* Returns a slot that the current batch must fill with the checkpoint of `prefix`; -1 if that
 * checkpoint exists or no slot is available. Overwrites the checkpoint of `superseded` in
 * preference, unless a sequence has read it. */
int32_t state_pool_allocate_checkpoint(state_pool *pool, prefix_id prefix, prefix_id superseded);

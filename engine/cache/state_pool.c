#include "engine/cache/state_pool.h"

#include <assert.h>

#include "base/mem.h"

typedef struct {
    prefix_id prefix; /* 0 unless the slot is a checkpoint */
    int32_t ref_count;
    int64_t last_used_batch; /* batch_index when the checkpoint was last read or written */
    bool was_read;
} state_slot;

struct state_pool {
    int64_t batch_index;
    int32_t slot_count;
    /* Searched linearly: each is as large as thousands of KV tokens, so there are few. */
    state_slot slots[];
};

state_pool *state_pool_create(int32_t slot_count) {
    state_pool *pool = mem_alloc(1, sizeof *pool + (size_t)slot_count * sizeof(state_slot));
    pool->batch_index = 1;
    pool->slot_count = slot_count;
    return pool;
}

void state_pool_destroy(state_pool *pool) {
    free(pool);
}

void state_pool_begin_batch(state_pool *pool) {
    pool->batch_index++;
}

static bool is_free(const state_pool *pool, int32_t slot) {
    return !pool->slots[slot].ref_count && pool->slots[slot].last_used_batch < pool->batch_index;
}

static int32_t find_lru_slot(const state_pool *pool) {
    int32_t lru_slot = -1;
    for (int32_t slot = 0; slot < pool->slot_count; slot++) {
        bool is_older = lru_slot < 0 ||
                        pool->slots[slot].last_used_batch < pool->slots[lru_slot].last_used_batch;
        if (is_older && is_free(pool, slot)) lru_slot = slot;
    }
    return lru_slot;
}

int32_t state_pool_allocate_slot(state_pool *pool) {
    int32_t slot = find_lru_slot(pool);
    if (slot >= 0) pool->slots[slot] = (state_slot){.ref_count = 1};
    return slot;
}

void state_pool_release_slot(state_pool *pool, int32_t slot) {
    state_slot *s = &pool->slots[slot];
    assert(s->ref_count > 0);
    s->ref_count--;
    if (s->prefix) s->last_used_batch = pool->batch_index;
}

int32_t state_pool_find_checkpoint(const state_pool *pool, prefix_id prefix) {
    for (int32_t slot = 0; prefix && slot < pool->slot_count; slot++) {
        if (pool->slots[slot].prefix == prefix) return slot;
    }
    return -1;
}

bool state_pool_retain_checkpoint(state_pool *pool, int32_t slot) {
    state_slot *s = &pool->slots[slot];
    if (!s->was_read && s->last_used_batch == pool->batch_index) return false;
    s->was_read = true;
    s->ref_count++;
    return true;
}

int32_t state_pool_allocate_checkpoint(state_pool *pool, prefix_id prefix, prefix_id superseded) {
    if (state_pool_find_checkpoint(pool, prefix) >= 0) return -1;
    int32_t slot = state_pool_find_checkpoint(pool, superseded);
    if (slot < 0 || pool->slots[slot].was_read || !is_free(pool, slot)) slot = find_lru_slot(pool);
    if (slot >= 0)
        pool->slots[slot] = (state_slot){.prefix = prefix, .last_used_batch = pool->batch_index};
    return slot;
}

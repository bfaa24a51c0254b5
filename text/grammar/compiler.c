/* The compiler's allocator, limits and hash table. */
#include <stdarg.h>
#include <stdio.h>

#include "text/grammar/compiler.h"

constexpr int MAX_DEPTH = 200; /* nesting of schemas (including $ref) and of regex groups */

void compiler_fail(compiler *c, const char *format, ...) {
    char cause[600];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    if (c->error_location) pool_fail(c->pool, "in \"%.100s\": %s", c->error_location, cause);
    pool_fail(c->pool, "%s", cause);
}

void *compiler_alloc(compiler *c, size_t count, size_t item_bytes) {
    pool_charge_work(c->pool, 16 + count * item_bytes / 2);
    void *memory = mem_alloc(count, item_bytes);
    vec_push(&c->allocations, memory);
    return memory;
}

void compiler_free(compiler *c) {
    for (size_t i = 0; i < c->allocations.n; i++) free(c->allocations.items[i]);
    vec_free(&c->allocations);
}

void compiler_enter(compiler *c) {
    pool_charge_work(c->pool, 16);
    if (++c->depth > MAX_DEPTH) {
        compiler_fail(c, "the schema is nested more than %d deep, or is only a \"$ref\" to itself",
                      MAX_DEPTH);
    }
}

typedef struct hash_table_entry {
    struct hash_table_entry *next;
    void *value;
    size_t hash, n;
    char key[];
} hash_table_entry;

static void hash_table_link(hash_table *t, hash_table_entry *entry) {
    hash_table_entry **bucket = &t->buckets[entry->hash % t->bucket_count];
    entry->next = *bucket;
    *bucket = entry;
}

void **hash_table_find_or_insert(compiler *c, hash_table *t, const void *key, size_t n) {
    if (t->n == t->bucket_count) {
        hash_table old = *t;
        t->bucket_count = 4 * t->n + 7;
        t->buckets = compiler_alloc(c, t->bucket_count, sizeof *t->buckets);
        for (size_t i = 0; i < old.bucket_count; i++) {
            for (hash_table_entry *entry = old.buckets[i], *next; entry; entry = next) {
                next = entry->next;
                hash_table_link(t, entry);
            }
        }
    }
    size_t hash = n;
    for (size_t i = 0; i < n; i++) hash = (hash ^ ((const uint8_t *)key)[i]) * 0x100000001b3u;
    pool_charge_work(c->pool, 1 + n / 8);
    hash_table_entry *entry = t->buckets[hash % t->bucket_count];
    for (; entry; entry = entry->next) {
        pool_charge_work(c->pool, 1);
        if (entry->hash == hash && entry->n == n && memcmp(entry->key, key, n) == 0) {
            return &entry->value;
        }
    }
    entry = compiler_alloc(c, 1, sizeof *entry + n);
    *entry = (hash_table_entry){.hash = hash, .n = n};
    memcpy(entry->key, key, n);
    hash_table_link(t, entry);
    t->n++;
    return &entry->value;
}

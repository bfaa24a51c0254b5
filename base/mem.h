/* mem.h: small host allocations and growable arrays.
 * These functions never return nullptr: if an allocation fails, the process prints an error and
 * exits with status 1. Memory whose size depends on the model (weights, KV cache, workspace) is
 * allocated by a backend, which returns an error instead. Release with free(). */
#pragma once
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#define MEM_NEVER_NULL [[gnu::returns_nonnull, nodiscard]]

MEM_NEVER_NULL void *mem_alloc(size_t count, size_t item_bytes); /* Zeroed. */
MEM_NEVER_NULL void *mem_alloc_uninitialized(size_t byte_count);
MEM_NEVER_NULL void *mem_resize(void *old, size_t count, size_t item_bytes);
MEM_NEVER_NULL void *mem_copy(const void *items, size_t count, size_t item_bytes);
MEM_NEVER_NULL char *mem_strdup(const char *text);
[[gnu::format(printf, 1, 2)]] MEM_NEVER_NULL char *mem_format(const char *format, ...);
[[gnu::format(printf, 1, 0)]] MEM_NEVER_NULL char *mem_vformat(const char *format, va_list args);

/* For allocation failures inside libraries: mem_require exits in the same way if `memory` is
 * nullptr, and mem_exit_out_of_memory exits unconditionally. */
MEM_NEVER_NULL void *mem_require(void *memory);
[[noreturn]] void mem_exit_out_of_memory(void);

/* A growable array, empty when zero-initialized. The macros evaluate `v` more than once. */
#define VEC(type)                                                                                  \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t n, capacity;                                                                        \
    }
typedef VEC(int32_t) int_vec;

MEM_NEVER_NULL void *mem_grow(void *items, size_t *capacity, size_t min_capacity,
                              size_t item_bytes);

#define vec_reserve(v, total)                                                                      \
    ((v)->items = (__typeof__((v)->items))mem_grow((v)->items, &(v)->capacity, (total),            \
                                                   sizeof *(v)->items))
#define vec_push(v, ...)                                                                           \
    (vec_reserve(v, (v)->n + 1), (v)->items[(v)->n] = (__VA_ARGS__), (void)(v)->n++)
#define vec_append(v, source, count)                                                               \
    do {                                                                                           \
        size_t vec_added_count = (size_t)(count);                                                  \
        vec_reserve(v, (v)->n + vec_added_count);                                                  \
        if (vec_added_count)                                                                       \
            memcpy((v)->items + (v)->n, (source), vec_added_count * sizeof *(v)->items);           \
        (v)->n += vec_added_count;                                                                 \
    } while (0)
#define vec_free(v) (free((v)->items), (v)->items = nullptr, (v)->n = 0, (void)((v)->capacity = 0))

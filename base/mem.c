#include "base/mem.h"

#include <stdio.h>
#include <unistd.h>

static void *check_allocation(void *memory, size_t count, size_t item_bytes) {
    if (memory) return memory;
    fprintf(stderr, "gallop: out of memory allocating %zu x %zu bytes\n", count, item_bytes);
    _exit(1);
}

void *mem_alloc(size_t count, size_t item_bytes) {
    return check_allocation(calloc(MAX(count, 1), item_bytes), count, item_bytes);
}

void *mem_alloc_uninitialized(size_t byte_count) {
    return check_allocation(malloc(MAX(byte_count, 1)), byte_count, 1);
}

void *mem_resize(void *old, size_t count, size_t item_bytes) {
    return check_allocation(reallocarray(old, MAX(count, 1), item_bytes), count, item_bytes);
}

void *mem_copy(const void *items, size_t count, size_t item_bytes) {
    void *copy = mem_resize(nullptr, count, item_bytes);
    return count ? memcpy(copy, items, count * item_bytes) : copy;
}

char *mem_strdup(const char *text) {
    return mem_copy(text, strlen(text) + 1, 1);
}

char *mem_format(const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *text = mem_vformat(format, args);
    va_end(args);
    return text;
}

char *mem_vformat(const char *format, va_list args) {
    char *text;
    if (vasprintf(&text, format, args) < 0) mem_exit_out_of_memory();
    return text;
}

void *mem_require(void *memory) {
    if (!memory) mem_exit_out_of_memory();
    return memory;
}

void mem_exit_out_of_memory(void) {
    fputs("gallop: out of memory\n", stderr);
    _exit(1);
}

void *mem_grow(void *items, size_t *capacity, size_t min_capacity, size_t item_bytes) {
    if (items && min_capacity <= *capacity) return items;
    *capacity = MAX(MAX(min_capacity, 2 * *capacity), 8);
    return mem_resize(items, *capacity, item_bytes);
}

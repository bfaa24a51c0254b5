/* The arena allocator, and the memory, work and depth limits of one parse or render. */
#include <stdarg.h>
#include <stdio.h>

#include "text/jinja/value.h"

constexpr int BLOCK_BYTES = 64 << 10;

void jinja_fail(jinja_context *c, const char *format, ...) {
    char cause[sizeof c->err->text - 32];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    cause[utf8_get_valid_length(cause, strlen(cause))] = '\0';
    error_format(c->err, "line %d: %s", c->line, cause);
    longjmp(c->on_failure, 1);
}

void *jinja_alloc(jinja_context *c, size_t count, size_t item_bytes) {
    size_t n = ROUND_UP(MAX(count * item_bytes, 1), sizeof(int64_t));
    if (count > JINJA_MAX_BYTES || (c->remaining_bytes -= (int64_t)n) < 0) {
        jinja_fail(c, "the template needs more memory than its limit");
    }
    if (n > c->free_bytes) {
        bool needs_own_block = n > BLOCK_BYTES / 8;
        char *block = mem_resize(nullptr, needs_own_block ? n : BLOCK_BYTES, 1);
        vec_push(&c->blocks, block);
        if (needs_own_block) return block;
        c->free_block = block;
        c->free_bytes = BLOCK_BYTES;
    }
    c->free_bytes -= n;
    return c->free_block + c->free_bytes;
}

void jinja_charge_work(jinja_context *c, size_t work) {
    c->remaining_work -= (int64_t)work;
    if (c->remaining_work < 0) jinja_fail(c, "the template needs more steps than its limit");
}

void jinja_enter(jinja_context *c) {
    jinja_charge_work(c, STEP_WORK);
    if (++c->depth > JINJA_MAX_DEPTH) jinja_fail(c, "nested more than %d deep", JINJA_MAX_DEPTH);
}

void jinja_context_free(jinja_context *c) {
    for (size_t i = 0; i < c->blocks.n; i++) free(c->blocks.items[i]);
    vec_free(&c->blocks);
}

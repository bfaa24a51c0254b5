/* bpe.h: a BPE vocabulary and merge table, which encode one word. Zero-initialized means empty.
 * One thread adds the tokens, calls bpe_build_index and adds the merges; then it is thread-safe. */
#pragma once
#include "base/bytes.h"
#include "base/error.h"
#include "base/mem.h"

constexpr int BPE_MAX_TOKENS = 1 << 22;

typedef struct {
    uint32_t start, n; /* offset and length of its raw bytes in bpe.text */
    bool is_regular;   /* can result from merges: in the byte-level alphabet and not special */
    bool is_special;
    _Atomic bool encodes_to_itself; /* cached: BPE on this token's bytes yields this token */
} bpe_token;

typedef struct {
    int32_t left, right, merged;
} bpe_merge;

typedef struct {
    bool ignore_merges; /* a word in the vocabulary is encoded as that token, without merging */
    bytes text;
    VEC(bpe_token) tokens;
    VEC(bpe_merge) merges; /* by rank */
    /* Open addressing; a slot holds an index plus one. */
    uint32_t *token_slots, *merge_slots;
    size_t token_mask, merge_mask;
    int32_t byte_tokens[256]; /* -1: the byte is dropped, as `tokenizers` does */
} bpe;

typedef struct {
    const char *data;
    size_t n;
} span;

/* `encoded` uses GPT-2's byte-level alphabet. */
bool bpe_add_token(bpe *b, int64_t id, span encoded, error_msg *err);
/* Adds a token whose bytes are `text` verbatim. It may replace a token from bpe_add_token. */
bool bpe_add_literal(bpe *b, int64_t id, span text, bool is_special, error_msg *err);
void bpe_build_index(bpe *b);
/* Call in rank order. If right.data is nullptr, `left` holds both tokens, separated by a space. */
bool bpe_add_merge(bpe *b, span left, span right, error_msg *err);
void bpe_free(bpe *b);

static inline span bpe_get_piece(const bpe *b, int32_t id) {
    return (span){b->text.data + b->tokens.items[id].start, b->tokens.items[id].n};
}
/* The id of the token that has is_regular set and the bytes of `piece`, or -1. */
int32_t bpe_find_token(const bpe *b, span piece);

typedef struct {
    int32_t token, previous, next;
    uint32_t rank; /* of its merge with the next symbol */
    bool is_queued;
} bpe_symbol;

/* Per-thread buffers, reused between words. Zero-initialized means empty. */
typedef struct {
    VEC(bpe_symbol) symbols;
    VEC(uint64_t) heap; /* min-heap of rank << 32 | symbol index */
} bpe_scratch;

void bpe_encode(const bpe *b, span word, bpe_scratch *scratch, int_vec *ids);
void bpe_scratch_free(bpe_scratch *scratch);

#include "text/tokenizer/bpe.h"

#include <stdatomic.h>

constexpr uint32_t NO_MERGE = UINT32_MAX; /* the value of an empty slot (0) minus 1 */

static size_t mix_hash(uint64_t x) {
    x *= 0x9e3779b97f4a7c15u;
    return (size_t)(x ^ x >> 32);
}

static size_t hash_piece(span piece) {
    uint64_t hash = 0xcbf29ce484222325u;
    for (size_t i = 0; i < piece.n; i++) hash = (hash ^ (uint8_t)piece.data[i]) * 0x100000001b3u;
    return mix_hash(hash);
}

static bool spans_equal(span a, span b) {
    return a.n == b.n && memcmp(a.data, b.data, a.n) == 0;
}

static uint32_t *find_token_slot(const bpe *b, span piece) {
    for (size_t at = hash_piece(piece);; at++) {
        uint32_t *slot = &b->token_slots[at & b->token_mask];
        if (!*slot || spans_equal(bpe_get_piece(b, (int32_t)*slot - 1), piece)) return slot;
    }
}

static uint32_t *find_merge_slot(const bpe *b, int32_t left, int32_t right) {
    for (size_t at = mix_hash((uint64_t)left << 32 | (uint32_t)right);; at++) {
        uint32_t *slot = &b->merge_slots[at & b->merge_mask];
        if (!*slot) return slot;
        const bpe_merge *merge = &b->merges.items[*slot - 1];
        if (merge->left == left && merge->right == right) return slot;
    }
}

int32_t bpe_find_token(const bpe *b, span piece) {
    int32_t id = (int32_t)*find_token_slot(b, piece) - 1;
    return id >= 0 && b->tokens.items[id].is_regular ? id : -1;
}

/* Inverts GPT-2's byte-level alphabet: printable Latin-1 maps to itself, and the other 68 bytes
 * map in order to U+0100 onwards. Returns -1 for any other code point. */
static int decode_byte_level_char(int code_point) {
    if (code_point < 0x100) {
        return (code_point > ' ' && code_point < 0x7f) || (code_point > 0xa0 && code_point != 0xad)
                   ? code_point
                   : -1;
    }
    int index = code_point - 0x100;
    return index <= ' ' ? index : index < 67 ? index - 33 + 0x7f : index == 67 ? 0xad : -1;
}

/* Decodes `encoded` from the byte-level alphabet and appends the bytes. If it has a character
 * outside the alphabet, appends it verbatim and returns false. */
static bool append_decoded(bytes *out, span encoded) {
    size_t start = out->n, n = 0;
    bytes_append(out, encoded.data, encoded.n);
    const uint8_t *in = (const uint8_t *)encoded.data;
    for (size_t i = 0; i < encoded.n; i++) {
        int code_point = in[i] < 0x80 ? in[i] : 0;
        if ((in[i] & 0xe0) == 0xc0 && i + 1 < encoded.n) {
            code_point = (in[i] & 0x1f) << 6 | (in[i + 1] & 0x3f);
            i++;
        }
        int byte = decode_byte_level_char(code_point);
        if (byte < 0) {
            memcpy(out->data + start, encoded.data, encoded.n);
            return false;
        }
        out->data[start + n++] = (char)byte;
    }
    bytes_truncate(out, start + n);
    return true;
}

static bpe_token *reserve_token(bpe *b, int64_t id, size_t n, error_msg *err) {
    if (id < 0 || id >= BPE_MAX_TOKENS || b->text.n + n > INT32_MAX) {
        error_format(err, "token id %lld exceeds the limit of %d tokens or 2 GiB of token text",
                     (long long)id, BPE_MAX_TOKENS);
        return nullptr;
    }
    while (b->tokens.n <= (size_t)id) vec_push(&b->tokens, (bpe_token){});
    return &b->tokens.items[id];
}

bool bpe_add_token(bpe *b, int64_t id, span encoded, error_msg *err) {
    bpe_token *token = reserve_token(b, id, encoded.n, err);
    if (!token) return false;
    token->start = (uint32_t)b->text.n;
    token->is_regular = append_decoded(&b->text, encoded);
    token->n = (uint32_t)b->text.n - token->start;
    return true;
}

bool bpe_add_literal(bpe *b, int64_t id, span text, bool is_special, error_msg *err) {
    bpe_token *token = reserve_token(b, id, text.n, err);
    if (!token) return false;
    token->is_special = is_special;
    if (token->is_regular && spans_equal(bpe_get_piece(b, (int32_t)id), text)) return true;
    token->start = (uint32_t)b->text.n;
    token->n = (uint32_t)text.n;
    token->is_regular = false;
    bytes_append(&b->text, text.data, text.n);
    return true;
}

static void index_merges(bpe *b, size_t slot_count) {
    free(b->merge_slots);
    b->merge_slots = mem_alloc(slot_count, sizeof *b->merge_slots);
    b->merge_mask = slot_count - 1;
    for (uint32_t rank = 0; rank < b->merges.n; rank++) {
        *find_merge_slot(b, b->merges.items[rank].left, b->merges.items[rank].right) = rank + 1;
    }
}

void bpe_build_index(bpe *b) {
    size_t slot_count = 16;
    while (slot_count < 3 * b->tokens.n) slot_count *= 2;
    b->token_slots = mem_alloc(slot_count, sizeof *b->token_slots);
    b->token_mask = slot_count - 1;
    bytes_append(&b->text, "", 0);
    for (uint32_t id = 0; id < b->tokens.n; id++) {
        bpe_token *token = &b->tokens.items[id];
        if (token->is_regular) *find_token_slot(b, bpe_get_piece(b, (int32_t)id)) = id + 1;
        token->is_regular &= !token->is_special;
    }
    for (int i = 0; i < 256; i++)
        b->byte_tokens[i] = bpe_find_token(b, (span){&(char){(char)i}, 1});
    index_merges(b, slot_count);
}

bool bpe_add_merge(bpe *b, span left, span right, error_msg *err) {
    if (!right.data) {
        const char *space = memchr(left.data, ' ', left.n);
        if (!space)
            return error_set(err, "merge %zu must be two tokens separated by a space", b->merges.n);
        right = (span){space + 1, left.n - (size_t)(space + 1 - left.data)};
        left.n -= right.n + 1;
    }
    /* The end of b->text is scratch space for the joined bytes. */
    size_t start = b->text.n;
    bool is_decoded = append_decoded(&b->text, left);
    size_t left_length = b->text.n - start;
    is_decoded &= append_decoded(&b->text, right);
    span joined = {b->text.data + start, b->text.n - start};
    bpe_merge merge = {
        .left = (int32_t)*find_token_slot(b, (span){joined.data, left_length}) - 1,
        .right = (int32_t)*find_token_slot(
                     b, (span){joined.data + left_length, joined.n - left_length}) -
                 1,
        .merged = (int32_t)*find_token_slot(b, joined) - 1,
    };
    bytes_truncate(&b->text, start);
    if (!is_decoded) return true; /* Unreachable from any input text. */
    if (merge.left < 0 || merge.right < 0 || merge.merged < 0) {
        return error_set(err, "merge %zu needs a token that is not in the vocabulary", b->merges.n);
    }
    if (b->tokens.items[merge.merged].is_special) return true;
    if (b->merges.n * 2 > b->merge_mask) index_merges(b, 2 * (b->merge_mask + 1));
    vec_push(&b->merges, merge);
    *find_merge_slot(b, merge.left, merge.right) = (uint32_t)b->merges.n;
    return true;
}

void bpe_free(bpe *b) {
    bytes_free(&b->text);
    vec_free(&b->tokens);
    vec_free(&b->merges);
    free(b->token_slots);
    free(b->merge_slots);
}

static void heap_insert(uint64_t *heap, size_t hole, uint64_t key) {
    for (; hole && heap[(hole - 1) / 2] > key; hole = (hole - 1) / 2) {
        heap[hole] = heap[(hole - 1) / 2];
    }
    heap[hole] = key;
}

static uint64_t heap_pop(bpe_scratch *s) {
    uint64_t *heap = s->heap.items, minimum = heap[0];
    size_t n = --s->heap.n, hole = 0;
    for (size_t child = 1; child < n; hole = child, child = 2 * hole + 1) {
        child += heap[child + 1] < heap[child] && child + 1 < n;
        heap[hole] = heap[child];
    }
    heap_insert(heap, hole, heap[n]);
    return minimum;
}

static void update_merge_rank(const bpe *b, bpe_symbol *symbols, int32_t at) {
    if (at < 0) return;
    bpe_symbol *symbol = &symbols[at];
    symbol->is_queued = false;
    symbol->rank = NO_MERGE;
    if (symbol->next >= 0)
        symbol->rank = *find_merge_slot(b, symbol->token, symbols[symbol->next].token) - 1;
}

/* Only a merge that precedes both neighboring merges in rank order can be applied next. Omitting
 * the others keeps the heap small on a long run of one character. */
static void enqueue_merge(bpe_scratch *s, int32_t at) {
    if (at < 0) return;
    bpe_symbol *symbols = s->symbols.items, *symbol = &symbols[at];
    if (symbol->is_queued || symbol->rank == NO_MERGE ||
        symbols[symbol->next].rank < symbol->rank ||
        (symbol->previous >= 0 && symbols[symbol->previous].rank <= symbol->rank)) {
        return;
    }
    symbol->is_queued = true;
    if (s->heap.n == s->heap.capacity) vec_reserve(&s->heap, s->heap.n + 1);
    heap_insert(s->heap.items, s->heap.n++, (uint64_t)symbol->rank << 32 | (uint32_t)at);
}

static void merge_word(const bpe *b, span word, bpe_scratch *s, int_vec *ids) {
    vec_reserve(&s->symbols, word.n);
    bpe_symbol *symbols = s->symbols.items;
    int32_t n = 0;
    for (size_t i = 0; i < word.n; i++) {
        int32_t token = b->byte_tokens[(uint8_t)word.data[i]];
        if (token < 0) continue;
        symbols[n] = (bpe_symbol){.token = token, .previous = n - 1, .next = n + 1};
        n++;
    }
    if (!n) return;
    symbols[n - 1].next = -1;
    for (int32_t at = 0; at < n; at++) update_merge_rank(b, symbols, at);
    for (int32_t at = 0; at < n; at++) enqueue_merge(s, at);
    while (s->heap.n) {
        uint64_t entry = heap_pop(s);
        int32_t at = (int32_t)(uint32_t)entry;
        bpe_symbol *left = &symbols[at];
        if (left->rank != entry >> 32) continue; /* Stale entry: a neighbor has merged. */
        bpe_symbol *right = &symbols[left->next];
        left->token = b->merges.items[left->rank].merged;
        left->next = right->next;
        right->rank = NO_MERGE;
        if (left->next >= 0) symbols[left->next].previous = at;
        update_merge_rank(b, symbols, left->previous);
        update_merge_rank(b, symbols, at);
        if (left->previous >= 0) enqueue_merge(s, symbols[left->previous].previous);
        enqueue_merge(s, left->previous);
        enqueue_merge(s, at);
        enqueue_merge(s, left->next);
    }
    for (int32_t at = 0; at >= 0; at = symbols[at].next) vec_push(ids, symbols[at].token);
}

void bpe_encode(const bpe *b, span word, bpe_scratch *scratch, int_vec *ids) {
    int32_t word_token = bpe_find_token(b, word);
    _Atomic bool *cached =
        word_token < 0 ? nullptr : &b->tokens.items[word_token].encodes_to_itself;
    if (cached && (b->ignore_merges || atomic_load_explicit(cached, memory_order_relaxed))) {
        vec_push(ids, word_token);
        return;
    }
    size_t first_index = ids->n;
    merge_word(b, word, scratch, ids);
    if (cached && ids->n == first_index + 1 && ids->items[first_index] == word_token) {
        atomic_store_explicit(cached, true, memory_order_relaxed);
    }
}

void bpe_scratch_free(bpe_scratch *scratch) {
    vec_free(&scratch->symbols);
    vec_free(&scratch->heap);
}

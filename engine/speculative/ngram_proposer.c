#include "engine/speculative/ngram_proposer.h"

constexpr int BUCKET_BITS = 12;
constexpr int MAX_CHAIN_STEPS = 48;

/* The 3-gram table finds long matches that many short ones would hide; the 1-gram table finds
 * matches shorter than 3. */
static const int32_t NGRAM_SIZES[2] = {3, 1};

static int32_t *get_bucket(ngram_proposer *proposer, int table, const int32_t *tokens,
                           int32_t last) {
    uint32_t hash = 0;
    for (int32_t i = MAX(last + 1 - NGRAM_SIZES[table], 0); i <= last; i++) {
        hash = (hash + (uint32_t)tokens[i]) * 0x9e3779b1U;
    }
    return &proposer->chain_head[(uint32_t)table << BUCKET_BITS | hash >> (32 - BUCKET_BITS)];
}

ngram_match ngram_proposer_find_match(ngram_proposer *proposer, const int32_t *tokens,
                                      int32_t token_count) {
    if (!proposer->chain_head)
        proposer->chain_head = mem_alloc(2 << BUCKET_BITS, sizeof *proposer->chain_head);
    ngram_match best = {};
    int32_t last = token_count - 1;
    for (int table = 0; table < 2; table++) {
        int_vec *chain_next = &proposer->chain_next[table];
        for (int32_t position = (int32_t)chain_next->n; position < last; position++) {
            int32_t *chain_head = get_bucket(proposer, table, tokens, position);
            vec_push(chain_next, *chain_head);
            *chain_head = position + 1;
        }
        if (best.length >= NGRAM_SIZES[0]) continue;
        int32_t continuation = *get_bucket(proposer, table, tokens, last);
        for (int step = 0; continuation && step < MAX_CHAIN_STEPS; step++) {
            int32_t length = 0, limit = MIN(continuation, NGRAM_MAX_MATCH_LENGTH);
            while (length < limit && tokens[continuation - 1 - length] == tokens[last - length])
                length++;
            if (length > best.length) best = (ngram_match){length, continuation};
            continuation = chain_next->items[continuation - 1];
        }
    }
    return best;
}

void ngram_proposer_free(ngram_proposer *proposer) {
    free(proposer->chain_head);
    proposer->chain_head = nullptr;
    vec_free(&proposer->chain_next[0]);
    vec_free(&proposer->chain_next[1]);
}

/* ngram_proposer.h: n-gram proposals (prompt lookup decoding). Finds an earlier occurrence of the
 * sequence's suffix; the tokens that followed it become draft tokens. */
#pragma once
#include "base/mem.h"

constexpr int NGRAM_MAX_MATCH_LENGTH = 32;

/* Hash chains over one growing sequence, for 3-grams and for 1-grams. All zeros is empty. */
typedef struct {
    int32_t *chain_head;   /* [2][buckets]: 1 + the end position of the latest n-gram, or 0 */
    int_vec chain_next[2]; /* per position: the same for the previous n-gram in its bucket */
} ngram_proposer;

typedef struct {
    int32_t length;       /* length of the matched suffix, in [0, NGRAM_MAX_MATCH_LENGTH] */
    int32_t continuation; /* index of the token that followed the earlier occurrence */
} ngram_match;

/* Returns the longest match among the most recent occurrences; a tie goes to the latest. Takes
 * constant time, apart from indexing the tokens appended since the last call. */
ngram_match ngram_proposer_find_match(ngram_proposer *proposer, const int32_t *tokens,
                                      int32_t token_count);
void ngram_proposer_free(ngram_proposer *proposer);

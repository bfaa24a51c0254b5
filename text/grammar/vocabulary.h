/* vocabulary.h: a tokenizer's tokens, indexed for computing the token mask of an expression.
 * Immutable after creation. An EOS token is allowed after a complete match; no other special
 * token is ever allowed. */
#pragma once
#include "text/grammar/expr.h"
#include "text/tokenizer/tokenizer.h"

typedef struct vocabulary vocabulary;

vocabulary *vocabulary_create(const tokenizer *t, int32_t vocab_size, const int_vec *eos_ids);
void vocabulary_destroy(vocabulary *v); /* Accepts nullptr. */

/* The state after `token`, or EXPR_NOTHING if `state` does not allow it. */
expr vocabulary_advance(const vocabulary *v, expr_pool *p, expr state, int32_t token);
const token_limits *vocabulary_get_token_limits(const vocabulary *v);
/* Overwrites `mask`, setting the bit of each token that `state` allows. `state` must be live. */
void vocabulary_fill_mask(const vocabulary *v, expr_pool *p, expr state, uint32_t *mask);

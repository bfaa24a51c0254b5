/* grammar.h: constrained decoding: restricts a response to a JSON schema or to tool calls.
 * docs/structured-output.md lists the keywords and limits. Each grammar_spec is compiled once;
 * its states and their token masks are computed lazily and cached across requests. */
#pragma once
#include "text/grammar/grammar_spec.h"
#include "text/grammar/token_mask.h"
#include "text/tokenizer/tokenizer.h"

typedef struct grammar_cache grammar_cache;
typedef struct grammar_matcher grammar_matcher;

/* One per server; thread-safe. The token tries are built on first use. `t` must outlive the
 * cache, and the cache must outlive its matchers. `vocab_size` is the model's; `eos_ids` is
 * copied. */
grammar_cache *grammar_cache_create(const tokenizer *t, int32_t vocab_size, const int_vec *eos_ids);
void grammar_cache_destroy(grammar_cache *cache); /* Accepts nullptr. */

/* May take milliseconds, so do not call it on the engine thread. Keeps no pointer into `spec`.
 * Fails, naming the cause, on an unsupported keyword or a malformed or unsatisfiable schema. */
grammar_matcher *grammar_matcher_create(grammar_cache *cache, const grammar_spec *spec,
                                        error_msg *err);
/* For each further choice of a request with n > 1. */
grammar_matcher *grammar_matcher_copy(const grammar_matcher *m);
void grammar_matcher_destroy(grammar_matcher *m); /* Accepts nullptr. */

/* One thread at a time may use a matcher. */

/* Advances by one output token. Returns false if the grammar does not allow `token`. */
bool grammar_matcher_accept(grammar_matcher *m, int32_t token);
/* Writes the mask of tokens allowed after the accepted tokens plus `draft_path`; never returns
 * MASK_ANY. Token t is bit t % 32 of mask[t / 32]. Every allowed token can be extended to a
 * complete response, and EOS tokens are allowed only when the response is complete. */
mask_status grammar_matcher_fill_token_mask(grammar_matcher *m, const int32_t *draft_path,
                                            int32_t draft_path_length, uint32_t *mask);
/* nullptr, or the error message if the matcher exceeded a resource limit. It then allows no
 * token. */
const char *grammar_matcher_get_error(const grammar_matcher *m);

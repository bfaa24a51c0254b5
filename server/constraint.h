/* constraint.h: constrained decoding for one choice. Reasoning is unconstrained until the thinking
 * budget is exhausted, which forces the closing tag; the output after it must match the request's
 * grammar. The token mask depends only on the preceding tokens, so it is the same with and without
 * speculative decoding. */
#pragma once
#include "server/request.h"

typedef struct constraint constraint;

/* Sets *out to nullptr if the request is unconstrained. Fails on an unsupported schema. */
bool constraint_create(const served_model *model, const request *req, const sampling_options *s,
                       constraint **out, error_msg *err);
constraint *constraint_copy(const constraint *c); /* For another choice. Accepts nullptr. */
void constraint_destroy(constraint *c);           /* Accepts nullptr. */

/* Advances the state by one output token. Returns false if no token can follow it. */
bool constraint_accept(constraint *c, int32_t token);
/* Implements the token mask callback of generation_callbacks. */
mask_status constraint_fill_token_mask(constraint *c, const int32_t *draft_path,
                                       int32_t draft_path_length, uint32_t *mask);
/* Why the grammar could not be enforced, or nullptr. */
const char *constraint_get_error(const constraint *c);

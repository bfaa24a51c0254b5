/* meta_info.h: SGLang's `meta_info` object, which /generate and the OpenAI completion protocols
 * return. */
#pragma once
#include "server/response.h"

/* Writes the id, the token counts and the key `finish_reason`, whose value the caller writes. */
void meta_info_write_prefix(const response *res, const choice *c, int32_t token_count,
                            int32_t cached_token_count, bytes *out);
/* Writes the members of a finished choice's meta_info, without braces or logprobs. */
void meta_info_write(const response *res, const choice *c, bytes *out);

/* stream.h: parses the server-sent events of the OpenAI routes and of /generate, and timestamps
 * their tokens. It does no I/O: the caller supplies the bytes and the time. */
#pragma once
#include "base/json.h"

/* A token count that the server did not report is -1. */
typedef struct {
    double sent_s, first_token_s, last_token_s;
    int32_t prompt_token_count, cached_token_count, output_token_count;
    int32_t round_count; /* steps after the first token; 0 unless the server reports them */
    bool started, finished, was_drafted;
    bytes content, reasoning;
    uint64_t ids_hash; /* /generate only */
} timed_reply;

typedef struct {
    timed_reply **replies; /* one, or those of a /generate batch */
    int32_t reply_count;
    bytes line;           /* the incomplete last line */
    bytes non_event_text; /* truncated; for example an error response's body */
} stream;

timed_reply timed_reply_create(void);
/* Equal for replies with the same output. */
uint64_t timed_reply_hash(const timed_reply *r);
void timed_reply_free(timed_reply *r);

/* Fails on an error event, or on an event that is not JSON. */
bool stream_feed(stream *s, const char *data, size_t n, double now_s, error_msg *err);
/* Fails unless every reply has finished. */
bool stream_end(stream *s, double now_s, error_msg *err);
void stream_free(stream *s);

uint64_t hash_bytes(uint64_t seed, const void *data, size_t n);

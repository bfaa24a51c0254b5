/* openai.h: parsing and serialization shared by the OpenAI protocols. */
#pragma once
#include "server/conversation.h"
#include "server/response.h"

/* The state of chat and text completions. */
typedef struct {
    bool includes_usage, has_continuous_usage, includes_meta_info;
    bytes chunk_prefix; /* the cached JSON prefix of every chunk */
} openai_stream;

/* Reads the sampling options, max_tokens and stream_options. */
bool openai_read_options(response *res, openai_stream *stream, error_msg *err);
/* Reads tools, tool_choice and parallel_tool_calls. Chat nests a tool in "function". */
bool openai_read_tools(conversation *c, const cJSON *body, error_msg *err);

/* Writes a non-streaming response. `write_choice` writes the members of a choice after `index`. */
void openai_write_response(response *res, const openai_stream *stream, const char *object,
                           void (*write_choice)(response *res, const choice *c, bytes *out),
                           bytes *out);
/* Write the members of a chunk's choice between these two calls. */
void openai_open_chunk(const response *res, openai_stream *stream, const char *object,
                       const stream_event *e, bytes *out);
void openai_close_chunk(const response *res, const openai_stream *stream, const stream_event *e,
                        bytes *out);
/* Writes an event whose `choice` is nullptr. */
void openai_write_stream_event(const response *res, const openai_stream *stream,
                               const stream_event *e, bytes *out);
void openai_write_error(const api_error *error, bytes *out);

/* Clamps `logprob` to at least -9999, because JSON cannot represent -infinity. */
double openai_clamp_logprob(float logprob);
/* Derives a tool call id deterministically from the response id, choice index and `call_index`. */
void openai_make_call_id(const response *res, const choice *c, int32_t call_index,
                         const char *prefix, char id[RANDOM_ID_BYTES]);

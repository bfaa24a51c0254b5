/* response.h: the output generated for a request, and the protocols that serialize it. */
#pragma once
#include "server/random_id.h"
#include "server/request.h"

typedef struct {
    VEC(token_logprob) tokens;
    VEC(token_logprob) top; /* [tokens.n, top_logprob_count]; a token of -1 pads a short list */
    int32_t top_logprob_count;
} logprob_list;

typedef enum {
    CHOICE_UNFINISHED,
    CHOICE_STOP,
    CHOICE_LENGTH,
    CHOICE_TOOL_CALLS,
    CHOICE_ABORTED
} choice_finish_reason;

/* One generated sequence. */
typedef struct {
    int32_t index; /* in the response; a prompt's choices are adjacent */
    const prompt *prompt;
    const sampling_options *sampling;
    bool is_first; /* the first choice of its prompt */
    output output;
    logprob_list generated;
    /* From position MAX(prompt->logprobs_start, 1). Complete before EVENT_BEGIN. */
    logprob_list prompt_logprobs;
    int32_t reasoning_token_count;
    choice_finish_reason finish_reason;
    int32_t stop_token; /* the stop token that ended the choice, or -1 */
    generation_summary summary;
    double first_token_s, finished_s; /* since the request arrived */
} choice;

/* Token counts. A prompt with several choices is counted once. */
typedef struct {
    int64_t prompt_token_count, cached_token_count, output_token_count, reasoning_token_count;
} token_usage;

typedef struct {
    const served_model *model;
    request request;
    char id[RANDOM_ID_BYTES];
    int64_t created; /* Unix time */
    choice *choices;
    int32_t choice_count;
    void *state; /* protocol-specific; zero-initialized */
} response;

token_usage response_get_usage(const response *res);
/* Returns the token's *n bytes, which are not NUL-terminated. */
const char *response_get_token_bytes(const response *res, int32_t token, int *n);

typedef struct {
    int32_t status;
    const char *code; /* machine-readable; may be nullptr */
    char param[64];   /* the invalid request field, or "" */
    error_msg cause;
} api_error;

/* Event order per choice: BEGIN; for each output part OPEN, DELTAs and CLOSE; FINISH. The events of
 * different choices interleave. The stream ends with END, or with FAIL at any point. */
typedef enum {
    EVENT_BEGIN, /* sent with the first token */
    EVENT_OPEN,
    EVENT_DELTA, /* at least one per step; `part` is nullptr if the step added no text */
    EVENT_CLOSE,
    EVENT_FINISH,
    EVENT_FLUSH,      /* no more output is ready; like END, written without blocking the engine */
    EVENT_KEEP_ALIVE, /* nothing has been sent for KEEPALIVE_INTERVAL_S */
    EVENT_END,
    EVENT_FAIL,
} stream_event_kind;

typedef struct {
    stream_event_kind kind;
    const choice *choice;
    const output_part *part;
    int32_t part_index, call_index;
    const char *text; /* DELTA: the text appended to `part` */
    int text_bytes;
    /* The last DELTA of a step carries its tokens, [first_token, end_token). In other events both
     * equal the number of tokens sent so far. */
    int32_t first_token, end_token;
    const api_error *error;
} stream_event;

/* One wire protocol. */
typedef struct {
    const char *id_prefix;
    size_t state_bytes;
    /* Parses res->request.body into res->request. An error message begins with the name of the
     * invalid field. */
    bool (*read)(response *res, error_msg *err);
    void (*write_response)(response *res, bytes *out);
    void (*write_event)(response *res, const stream_event *e, bytes *out);
    void (*write_error)(const api_error *error, bytes *out);
    void (*free_state)(response *res); /* may be nullptr */
    bool reports_abort;                /* report an abort as a finish reason, not an error */
} protocol;

extern const protocol SGLANG_GENERATE, HEALTH_PROBE, OPENAI_CHAT, OPENAI_COMPLETIONS,
    OPENAI_RESPONSES, ANTHROPIC_MESSAGES, ANTHROPIC_COUNT_TOKENS;

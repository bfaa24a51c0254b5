/* request.h: the protocol-independent form of an API request. Every protocol parses its JSON into
 * this type. */
#pragma once
#include "engine/engine.h"
#include "text/grammar/grammar.h"
#include "text/model_text.h"
#include "text/output/output.h"

constexpr int REQUEST_MAX_JSON_VALUES = 2000000;
constexpr int REQUEST_MAX_SEQUENCES = 4096; /* prompts times choices */
constexpr int REQUEST_MAX_CHOICES = 128;
constexpr int REQUEST_MAX_STOPS = 256;
constexpr int REQUEST_MAX_STOP_BYTES = 1024;
constexpr int REQUEST_MAX_TOKEN_LIST = 1024; /* stop_token_ids, logit_bias */
constexpr int REQUEST_MAX_ID_BYTES = 256;
constexpr int REQUEST_REMAINING_CONTEXT = -1;

typedef struct {
    const char *name;
    const engine_info *info;
    const model_text *text;
    grammar_cache *grammars;
    bool sends_keep_alive; /* the default for OpenAI streams */
} served_model;

/* Detokenizes `ids` and appends the result to `text`. Invalid UTF-8 becomes U+FFFD. */
void served_model_detokenize(const served_model *model, const int_vec *ids, bool keeps_special,
                             bytes *text);

/* The sampling, stop and structured output options for a prompt. */
typedef struct {
    generation_request settings; /* scalar fields; request_context fills in the rest */
    bool has_seed;
    bool clamps_max_tokens; /* clamp max_tokens to the context length instead of rejecting */
    bool keeps_special, keeps_stop;
    int32_t choice_count;
    VEC(const char *) stops;
    int_vec stop_ids;
    VEC(token_bias) biases;
    cJSON *schema;            /* JSON schema of the output; may be nullptr */
    const char *schema_field; /* the request field that set `schema`, for error messages */
} sampling_options;

typedef struct {
    int_vec ids;
    char *id;                  /* the client-supplied `rid`, or nullptr */
    int32_t top_logprob_count; /* -1: no logprobs */
    int32_t logprobs_start;    /* the first prompt position whose logprob is reported; -1: none */
} prompt;

/* Zero-initialize, except for `body`, which it owns and its strings may point into. */
typedef struct {
    cJSON *body;
    VEC(prompt) prompts;
    VEC(sampling_options) sampling_options; /* one shared by all prompts, or one per prompt */
    bool is_stream;
    bool sends_keep_alive; /* the client accepts keep-alive events */
    bool is_health_probe;  /* excluded from logs and metrics */

    /* Chat requests only: */
    thinking_mode thinking;
    bool inlines_reasoning; /* keep reasoning and its tags in the text */
    tool_format tool_format;
    cJSON *tools;
    bool has_one_call, requires_call;
    const char *required_tool; /* with requires_call; nullptr for any */
    bool has_strict_tools;     /* a tool call is optional, but must match its schema */
    bool has_thinking_budget;
    int32_t thinking_budget;
} request;

void request_free(request *req);
/* Memory used by the parsed JSON in addition to the body's size: up to 50 times that size. */
size_t request_get_overhead_bytes(const request *req);
/* Parses a JSON object of at most REQUEST_MAX_JSON_VALUES values, or returns nullptr. An empty body
 * is parsed as {}. */
cJSON *request_parse_body(const char *text, size_t n, error_msg *err);

/* The pointer that a request_add_* function returns is valid until the next such call. */
prompt *request_add_prompt(request *req);
/* Adds the prompts in the body's `field`: a string, a list of token ids, or a list of those.
 * Special tokens in the text are parsed. Token id lists are emptied in the body, to save memory. */
bool request_read_prompts(request *req, const served_model *model, const char *field,
                          bool *is_batch, error_msg *err);
/* Appends the JSON `list` to `ids`. Fails on an id outside the vocabulary. */
bool request_read_ids(const served_model *model, const cJSON *list, const char *field, int_vec *ids,
                      error_msg *err);

/* Adds options with neutral defaults, or with the checkpoint's defaults if `from_checkpoint`. */
sampling_options *request_add_sampling_options(request *req, const served_model *model,
                                               bool from_checkpoint);
/* Reads the options common to all protocols. Each protocol reads its own output length limit. */
bool sampling_options_read(sampling_options *s, const served_model *model, const cJSON *object,
                           error_msg *err);
bool sampling_options_read_stops(sampling_options *s, const cJSON *object, const char *key,
                                 error_msg *err);
/* Reads a format such as {"type": "json_object"}, which may be nullptr. */
bool sampling_options_read_format(sampling_options *s, const cJSON *format, const char *field,
                                  error_msg *err);
/* Fails, naming the key, if any of `keys` has a value other than null, false, 0 or empty. `keys` is
 * terminated by nullptr. */
bool request_reject_unsupported(const cJSON *object, const char *const *keys, error_msg *err);

/* info.h: the JSON routes that describe the server or use only the tokenizer. */
#pragma once
#include "server/options.h"
#include "server/request.h"

typedef struct {
    const server_options *options;
    const served_model *model;
    engine *engine;
    int64_t start_time; /* Unix time */
    const cJSON *body;
} info_query;

/* Each appends its response to `out`, or fails on an invalid body. */
typedef bool info_writer(const info_query *query, bytes *out, error_msg *err);
info_writer info_write_model, info_write_models, info_write_model_details, info_write_server,
    info_write_load, info_write_loads, info_write_version, info_tokenize, info_detokenize;

/* http.h: requests to a server under test. */
#pragma once
#include <curl/curl.h>

#include "base/json.h"

typedef struct {
    char *url;           /* without /v1 or a trailing slash */
    char *model;         /* the "model" field of requests; may be nullptr */
    const char *api_key; /* may be nullptr */
    bool has_generate;   /* /generate accepts batches and returns token ids */
    cJSON *logit_bias;   /* sent with each OpenAI request; may be nullptr */
} endpoint;

typedef struct {
    CURL *curl;
    struct curl_slist *headers;
    char error[CURL_ERROR_SIZE];
} http_request;

typedef size_t http_write_callback(char *data, size_t item_size, size_t item_count, void *context);

/* Prepares a POST of a copy of `body`, or a GET if `body` is nullptr. *r must not move until
 * http_free. */
void http_prepare(http_request *r, const endpoint *server, const char *path, const char *body,
                  double timeout_s, http_write_callback *write_callback, void *context);
/* Call after the transfer. Fails unless `code` is CURLE_OK and the HTTP status is 200. */
bool http_check_status(const http_request *r, CURLcode code, const char *reply, error_msg *err);
void http_free(http_request *r);

/* Sends a blocking request, and appends the response body to *reply, which may be nullptr. */
bool http_call(const endpoint *server, const char *path, const char *body, bytes *reply,
               error_msg *err);
cJSON *http_get_json(const endpoint *server, const char *path, error_msg *err);

/* Returns the port of `url` if its host is a loopback address, otherwise 0. */
int32_t http_get_loopback_port(const char *url);

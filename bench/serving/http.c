#include "bench/serving/http.h"

#include "base/mem.h"
#include "base/web.h"

constexpr int CALL_TIMEOUT_S = 30;
constexpr int MAX_REPLY_BYTES = 16 << 20;

int32_t http_get_loopback_port(const char *url) {
    web_init();
    CURLU *parsed = curl_url();
    char *host = nullptr, *port = nullptr;
    bool is_loopback = !curl_url_set(parsed, CURLUPART_URL, url, CURLU_GUESS_SCHEME) &&
                       !curl_url_get(parsed, CURLUPART_HOST, &host, 0) &&
                       !curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
                       (!strcmp(host, "localhost") || !strcmp(host, "127.0.0.1") ||
                        !strcmp(host, "[::1]") || !strcmp(host, "0.0.0.0"));
    int32_t port_number = is_loopback ? (int32_t)strtol(port, nullptr, 10) : 0;
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return port_number;
}

void http_prepare(http_request *r, const endpoint *server, const char *path, const char *body,
                  double timeout_s, http_write_callback *write_callback, void *context) {
    char *url = mem_format("%s%s", server->url, path);
    *r = (http_request){.curl = web_create_handle(url, server->api_key)};
    free(url);
    r->headers = curl_slist_append(r->headers, "Content-Type: application/json");
    r->headers = curl_slist_append(r->headers, "Expect:"); /* Saves a round trip in TTFT. */
    if (http_get_loopback_port(server->url)) curl_easy_setopt(r->curl, CURLOPT_NOPROXY, "*");
    if (body) curl_easy_setopt(r->curl, CURLOPT_COPYPOSTFIELDS, body);
    curl_easy_setopt(r->curl, CURLOPT_HTTPHEADER, r->headers);
    curl_easy_setopt(r->curl, CURLOPT_TIMEOUT_MS, (long)(timeout_s * 1000));
    curl_easy_setopt(r->curl, CURLOPT_ERRORBUFFER, r->error);
    curl_easy_setopt(r->curl, CURLOPT_WRITEFUNCTION, write_callback);
    curl_easy_setopt(r->curl, CURLOPT_WRITEDATA, context);
    curl_easy_setopt(r->curl, CURLOPT_PRIVATE, context);
}

bool http_check_status(const http_request *r, CURLcode code, const char *reply, error_msg *err) {
    if (code != CURLE_OK)
        return error_set(err, "%s", *r->error ? r->error : curl_easy_strerror(code));
    long status = 0;
    curl_easy_getinfo(r->curl, CURLINFO_RESPONSE_CODE, &status);
    if (status == 200) return true;
    cJSON *json = json_parse(reply, strlen(reply), err);
    const char *message = json_get_text(json_get(json, "error"), "message");
    error_format(err, "HTTP %ld: %.400s", status, message ? message : reply);
    cJSON_Delete(json);
    return false;
}

void http_free(http_request *r) {
    curl_easy_cleanup(r->curl);
    curl_slist_free_all(r->headers);
}

static size_t append_response(char *data, size_t item_size, size_t item_count, void *context) {
    bytes *reply = context;
    bytes_append(reply, data, item_size * item_count);
    return reply->n <= MAX_REPLY_BYTES ? item_count : 0;
}

bool http_call(const endpoint *server, const char *path, const char *body, bytes *reply,
               error_msg *err) {
    bytes discarded = {};
    if (!reply) reply = &discarded;
    http_request r;
    http_prepare(&r, server, path, body, CALL_TIMEOUT_S, append_response, reply);
    CURLcode code = curl_easy_perform(r.curl);
    bool ok = http_check_status(&r, code, bytes_text(reply), err);
    http_free(&r);
    bytes_free(&discarded);
    return ok || error_prefix(err, "%s", path);
}

cJSON *http_get_json(const endpoint *server, const char *path, error_msg *err) {
    bytes reply = {};
    cJSON *json = nullptr;
    if (http_call(server, path, nullptr, &reply, err)) {
        json = json_parse(bytes_text(&reply), reply.n, err);
        if (!json) error_prepend(err, "%s", path);
    }
    bytes_free(&reply);
    return json;
}

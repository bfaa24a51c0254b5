#include "bench/serving/peer.h"

#include <ctype.h>
#include <strings.h>

#include "base/mem.h"

#define KEY_VARIABLE "GALLOP_PEER_API_KEY"

bool peer_parse(const char *argument, peer *out, error_msg *err) {
    int length = (int)strcspn(argument, "=");
    if (!length || !argument[length] || !argument[length + 1] || memchr(argument, '/', length))
        return error_set(err, "--peer must be NAME=URL, such as vllm=http://127.0.0.1:8000");
    *out = (peer){.name = mem_format("%.*s", length, argument), .url = argument + length + 1};
    return true;
}

bool peer_set_mode(const char *argument, peer *peers, size_t peer_count, error_msg *err) {
    const char *suffix = strchrnul(argument, '=');
    size_t length = (size_t)(suffix - argument);
    bool is_speculative = !strcmp(suffix, "=speculative");
    if (!is_speculative && strcmp(suffix, "=target-only") != 0)
        return error_set(err, "--peer-mode must be NAME=speculative or NAME=target-only");
    for (size_t i = 0; i < peer_count; i++) {
        if (strlen(peers[i].name) != length || strncmp(peers[i].name, argument, length) != 0)
            continue;
        peers[i].stated_mode = is_speculative ? PEER_MODE_SPECULATIVE : PEER_MODE_TARGET_ONLY;
        return true;
    }
    return error_set(err, "--peer-mode %s: no --peer has that name", argument);
}

static char *format_key_variable(const peer *p) {
    char *variable = mem_format(KEY_VARIABLE "_%s", p->name);
    for (char *c = variable; *c; c++)
        *c = isalnum((unsigned char)*c) ? (char)toupper((unsigned char)*c) : '_';
    return variable;
}

static bool read_api_key(peer *peers, size_t peer_count, size_t index, error_msg *err) {
    char *variable = format_key_variable(&peers[index]);
    const char *key = getenv(variable), *unnamed_key = getenv(KEY_VARIABLE);
    bool ok = true;
    if (!key && unnamed_key && *unnamed_key) {
        key = unnamed_key;
        ok = peer_count == 1 ||
             error_set(err,
                       KEY_VARIABLE " is for a single peer, and there are %zu: unset it, and give "
                                    "each key its peer's variable, such as %s",
                       peer_count, variable);
    }
    peers[index].api_key = key && *key ? key : nullptr;
    for (size_t i = 0; ok && peers[index].api_key && i < index; i++) {
        char *other = format_key_variable(&peers[i]);
        if (!strcmp(other, variable))
            ok = error_set(err, "peers %s and %s would both get %s: rename one", peers[i].name,
                           peers[index].name, variable);
        free(other);
    }
    free(variable);
    return ok;
}

bool peer_read_api_keys(peer *peers, size_t peer_count, error_msg *err) {
    for (size_t i = 0; i < peer_count; i++)
        if (!read_api_key(peers, peer_count, i, err)) return false;
    return true;
}

static peer_mode get_mode(bool is_speculative) {
    return is_speculative ? PEER_MODE_SPECULATIVE : PEER_MODE_TARGET_ONLY;
}

/* gallop reports `speculation`. SGLang reports its launch arguments, with null for no algorithm. */
static peer_mode read_server_info(const endpoint *server, const char *path) {
    cJSON *info = http_get_json(server, path, &(error_msg){});
    const char *speculation = json_get_text(info, "speculation");
    const cJSON *algorithm = cJSON_GetObjectItemCaseSensitive(info, "speculative_algorithm");
    peer_mode mode = PEER_MODE_UNKNOWN;
    if (speculation) {
        mode = get_mode(strcmp(speculation, "off") != 0);
    } else if (algorithm) {
        const char *name = cJSON_GetStringValue(algorithm);
        mode = get_mode(name && strcasecmp(name, "none") != 0);
    }
    cJSON_Delete(info);
    return mode;
}

/* llama.cpp. Its /metrics lists the speculation counters in either mode. */
static peer_mode read_slots(const endpoint *server) {
    cJSON *slots = http_get_json(server, "/slots", &(error_msg){});
    const cJSON *flag = json_get(cJSON_GetArrayItem(slots, 0), "speculative");
    peer_mode mode = cJSON_IsBool(flag) ? get_mode(cJSON_IsTrue(flag)) : PEER_MODE_UNKNOWN;
    cJSON_Delete(slots);
    return mode;
}

/* vLLM registers its speculation counters only if it has a speculative config. */
static peer_mode read_metrics(const endpoint *server) {
    bytes metrics = {};
    bytes_add(&metrics, "\n");
    peer_mode mode = PEER_MODE_UNKNOWN;
    if (http_call(server, "/metrics", nullptr, &metrics, &(error_msg){}) &&
        strstr(metrics.data, "\nvllm:num_requests_running"))
        mode = get_mode(strstr(metrics.data, "\nvllm:spec_decode_num_draft"));
    bytes_free(&metrics);
    return mode;
}

peer_mode peer_detect_mode(const endpoint *server) {
    peer_mode mode = read_server_info(server, "/server_info");
    if (mode == PEER_MODE_UNKNOWN) mode = read_server_info(server, "/get_server_info");
    if (mode == PEER_MODE_UNKNOWN) mode = read_slots(server);
    return mode == PEER_MODE_UNKNOWN ? read_metrics(server) : mode;
}

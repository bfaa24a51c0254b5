/* peer.h: a server that is already running: its --peer options, API key and speculation mode. */
#pragma once
#include "bench/serving/http.h"

typedef enum { PEER_MODE_UNKNOWN, PEER_MODE_TARGET_ONLY, PEER_MODE_SPECULATIVE } peer_mode;

typedef struct {
    char *name;          /* the caller frees it */
    const char *url;     /* points into the parsed argument */
    const char *api_key; /* points into the environment; may be nullptr */
    peer_mode stated_mode;
} peer;

/* Parses the NAME=URL of --peer. */
bool peer_parse(const char *argument, peer *out, error_msg *err);
/* Applies the NAME=MODE of --peer-mode to the peer of that name. */
bool peer_set_mode(const char *argument, peer *peers, size_t peer_count, error_msg *err);
/* Sets each api_key from GALLOP_PEER_API_KEY_<NAME>, or for a single peer from GALLOP_PEER_API_KEY.
 * Fails if a key could belong to more than one peer. */
bool peer_read_api_keys(peer *peers, size_t peer_count, error_msg *err);

/* Queries the status routes of gallop, SGLang, llama.cpp and vLLM. */
peer_mode peer_detect_mode(const endpoint *server);

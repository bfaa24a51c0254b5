/* options.h: the server's configuration. */
#pragma once
#include <stdint.h>

/* The strings must outlive the server. */
typedef struct {
    const char *host;
    int32_t port;           /* 0 selects an ephemeral port */
    const char *api_key;    /* may be nullptr */
    bool no_auth;           /* allows a host other than loopback without a key */
    const char *model_name; /* the name in responses and /v1/models */
    const char *model_path; /* as the user gave it */
    bool sends_keep_alive;  /* send keep-alive comments on idle OpenAI streams by default */
} server_options;

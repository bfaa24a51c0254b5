/* web.h: initializes libcurl and OpenSSL with mem.h's allocator. With their default allocators they
 * report an allocation failure as an unrelated error, or silently ignore an option. */
#pragma once
#include <curl/curl.h>

/* Call before any other function of either library. Thread-safe and idempotent. */
void web_init(void);

/* Calls web_init and creates a handle for `url`; free it with curl_easy_cleanup. The bearer `token`
 * may be nullptr. libcurl does not send it after a redirect to another host, port or scheme. */
CURL *web_create_handle(const char *url, const char *token);

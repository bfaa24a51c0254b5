/* access.h: access control checks. Pure functions of the request headers, which may be nullptr. */
#pragma once
#include <sys/socket.h>

bool access_is_loopback(const struct sockaddr_storage *address);

/* Whether the Host header is `own_name`, localhost or a loopback address. This prevents DNS
 * rebinding: a page whose domain resolves to 127.0.0.1 still sends that domain as Host. */
bool access_is_local_host(const char *host, const char *own_name);

/* Whether the Origin or Sec-Fetch-Site header marks the request as cross-site. */
bool access_is_cross_site(const char *origin, const char *fetch_site, const char *host);

/* Whether "Authorization: Bearer" or "x-api-key" equals `key`. The comparison is constant-time. */
bool access_has_key(const char *authorization, const char *x_api_key, const char *key);

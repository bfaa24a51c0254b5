#include "server/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static bool is_loopback_v4(struct in_addr address) {
    return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
}

bool access_is_loopback(const struct sockaddr_storage *address) {
    if (address->ss_family == AF_INET) {
        return is_loopback_v4(((const struct sockaddr_in *)address)->sin_addr);
    }
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

bool access_is_local_host(const char *host, const char *own_name) {
    if (!host) return true; /* Browsers always send Host. */
    size_t n = host[0] == '[' ? strcspn(host, "]") + 1 : strcspn(host, ":");
    char name[256];
    if (n >= sizeof name || n > strlen(host)) return false;
    const char *port = host + n + (host[n] == ':');
    if (port[strspn(port, "0123456789")]) return false;
    snprintf(name, sizeof name, "%.*s", (int)n, host);
    struct in_addr address;
    return !strcasecmp(name, "localhost") || !strcmp(name, "[::1]") ||
           (own_name && !strcasecmp(name, own_name)) ||
           (inet_pton(AF_INET, name, &address) == 1 && is_loopback_v4(address));
}

bool access_is_cross_site(const char *origin, const char *fetch_site, const char *host) {
    /* Image loads and link navigations send no Origin, but can reach a GET route. */
    if (!origin) return fetch_site && !strcmp(fetch_site, "cross-site");
    const char *site = strstr(origin, "://");
    if (!site || !host) return true;
    site += strlen("://");
    return strcasecmp(site, host) != 0 &&
           !(access_is_local_host(site, nullptr) && access_is_local_host(host, nullptr));
}

/* Comparing SHA-256 digests also hides the key's length. */
static bool is_same_secret(const char *provided, const char *key) {
    unsigned char a[SHA256_DIGEST_LENGTH], b[SHA256_DIGEST_LENGTH];
    return SHA256((const unsigned char *)provided, strlen(provided), a) &&
           SHA256((const unsigned char *)key, strlen(key), b) && !CRYPTO_memcmp(a, b, sizeof a);
}

bool access_has_key(const char *authorization, const char *x_api_key, const char *key) {
    static const char SCHEME[] = "Bearer ";
    if (x_api_key && is_same_secret(x_api_key, key)) return true;
    return authorization && !strncasecmp(authorization, SCHEME, strlen(SCHEME)) &&
           is_same_secret(authorization + strlen(SCHEME), key);
}

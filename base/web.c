#include "base/web.h"

#include <openssl/crypto.h>
#include <pthread.h>

#include "base/mem.h"

static void *reallocate(void *old, size_t n) {
    return mem_resize(old, n, 1);
}

static void *crypto_allocate(size_t n, const char *, int) {
    return mem_alloc_uninitialized(n);
}

static void *crypto_reallocate(void *old, size_t n, const char *, int) {
    if (n) return reallocate(old, n);
    free(old);
    return nullptr;
}

static void init_libraries(void) {
    CRYPTO_set_mem_functions(crypto_allocate, crypto_reallocate, nullptr);
    curl_global_init_mem(CURL_GLOBAL_DEFAULT, mem_alloc_uninitialized, free, reallocate, mem_strdup,
                         mem_alloc);
}

void web_init(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_libraries);
}

CURL *web_create_handle(const char *url, const char *token) {
    web_init();
    CURL *curl = mem_require(curl_easy_init());
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    if (token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
    }
    return curl;
}

#include "server/listen.h"

#include <errno.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

bool listen_resolve(const char *host, struct sockaddr_storage *address, error_msg *err) {
    struct addrinfo *results = nullptr, hints = {.ai_socktype = SOCK_STREAM};
    int status = getaddrinfo(host, nullptr, &hints, &results);
    if (status) return error_set(err, "--host %s: %s", host, gai_strerror(status));
    const struct addrinfo *entry = results;
    while (entry->ai_family != AF_INET && entry->ai_next) entry = entry->ai_next;
    *address = (struct sockaddr_storage){};
    memcpy(address, entry->ai_addr, entry->ai_addrlen);
    freeaddrinfo(results);
    return true;
}

int listen_open(struct sockaddr_storage address, int32_t *port, error_msg *err) {
    union {
        struct sockaddr_storage storage;
        struct sockaddr any;
        struct sockaddr_in v4; /* sin6_port has the same offset as sin_port. */
    } endpoint = {address};
    endpoint.v4.sin_port = htons((uint16_t)*port);
    socklen_t n = sizeof endpoint;
    int listener = socket(address.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(listener, &endpoint.any, n) || listen(listener, SOMAXCONN) ||
        getsockname(listener, &endpoint.any, &n)) {
        error_format(err, "cannot listen on port %d: %s; choose another with %s", *port,
                     strerror(errno), errno == EADDRINUSE || errno == EACCES ? "--port" : "--host");
        if (listener >= 0) close(listener);
        return -1;
    }
    *port = ntohs(endpoint.v4.sin_port);
    return listener;
}

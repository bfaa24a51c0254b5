/* listen.h: creates the listening socket for --host and --port. */
#pragma once
#include <stdint.h>
#include <sys/socket.h>

#include "base/error.h"

/* Resolves `host`, preferring IPv4 to IPv6. */
bool listen_resolve(const char *host, struct sockaddr_storage *address, error_msg *err);
/* Returns a listening socket, or -1. If *port is 0, stores the assigned ephemeral port there. */
int listen_open(struct sockaddr_storage address, int32_t *port, error_msg *err);

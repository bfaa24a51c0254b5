#include "server/random_id.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

uint64_t random_u64(void) {
    uint64_t value = 0;
    while (getrandom(&value, sizeof value, 0) < 0 && errno == EINTR) {
    }
    return value;
}

void random_id_generate(char id[RANDOM_ID_BYTES], const char *prefix) {
    snprintf(id, RANDOM_ID_BYTES, "%s%016" PRIx64 "%08" PRIx32, prefix, random_u64(),
             (uint32_t)random_u64());
}

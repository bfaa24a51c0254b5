/* random_id.h: ids and seeds from the system's random source. */
#pragma once
#include <stdint.h>

constexpr int RANDOM_ID_BYTES = 40;

uint64_t random_u64(void);
/* Writes `prefix` followed by 24 random hex digits. */
void random_id_generate(char id[RANDOM_ID_BYTES], const char *prefix);

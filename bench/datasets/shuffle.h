/* shuffle.h: reproduces Python's random.Random(seed).shuffle, which published benchmarks use to
 * select their samples. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Returns a permutation of [0, n). The caller frees it. */
uint32_t *shuffle_like_python(uint32_t seed, uint32_t n);

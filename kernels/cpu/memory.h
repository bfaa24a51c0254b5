/* memory.h: large anonymous mappings for weights, KV cache and workspace. */
#pragma once
#include <stddef.h>

#include "base/error.h"

/* Maps zeroed memory that is committed on first touch, with transparent huge pages if available.
 * Returns nullptr if mmap fails. */
void *cpu_map_memory(size_t byte_count, error_msg *err);
void cpu_unmap_memory(void *memory, size_t byte_count); /* Accepts nullptr. */

/* hash_table.h: uthash with mem.h's allocator. By default it exits silently when out of memory. */
#pragma once
#include "base/mem.h"

#define uthash_malloc mem_alloc_uninitialized
#include <uthash.h>

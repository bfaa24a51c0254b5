/* checkpoint_fuzzing.h: helpers for the checkpoint fuzzers. They replace a file mapping with a heap
 * copy, so that AddressSanitizer detects a read one byte past its end. */
#pragma once
#include "checkpoint/checkpoint.h"

/* Writes a file in a temporary directory. The returned path is valid until the next call. */
const char *fuzz_write_file(const char *name, const void *data, size_t n);
/* Looks up a tensor of that shape and, if it exists, reads its first and last rows and its last
 * block as a backend would. */
void fuzz_read_tensor(checkpoint *c, const char *name, int64_t row_count, int64_t column_count);

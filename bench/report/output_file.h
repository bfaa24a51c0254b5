/* output_file.h: writes a report without losing an existing file. Every error names the path. */
#pragma once
#include "base/bytes.h"
#include "base/error.h"

/* Fails if output_file_write would be unable to write `path`. Modifies no file. */
bool output_file_check(const char *path, error_msg *err);
/* Replaces a regular file atomically, through any symbolic links and with its permissions; after a
 * failure the old content remains. A pipe or device is written directly. */
bool output_file_write(const char *path, const bytes *content, error_msg *err);

/* Whether both paths resolve to the same regular file, which need not exist. */
bool output_file_is_same(const char *path, const char *other_path);
/* Whether `path` is a file of the checkpoint at `checkpoint_path`, a directory or a file. */
bool output_file_is_in_checkpoint(const char *path, const char *checkpoint_path);

/* file.h: whole-file I/O. Every error message includes the path. */
#pragma once
#include "base/bytes.h"
#include "base/error.h"

/* Appends the file's content to *out. Works on pipes and /proc too. */
bool file_read(const char *path, bytes *out, error_msg *err);
bool file_write(const char *path, const void *data, size_t n, error_msg *err);
bool file_exists(const char *path);
bool file_is_directory(const char *path);
/* Creates the missing parent directories of `path`. */
bool file_make_parents(const char *path, error_msg *err);

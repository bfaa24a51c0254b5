/* command_line.h: formats arguments as a command for a POSIX shell. */
#pragma once
#include <stddef.h>

/* Quotes the words that need it, and removes the credentials from URLs. The caller frees the
 * result, which is nullptr if word_count is 0. */
char *command_line_format(char *const *words, size_t word_count);

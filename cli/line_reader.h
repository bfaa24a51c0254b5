/* line_reader.h: reads messages from stdin, with line editing and history on a terminal. */
#pragma once

typedef struct line_reader line_reader;

line_reader *line_reader_create(void);
void line_reader_destroy(line_reader *r);

/* Reads one message: a line, plus the lines joined to it by a trailing backslash or a paste. The
 * result is valid until the next call. It is empty if a signal interrupted the read, and nullptr at
 * end-of-file. */
const char *line_reader_read_message(line_reader *r);

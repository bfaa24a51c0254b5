#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

void log_info(const char *format, ...) {
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    /* Replace control characters, so that text from files and requests cannot inject log lines or
     * terminal escape sequences. */
    for (char *c = line; *c; c++) {
        if ((unsigned char)*c < ' ' || *c == 0x7f) *c = ' ';
    }
    fprintf(stderr, "gallop: %s\n", line);
}

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_format(error_msg *err, const char *format, ...) {
    error_msg next; /* An argument may point into *err. */
    va_list args;
    va_start(args, format);
    vsnprintf(next.text, sizeof next.text, format, args);
    va_end(args);
    *err = next;
}

void error_prepend(error_msg *err, const char *format, ...) {
    error_msg context;
    va_list args;
    va_start(args, format);
    vsnprintf(context.text, sizeof context.text, format, args);
    va_end(args);
    error_format(err, "%s: %s", context.text, err->text);
}

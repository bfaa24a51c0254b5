/* log.h: one-line messages on stderr. Thread-safe. */
#pragma once

[[gnu::format(printf, 1, 2)]] void log_info(const char *format, ...);
#define log_error(format, ...) log_info("error: " format, __VA_ARGS__)

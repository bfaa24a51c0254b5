/* progress.h: a progress bar on stderr (if it is a terminal), and SIGINT handling. Not thread-safe.
 */
#pragma once
#include <stdint.h>

typedef struct {
    int64_t done_count, total_count;
    double start_s, last_draw_s;
    char label[96];
} progress;

progress progress_begin(int64_t total_count);
[[gnu::format(printf, 2, 3)]] void progress_set_label(progress *p, const char *format, ...);
void progress_advance(progress *p, int64_t n); /* n = 0 only refreshes the bar. */
/* Logs a line above the bar, with the estimated remaining time. */
[[gnu::format(printf, 2, 3)]] void progress_log(progress *p, const char *format, ...);
void progress_end(void);

/* After this call, the first SIGINT or SIGTERM only sets a flag; a second terminates the process.
 */
void interrupt_install_handler(void);
bool interrupt_is_requested(void);
void sleep_seconds(double seconds); /* Returns early on a signal. */

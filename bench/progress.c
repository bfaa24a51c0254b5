#include "bench/progress.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "bench/report/document.h"

constexpr int BAR_WIDTH = 20;
constexpr int TIME_TEXT_BYTES = 40;

static volatile sig_atomic_t is_interrupted;

static void on_interrupt(int) {
    is_interrupted = 1;
}

void interrupt_install_handler(void) {
    struct sigaction action = {.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
}

bool interrupt_is_requested(void) {
    return is_interrupted;
}

void sleep_seconds(double seconds) {
    usleep((useconds_t)(seconds * 1e6));
}

progress progress_begin(int64_t total_count) {
    return (progress){.total_count = total_count, .start_s = clock_get_seconds()};
}

static const char *format_remaining_time(const progress *p, char text[TIME_TEXT_BYTES]) {
    if (!p->done_count) return "-:-- left";
    long remaining_s = (long)((clock_get_seconds() - p->start_s) *
                                  (p->total_count - p->done_count) / p->done_count +
                              0.5);
    snprintf(text, TIME_TEXT_BYTES, "%ld:%02ld left", remaining_s / 60, remaining_s % 60);
    return text;
}

static void draw_bar(progress *p) {
    p->last_draw_s = clock_get_seconds();
    if (!isatty(STDERR_FILENO)) return;
    char text[TIME_TEXT_BYTES];
    fprintf(stderr, "\r\033[K[%-*.*s] %3d%% %s  %.38s", BAR_WIDTH,
            (int)(BAR_WIDTH * p->done_count / p->total_count), "####################",
            (int)(100 * p->done_count / p->total_count), format_remaining_time(p, text), p->label);
}

void progress_set_label(progress *p, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(p->label, sizeof p->label, format, arguments);
    va_end(arguments);
    draw_bar(p);
}

void progress_advance(progress *p, int64_t n) {
    p->done_count += n;
    if (clock_get_seconds() - p->last_draw_s > 0.25) draw_bar(p);
}

void progress_log(progress *p, const char *format, ...) {
    char line[1200], text[TIME_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    bytes escaped = {}; /* `line` may contain text from a server. */
    document_escape(&escaped, FORMAT_TERMINAL, line);
    progress_end();
    log_info("%s (%s)", bytes_text(&escaped), format_remaining_time(p, text));
    bytes_free(&escaped);
    draw_bar(p);
}

void progress_end(void) {
    if (isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
}

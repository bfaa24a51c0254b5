/* report.h: writes a benchmark report as JSON, terminal text, Markdown and HTML. */
#pragma once
#include "bench/report/document.h"
#include "bench/statistics.h"

/* Each may be nullptr. */
typedef struct {
    const char *json, *markdown, *html;
} report_paths;

typedef struct {
    const char *option, *path; /* the path may be nullptr */
    bool is_checkpoint;
} report_input;

/* Fails if one of `paths` would overwrite `input`. */
bool report_check_input(const report_paths *paths, report_input input, error_msg *err);
/* Fails if one of `paths` is not writable, or if two are the same file. Modifies no file. */
bool report_check_paths(const report_paths *paths, error_msg *err);
/* Prints the tables on stdout and writes the files. A failed write does not stop the others. */
bool report_write(const cJSON *report, const report_paths *paths, error_msg *err);

/* The sections of report_write. Each writes nothing if `report` lacks the members that it reads. */
void report_add_sweep_tables(document *d, const cJSON *report);
void report_add_sweep_plots(bytes *html, const cJSON *report);
void report_add_kernel_table(document *d, const cJSON *report);

/* Renders the plots of a sweep report. */
#include "bench/report/plot.h"
#include "bench/report/report.h"
#include "bench/serving/process.h"

enum { THROUGHPUT, TPOT, TTFT, ACCEPTANCE, MEMORY, PLOT_COUNT };

static void add_run(plot *plots, const cJSON *run, size_t color_index, string_list *series_names) {
    const char *label = json_get_text(run, "label");
    double concurrency = json_get_real(run, "concurrency"), tok_s = json_get_real(run, "tok_s");
    plot_add(&plots[THROUGHPUT], label, color_index,
             (plot_point){concurrency, tok_s, json_get_real_at(run, "tok_s_range", 0),
                          json_get_real_at(run, "tok_s_range", 1)});
    plot_add(&plots[TPOT], label, color_index,
             (plot_point){tok_s, json_get_real(json_get(run, "tpot_ms"), "p50")});
    plot_add(&plots[TTFT], label, color_index,
             (plot_point){tok_s, json_get_real(json_get(run, "ttft_ms"), "p50")});

    int depth = cJSON_GetArraySize(json_get(run, "accept_rate_by_position"));
    if (depth) vec_push(series_names, mem_format("%s, concurrency %.0f", label, concurrency));
    for (int i = 0; i < depth; i++)
        plot_add(&plots[ACCEPTANCE], series_names->items[series_names->n - 1], series_names->n - 1,
                 (plot_point){i + 1, 100 * json_get_real_at(run, "accept_rate_by_position", i)});
}

void report_add_sweep_plots(bytes *html, const cJSON *report) {
    plot plots[PLOT_COUNT] = {
        {PLOT_CATEGORY_LINES, "Throughput against concurrency", "concurrency", "output tok/s"},
        {PLOT_LINES, "Latency per token against throughput", "output tok/s", "median TPOT, ms"},
        {PLOT_LINES, "First-token latency against throughput", "output tok/s", "median TTFT, ms"},
        {PLOT_CATEGORY_LINES, "Acceptance by draft position", "position", "% accepted"},
        {PLOT_BARS, "Memory per stage", "stage", "MiB"},
    };
    string_list series_names = {};
    size_t color_index = 0;
    const cJSON *engine, *run;
    cJSON_ArrayForEach (engine, json_get(report, "engines")) {
        const char *label = json_get_text(engine, "label");
        const cJSON *last_run = nullptr;
        cJSON_ArrayForEach (run, json_get(report, "runs"))
            if (!json_get(run, "error") && !strcmp(json_get_text(run, "label"), label))
                add_run(plots, last_run = run, color_index, &series_names);
        for (int i = 0; i < cJSON_GetArraySize(json_get(last_run, "memory_mib")); i++)
            plot_add(&plots[MEMORY], label, color_index,
                     (plot_point){i, json_get_real_at(last_run, "memory_mib", i)});
        color_index++;
    }
    for (int i = 0; i < PLOT_COUNT; i++) plot_write(&plots[i], html);
    string_list_free(&series_names);
}

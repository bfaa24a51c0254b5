/* Renders the tables of a report. */
#include <math.h>

#include "bench/report/report.h"

static void add_text(table *t, const cJSON *object, const char *key) {
    const char *text = json_get_text(object, key);
    table_add(t, "%s", text ? text : "-");
}

static void add_identity(table *t, const cJSON *run) {
    add_text(t, run, "engine");
    add_text(t, run, "mode");
    table_add_number(t, json_get_real(run, "pp"), 0);
    table_add_number(t, json_get_real(run, "concurrency"), 0);
}

static void add_latency(table *t, const cJSON *run, const char *key) {
    double p50 = json_get_real(json_get(run, key), "p50"),
           p99 = json_get_real(json_get(run, key), "p99");
    int decimals = p50 < 1 ? 3 : p50 < 10 ? 2 : 1;
    if (isnan(p50))
        table_add(t, "-");
    else
        table_add(t, "%.*f / %.*f", decimals, p50, decimals, p99);
}

/* Adds the median, and its range over the repeats unless the minimum equals the maximum. */
static void add_median_range(table *t, const cJSON *run, const char *key, int decimals,
                             const char *unit) {
    char *range_key = mem_format("%s_range", key);
    double value = json_get_real(run, key);
    double low = json_get_real_at(run, range_key, 0), high = json_get_real_at(run, range_key, 1);
    free(range_key);
    if (isnan(value))
        table_add(t, "-");
    else if (low == high)
        table_add(t, "%.*f%s", decimals, value, unit);
    else
        table_add(t, "%.*f%s (%.*f-%.*f)", decimals, value, unit, decimals, low, decimals, high);
}

static void add_memory(table *t, const cJSON *run) {
    bytes text = {};
    const cJSON *mib;
    cJSON_ArrayForEach (mib, json_get(run, "memory_mib"))
        bytes_printf(&text, "%s%.0f", text.n ? " + " : "", mib->valuedouble);
    table_add(t, "%s", text.n ? text.data : "-");
    bytes_free(&text);
}

static void write_results(document *d, const cJSON *runs) {
    table t = table_begin("engine|mode|pp|conc.|TTFT ms p50/p99|TPOT ms p50/p99|tok/s (range)|"
                          "accept length|% rounds drafted|speed-up (range)|same output|memory MiB",
                          2);
    const cJSON *run;
    cJSON_ArrayForEach (run, runs) {
        add_identity(&t, run);
        if (json_get(run, "error")) {
            table_add(&t, "FAILED");
            table_end_row(&t);
            continue;
        }
        add_latency(&t, run, "ttft_ms");
        add_latency(&t, run, "tpot_ms");
        add_median_range(&t, run, "tok_s", json_get_real(run, "tok_s") < 1000, "");
        table_add_number(&t, json_get_real(run, "accept_length"), 2);
        table_add_number(&t, 100 * json_get_real(run, "drafted_fraction"), 0);
        add_median_range(&t, run, "speedup", 2, "x");
        const cJSON *identical_output = json_get(run, "identical_output");
        if (cJSON_IsFalse(identical_output))
            table_add(&t, "NO: %.0f differ", json_get_real(run, "different_replies"));
        else
            table_add(&t, identical_output ? "yes" : "-");
        add_memory(&t, run);
    }
    document_add_table(d, "Results", &t);
}

static void write_failures(document *d, const cJSON *runs) {
    table t = table_begin("engine|mode|pp|conc.|cause", 5);
    const cJSON *run;
    cJSON_ArrayForEach (run, runs) {
        if (!json_get(run, "error")) continue;
        add_identity(&t, run);
        add_text(&t, run, "error");
    }
    document_add_table(d, "Failed cases", &t);
}

static void write_comparison(document *d, const cJSON *runs) {
    table t = table_begin("gallop|against|its mode|conc.|ratio of tok/s (range)", 3);
    const cJSON *run;
    cJSON_ArrayForEach (run, runs) {
        const cJSON *comparisons[] = {run, json_get(run, "second_comparison")};
        for (size_t i = 0; i < COUNT_OF(comparisons); i++) {
            if (!json_get(comparisons[i], "gallop_ratio")) continue;
            add_text(&t, comparisons[i], "compared_with");
            add_text(&t, run, "label");
            add_text(&t, run, "mode");
            table_add_number(&t, json_get_real(run, "concurrency"), 0);
            add_median_range(&t, comparisons[i], "gallop_ratio", 2, "x");
        }
    }
    document_add_table(d, "Side by side", &t);
}

static void write_round_times(document *d, const cJSON *runs) {
    table t = table_begin(
        "engine|mode|pp|conc.|round ms|draft ms|verify ms|host ms|GB/s|% of bandwidth", 2);
    static const char *const KEYS[] = {"total", "draft", "verify", "host"};
    bool exceeds_bandwidth = false;
    const cJSON *run;
    cJSON_ArrayForEach (run, runs) {
        const cJSON *ms = json_get(run, "round_ms");
        if (!ms) continue;
        add_identity(&t, run);
        for (size_t i = 0; i < COUNT_OF(KEYS); i++)
            table_add_number(&t, json_get_real(ms, KEYS[i]), 3);
        table_add_number(&t, json_get_real(run, "decode_gb_s"), 1);
        table_add_number(&t, 100 * json_get_real(run, "bandwidth_share"), 0);
        exceeds_bandwidth |= json_get_real(run, "bandwidth_share") > 1;
    }
    document_add_table(d, "Time per decode round", &t);
    if (exceeds_bandwidth) document_add_paragraph(d, "Above 100%, the weights came from a cache.");
}

static void write_acceptance(document *d, const cJSON *runs) {
    int depth = 0;
    const cJSON *run;
    cJSON_ArrayForEach (run, runs)
        depth = MAX(depth, cJSON_GetArraySize(json_get(run, "accept_rate_by_position")));
    bytes header = {};
    bytes_add(&header, "engine|mode|pp|conc.");
    for (int i = 1; i <= depth; i++) bytes_printf(&header, "|%d", i);
    table t = table_begin(header.data, 2);
    bytes_free(&header);
    cJSON_ArrayForEach (run, runs) {
        if (!cJSON_GetArraySize(json_get(run, "accept_rate_by_position"))) continue;
        add_identity(&t, run);
        for (int i = 0; i < depth; i++)
            table_add_number(&t, 100 * json_get_real_at(run, "accept_rate_by_position", i), 0);
    }
    document_add_table(d, "Acceptance by draft position, in % of the rounds that proposed there",
                       &t);
}

static const cJSON *find_last_run(const cJSON *runs, const cJSON *engine) {
    const cJSON *run, *last = nullptr;
    cJSON_ArrayForEach (run, runs)
        if (!json_get(run, "error") &&
            !strcmp(json_get_text(run, "label"), json_get_text(engine, "label")))
            last = run;
    return last;
}

static void write_memory(document *d, const cJSON *runs, const cJSON *engines) {
    static const char *const KEYS[] = {"weights_bytes", "draft_bytes", "kv_bytes",
                                       "overhead_bytes"};
    table t = table_begin("engine|stage|measured|weights|draft|KV|other", 1);
    const cJSON *engine, *mib;
    cJSON_ArrayForEach (engine, engines) {
        int stage = 0;
        cJSON_ArrayForEach (mib, json_get(find_last_run(runs, engine), "memory_mib")) {
            const cJSON *planned = cJSON_GetArrayItem(json_get(engine, "stages"), stage);
            add_text(&t, engine, "label");
            table_add(&t, "%d", stage++);
            table_add_number(&t, mib->valuedouble, 1);
            for (size_t i = 0; i < COUNT_OF(KEYS); i++)
                table_add_number(&t, json_get_real(planned, KEYS[i]) / 0x1p20, 1);
        }
    }
    document_add_table(d, "Memory in MiB, measured and planned", &t);
}

static void write_engines(document *d, const cJSON *engines) {
    bool is_wide = d->format != FORMAT_TERMINAL;
    table t = table_begin(is_wide ? "engine|version|drafts by|ready in s|command"
                                  : "engine|version|drafts by|ready in s",
                          5);
    const cJSON *engine;
    cJSON_ArrayForEach (engine, engines) {
        add_text(&t, engine, "label");
        add_text(&t, engine, "version");
        add_text(&t, engine, "drafts_by");
        table_add_number(&t, json_get_real(engine, "ready_s"), 2);
        if (is_wide) add_text(&t, engine, "command");
    }
    document_add_table(d, "Engines", &t);
}

void report_add_sweep_tables(document *d, const cJSON *report) {
    const cJSON *runs = json_get(report, "runs"), *engines = json_get(report, "engines");
    write_results(d, runs);
    write_failures(d, runs);
    write_comparison(d, runs);
    if (d->format == FORMAT_HTML) report_add_sweep_plots(&d->out, report);
    write_round_times(d, runs);
    write_acceptance(d, runs);
    write_memory(d, runs, engines);
    write_engines(d, engines);
}

void report_add_kernel_table(document *d, const cJSON *report) {
    const cJSON *kernels = json_get(report, "kernels"), *entry;
    table t = table_begin(
        "rows|operation|bound by|calls|ms per step|us per call|GB/s|GFLOP/s|% of roofline", 3);
    cJSON_ArrayForEach (entry, kernels) {
        const char *bound = json_get_text(entry, "bound_by");
        double ms = json_get_real(entry, "ms"), byte_count = json_get_real(entry, "bytes");
        table_add(&t, "%.0f %s", json_get_real(entry, "rows"), json_get_text(entry, "rows_kind"));
        table_add(&t, "%s", json_get_text(entry, "op"));
        table_add(&t, "%s", bound ? bound : "-");
        table_add_number(&t, json_get_real(entry, "calls"), 0);
        table_add_number(&t, ms, 3);
        table_add_number(&t, 1e3 * ms / json_get_real(entry, "calls"), 1);
        table_add_number(&t, byte_count > 0 ? byte_count / ms / 1e6 : NAN, 1);
        table_add_number(&t, byte_count > 0 ? json_get_real(entry, "flops") / ms / 1e6 : NAN, 0);
        table_add_number(&t, 100 * json_get_real(entry, "roofline_ms") / ms, 0);
    }
    document_add_table(d, "Backend operations", &t);
}

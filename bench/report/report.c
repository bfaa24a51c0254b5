#include "bench/report/report.h"

#include <errno.h>
#include <stdio.h>

#include "bench/report/output_file.h"

bool report_check_paths(const report_paths *paths, error_msg *err) {
    const char *outputs[] = {paths->json, paths->markdown, paths->html};
    for (size_t i = 0; i < COUNT_OF(outputs); i++) {
        if (!outputs[i]) continue;
        if (!output_file_check(outputs[i], err)) return false;
        for (size_t j = 0; j < i; j++)
            if (outputs[j] && output_file_is_same(outputs[i], outputs[j]))
                return error_set(err, "two reports would be written to %s", outputs[i]);
    }
    return true;
}

bool report_check_input(const report_paths *paths, report_input input, error_msg *err) {
    const char *outputs[] = {paths->json, paths->markdown, paths->html};
    for (size_t i = 0; input.path && i < COUNT_OF(outputs); i++) {
        if (outputs[i] &&
            (input.is_checkpoint ? output_file_is_in_checkpoint(outputs[i], input.path)
                                 : output_file_is_same(outputs[i], input.path)))
            return error_set(err, "the report %s would overwrite an input, from %s", outputs[i],
                             input.option);
    }
    return true;
}

static void write_notes(document *d, const cJSON *notes) {
    if (cJSON_GetArraySize(notes)) document_add_heading(d, "Notes");
    const cJSON *note;
    cJSON_ArrayForEach (note, notes) document_add_paragraph(d, note->valuestring);
}

static bytes render_document(const cJSON *report, document_format format) {
    const cJSON *settings = json_get(report, "settings");
    document d = {.format = format};
    char *title =
        mem_format("gallop bench: %s%s", json_get_text(settings, "model"),
                   cJSON_IsTrue(json_get(settings, "random_weights")) ? " (random weights)" : "");
    document_begin(&d, title);
    free(title);
    report_add_sweep_tables(&d, report);
    report_add_kernel_table(&d, report);
    write_notes(&d, json_get(report, "notes"));
    document_add_properties(&d, "Settings", settings);
    document_add_properties(&d, "Machine", json_get(report, "machine"));
    document_end(&d);
    return d.out;
}

/* Replaces invalid UTF-8 with U+FFFD: cJSON copies bytes unchanged, and a path or a server's
 * message may be invalid. */
static bytes render_json(const cJSON *report) {
    bytes out = {};
    char *text = cJSON_Print(report);
    for (size_t offset = 0, n = strlen(text); offset < n; offset++) {
        size_t valid_count = utf8_get_valid_length(text + offset, n - offset);
        bytes_append(&out, text + offset, valid_count);
        offset += valid_count;
        if (offset < n) bytes_add(&out, "\uFFFD");
    }
    bytes_add(&out, "\n");
    cJSON_free(text);
    return out;
}

static bool write_and_free(const char *path, bytes content, error_msg *err) {
    bool ok = output_file_write(path, &content, err);
    bytes_free(&content);
    return ok;
}

bool report_write(const cJSON *report, const report_paths *paths, error_msg *err) {
    bool ok = true;
    if (paths->json) ok &= write_and_free(paths->json, render_json(report), err);
    if (paths->markdown)
        ok &= write_and_free(paths->markdown, render_document(report, FORMAT_MARKDOWN), err);
    if (paths->html) ok &= write_and_free(paths->html, render_document(report, FORMAT_HTML), err);
    bytes text = render_document(report, FORMAT_TERMINAL);
    if (fputs(text.data, stdout) < 0 || fflush(stdout))
        ok = error_set(err, "stdout: %s", strerror(errno));
    bytes_free(&text);
    return ok;
}

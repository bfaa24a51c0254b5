#include "bench/report/document.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

static const char STYLE[] =
    "body{font:15px/1.5 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:1180px;"
    "margin:2em auto;padding:0 1em}h2{font-size:1.15em;margin:1.8em 0 .4em}"
    ".scroll{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}"
    "th,td{padding:.3em .7em;text-align:left;border-bottom:1px solid #dde2e8;vertical-align:top}"
    "th{background:#f3f5f8;vertical-align:bottom}.n{text-align:right}td.n{white-space:nowrap}"
    "svg{width:570px;max-width:100%;margin:1.5em 1em 0 0;vertical-align:top}";

table table_begin(const char *header, size_t text_column_count) {
    table t = {.text_column_count = text_column_count};
    for (const char *cursor = header; *cursor; cursor += *cursor == '|') {
        int n = (int)strcspn(cursor, "|");
        table_add(&t, "%.*s", n, cursor);
        cursor += n;
    }
    t.column_count = t.cells.n;
    return t;
}

void table_add(table *t, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = mem_vformat(format, arguments);
    va_end(arguments);
    vec_push(&t->cells, text);
}

void table_add_number(table *t, double value, int decimals) {
    if (isfinite(value))
        table_add(t, "%.*f", decimals, value);
    else
        table_add(t, "-");
}

void table_end_row(table *t) {
    while (t->cells.n % t->column_count) table_add(t, "-");
}

void document_escape(bytes *out, document_format format, const char *text) {
    for (size_t remaining_bytes = strlen(text); remaining_bytes;) {
        utf8proc_int32_t c;
        utf8proc_ssize_t n = utf8proc_iterate((const uint8_t *)text, (ssize_t)remaining_bytes, &c);
        if (n < 0) {
            bytes_add(out, "\uFFFD");
            n = 1;
        } else if (utf8proc_category(c) == UTF8PROC_CATEGORY_CC) {
            bytes_add(out, " ");
        } else if (format == FORMAT_HTML && c < 128 && strchr("&<>\"'", c)) {
            bytes_printf(out, "&#%d;", c);
        } else {
            if (format == FORMAT_MARKDOWN && c < 128 && strchr("\\`*_[]<>|&~$#", c))
                bytes_add(out, "\\");
            bytes_append(out, text, (size_t)n);
        }
        text += n;
        remaining_bytes -= (size_t)n;
    }
}

static void write_escaped(document *d, const char *prefix, const char *text, const char *suffix) {
    bytes_add(&d->out, prefix);
    document_escape(&d->out, d->format, text);
    bytes_add(&d->out, suffix);
}

void document_begin(document *d, const char *title) {
    if (d->format == FORMAT_HTML) {
        bytes_printf(&d->out,
                     "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
                     "<meta name=\"viewport\" content=\"width=device-width\">\n<style>%s</style>\n",
                     STYLE);
        write_escaped(d, "<title>", title, "</title>\n");
        write_escaped(d, "<h1>", title, "</h1>\n");
    } else {
        write_escaped(d, d->format == FORMAT_MARKDOWN ? "# " : "", title, "\n");
    }
}

void document_add_heading(document *d, const char *text) {
    static const char *const PREFIXES[] = {"\n", "\n## ", "<h2>"};
    static const char *const SUFFIXES[] = {"\n", "\n", "</h2>\n"};
    write_escaped(d, PREFIXES[d->format], text, SUFFIXES[d->format]);
}

void document_add_paragraph(document *d, const char *text) {
    static const char *const PREFIXES[] = {"", "\n", "<p>"};
    static const char *const SUFFIXES[] = {"\n", "\n", "</p>\n"};
    write_escaped(d, PREFIXES[d->format], text, SUFFIXES[d->format]);
}

static int get_text_width(const char *text) {
    int width = 0;
    for (; *text; text++) width += (*text & 0xC0) != 0x80;
    return width;
}

static void write_terminal_table(document *d, const table *t) {
    int *widths = mem_alloc(t->column_count, sizeof *widths);
    for (size_t i = 0; i < t->cells.n; i++)
        widths[i % t->column_count] =
            MAX(widths[i % t->column_count], get_text_width(t->cells.items[i]));
    for (size_t i = 0; i < t->cells.n; i++) {
        size_t column = i % t->column_count;
        bool is_text = column < t->text_column_count, is_last = column + 1 == t->column_count;
        int padding = widths[column] - get_text_width(t->cells.items[i]);
        bytes_printf(&d->out, "  %*s", is_text ? 0 : padding, "");
        write_escaped(d, "", t->cells.items[i], is_last ? "\n" : "");
        if (is_text && !is_last) bytes_printf(&d->out, "%*s", padding, "");
    }
    free(widths);
}

static void write_markdown_table(document *d, const table *t) {
    bytes_add(&d->out, "\n");
    for (size_t i = 0; i < t->cells.n; i++) {
        write_escaped(d, "| ", t->cells.items[i], (i + 1) % t->column_count ? " " : " |\n");
        if (i + 1 != t->column_count) continue;
        for (size_t column = 0; column < t->column_count; column++)
            bytes_add(&d->out, column < t->text_column_count ? "|---" : "|--:");
        bytes_add(&d->out, "|\n");
    }
}

static void write_html_table(document *d, const table *t) {
    bytes_add(&d->out, "<div class=\"scroll\"><table>\n");
    for (size_t i = 0; i < t->cells.n; i++) {
        size_t column = i % t->column_count;
        const char *tag = i < t->column_count ? "th" : "td";
        bytes_printf(&d->out, "%s<%s%s>", column ? "" : "<tr>", tag,
                     column < t->text_column_count ? "" : " class=\"n\"");
        document_escape(&d->out, FORMAT_HTML, t->cells.items[i]);
        bytes_printf(&d->out, "</%s>%s", tag, column + 1 < t->column_count ? "" : "</tr>\n");
    }
    bytes_add(&d->out, "</table></div>\n");
}

void document_add_table(document *d, const char *heading, table *t) {
    if (t->cells.n > t->column_count) {
        document_add_heading(d, heading);
        switch (d->format) {
        case FORMAT_TERMINAL: write_terminal_table(d, t); break;
        case FORMAT_MARKDOWN: write_markdown_table(d, t); break;
        case FORMAT_HTML: write_html_table(d, t); break;
        }
    }
    for (size_t i = 0; i < t->cells.n; i++) free(t->cells.items[i]);
    vec_free(&t->cells);
}

void document_add_properties(document *d, const char *heading, const cJSON *object) {
    table t = table_begin("name|value", 2);
    const cJSON *member;
    cJSON_ArrayForEach (member, object) {
        if (cJSON_IsNull(member)) continue;
        char *json = cJSON_IsString(member) ? nullptr : cJSON_PrintUnformatted(member);
        table_add(&t, "%s", member->string);
        table_add(&t, "%s", json ? json : member->valuestring);
        cJSON_free(json);
    }
    document_add_table(d, heading, &t);
}

void document_end(document *d) {
    if (d->format == FORMAT_HTML) bytes_add(&d->out, "</html>\n");
}

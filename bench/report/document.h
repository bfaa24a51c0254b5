/* document.h: renders a report as terminal text, Markdown or HTML through one interface. Every
 * string is escaped for the format, so it may come from a user or a server. */
#pragma once
#include "base/json.h"
#include "base/mem.h"

typedef enum { FORMAT_TERMINAL, FORMAT_MARKDOWN, FORMAT_HTML } document_format;

typedef struct {
    document_format format;
    bytes out;
} document;

/* `cells` is row-major, and starts with the header row. */
typedef struct {
    VEC(char *) cells;
    size_t column_count;
    size_t text_column_count; /* the leading columns, which are left-aligned */
} table;

/* `header` has the column names, separated by '|'. */
table table_begin(const char *header, size_t text_column_count);
[[gnu::format(printf, 2, 3)]] void table_add(table *t, const char *format, ...);
void table_add_number(table *t, double value, int decimals); /* NaN prints as "-". */
void table_end_row(table *t);                                /* Pads the row with "-". */

void document_begin(document *d, const char *title);
void document_add_heading(document *d, const char *text);
void document_add_paragraph(document *d, const char *text);
/* Writes nothing, including `heading`, if `t` has no data rows. Frees `t`. */
void document_add_table(document *d, const char *heading, table *t);
/* Writes the members of `object` as a table of names and values. */
void document_add_properties(document *d, const char *heading, const cJSON *object);
void document_end(document *d);

/* Control characters become spaces, and invalid UTF-8 becomes U+FFFD. */
void document_escape(bytes *out, document_format format, const char *text);

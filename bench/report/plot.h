/* plot.h: charts as inline SVG. Names and labels are escaped. */
#pragma once
#include "base/bytes.h"
#include "base/mem.h"

typedef struct {
    double x, y;
    double low, high; /* an error bar, if high > low */
} plot_point;

typedef struct {
    const char *name;   /* borrowed */
    size_t color_index; /* in the palette; lets a series keep its colour across plots */
    VEC(plot_point) points;
} plot_series;

typedef enum {
    PLOT_LINES,          /* the x axis is linear, from zero */
    PLOT_CATEGORY_LINES, /* the distinct values of x are evenly spaced */
    PLOT_BARS,           /* as PLOT_CATEGORY_LINES, with one bar per series */
} plot_kind;

typedef struct {
    plot_kind kind;
    const char *title, *x_label, *y_label;
    VEC(plot_series) series;
} plot;

/* Adds `point` to the series `name`, which is created on first use. Skips a non-finite point. */
void plot_add(plot *p, const char *name, size_t color_index, plot_point point);
/* Appends the chart to `out`, unless it has no points, and frees its series. */
void plot_write(plot *p, bytes *out);

#include "bench/report/plot.h"

#include <math.h>

#include "bench/report/document.h"
#include "bench/statistics.h"

constexpr int WIDTH = 570;
constexpr int LEFT = 64;
constexpr int RIGHT = 550;
constexpr int TOP = 36;
constexpr int BOTTOM = 286;
constexpr int LEGEND_TOP = 346;
constexpr int LINE_HEIGHT = 19;

/* The Okabe-Ito palette, which is colour-blind safe. */
static const char *const PALETTE[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                      "#e69f00", "#56b4e9", "#000000"};

typedef struct {
    double tick_interval, end; /* a linear axis runs from 0 to `end` */
    real_vec categories;       /* if not empty, the axis is categorical, with these values */
} axis;

void plot_add(plot *p, const char *name, size_t color_index, plot_point point) {
    if (!isfinite(point.x) || !isfinite(point.y)) return;
    size_t i = 0;
    while (i < p->series.n && strcmp(p->series.items[i].name, name) != 0) i++;
    if (i == p->series.n) vec_push(&p->series, (plot_series){name, color_index});
    vec_push(&p->series.items[i].points, point);
}

/* Chooses about five ticks, at an interval of 1, 2 or 5 times a power of ten. */
static axis create_linear_axis(double max_value) {
    if (!(max_value > 0)) max_value = 1;
    double unit = pow(10, floor(log10(max_value / 5))), ratio = max_value / 5 / unit;
    double tick_interval = unit * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
    return (axis){tick_interval, ceil(max_value / tick_interval) * tick_interval};
}

static void fit_axes(const plot *p, axis *x, axis *y) {
    real_vec xs = {};
    double y_max = 0;
    for (size_t s = 0; s < p->series.n; s++)
        for (size_t i = 0; i < p->series.items[s].points.n; i++) {
            plot_point point = p->series.items[s].points.items[i];
            vec_push(&xs, point.x);
            y_max = fmax(y_max, fmax(point.y, point.high));
        }
    statistics_sort(&xs);
    *x = create_linear_axis(statistics_quantile(&xs, 1));
    *y = create_linear_axis(y_max);
    for (size_t i = 0; i < xs.n && p->kind != PLOT_LINES; i++)
        if (!i || xs.items[i] != xs.items[i - 1]) vec_push(&x->categories, xs.items[i]);
    vec_free(&xs);
}

static double get_x_pixel(const axis *x, double value) {
    if (!x->categories.n) return LEFT + (RIGHT - LEFT) * value / x->end;
    size_t i = 0;
    while (x->categories.items[i] != value) i++;
    return LEFT + (RIGHT - LEFT) * (i + 0.5) / x->categories.n;
}

static double get_y_pixel(const axis *y, double value) {
    return BOTTOM - (BOTTOM - TOP) * value / y->end;
}

static void write_text(bytes *out, double x, double y, const char *attributes, const char *text) {
    bytes_printf(out, "<text x=\"%.1f\" y=\"%.1f\" %s>", x, y, attributes);
    document_escape(out, FORMAT_HTML, text);
    bytes_add(out, "</text>\n");
}

static void write_axes(bytes *out, const plot *p, const axis *x, const axis *y) {
    for (long i = 0; i <= lround(y->end / y->tick_interval); i++) {
        double tick_y = get_y_pixel(y, i * y->tick_interval);
        bytes_printf(out,
                     "<path d=\"M%d %.1fH%d\" stroke=\"%s\"/>"
                     "<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">%g</text>\n",
                     LEFT, tick_y, RIGHT, i ? "#e3e7ec" : "#66707c", LEFT - 7, tick_y + 4,
                     i * y->tick_interval);
    }
    size_t tick_count =
        x->categories.n ? x->categories.n : (size_t)lround(x->end / x->tick_interval) + 1;
    for (size_t i = 0; i < tick_count; i++) {
        double value = x->categories.n ? x->categories.items[i] : i * x->tick_interval;
        bytes_printf(out, "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">%g</text>\n",
                     get_x_pixel(x, value), BOTTOM + 17, value);
    }
    write_text(out, LEFT, 18, "font-size=\"15\" font-weight=\"600\"", p->title);
    write_text(out, (LEFT + RIGHT) / 2.0, BOTTOM + 36, "text-anchor=\"middle\"", p->x_label);
    write_text(out, -(TOP + BOTTOM) / 2.0, 13, "text-anchor=\"middle\" transform=\"rotate(-90)\"",
               p->y_label);
}

static void write_series(bytes *out, const plot *p, size_t index, const axis *x, const axis *y) {
    const plot_series *series = &p->series.items[index];
    const char *color = PALETTE[series->color_index % COUNT_OF(PALETTE)];
    bytes_printf(out, "<g fill=\"%s\" stroke=\"%s\" stroke-width=\"2\"%s>\n", color, color,
                 series->color_index < COUNT_OF(PALETTE) ? "" : " opacity=\".5\"");
    for (size_t i = 0; i < series->points.n; i++) {
        const plot_point *point = &series->points.items[i];
        double px = get_x_pixel(x, point->x), py = get_y_pixel(y, point->y);
        if (p->kind == PLOT_BARS) {
            double width = fmin(60, 0.8 * (RIGHT - LEFT) / x->categories.n / p->series.n);
            bytes_printf(out,
                         "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" "
                         "stroke=\"none\"><title>%.4g</title></rect>\n",
                         px + (index - p->series.n / 2.0) * width, py, 0.92 * width, BOTTOM - py,
                         point->y);
            continue;
        }
        if (i)
            bytes_printf(out, "<path d=\"M%.1f %.1fL%.1f %.1f\"/>", get_x_pixel(x, point[-1].x),
                         get_y_pixel(y, point[-1].y), px, py);
        if (point->high > point->low)
            bytes_printf(out, "<path d=\"M%.1f %.1fh8h-4V%.1fh4h-8\" stroke-width=\"1\"/>", px - 4,
                         get_y_pixel(y, point->low), get_y_pixel(y, point->high));
        bytes_printf(out,
                     "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"2.5\"><title>%.5g, %.5g</title>"
                     "</circle>\n",
                     px, py, point->x, point->y);
    }
    double legend_y = LEGEND_TOP + LINE_HEIGHT * (double)index;
    bytes_printf(out, "<rect x=\"%d\" y=\"%.1f\" width=\"9\" height=\"9\"/></g>\n", LEFT,
                 legend_y - 9);
    write_text(out, LEFT + 17, legend_y, "", series->name);
}

void plot_write(plot *p, bytes *out) {
    if (!p->series.n) return;
    axis x, y;
    fit_axes(p, &x, &y);
    bytes_printf(out, "<svg viewBox=\"0 0 %d %zu\" role=\"img\" font-size=\"12\" aria-label=\"",
                 WIDTH, LEGEND_TOP + LINE_HEIGHT * p->series.n - 10);
    document_escape(out, FORMAT_HTML, p->title);
    bytes_add(out, "\">\n");
    write_axes(out, p, &x, &y);
    for (size_t i = 0; i < p->series.n; i++) write_series(out, p, i, &x, &y);
    bytes_add(out, "</svg>\n");

    for (size_t i = 0; i < p->series.n; i++) vec_free(&p->series.items[i].points);
    vec_free(&p->series);
    vec_free(&x.categories);
}

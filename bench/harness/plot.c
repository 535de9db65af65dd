/* The plots of report.h, as SVG. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/harness/report.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { WIDTH = 760, HEIGHT = 400, LEFT = 90, RIGHT = 590, TOP = 44, BOTTOM = 344 };
enum { BAR_LEFT = 190, BAR_PITCH = 20, LEGEND_PITCH = 18, MOST_NAME_BYTES = 26 };

/* Okabe and Ito's, which the colour-blind can tell apart. */
static const char *const colours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                      "#e69f00", "#56b4e9", "#000000"};

static const char *colour(size_t series) {
    return colours[series % MN_COUNT(colours)];
}

/* `text` is UTF-8, as all JSON strings are. */
static void put_text(FILE *svg, double x, double y, const char *attributes, const char *text) {
    fprintf(svg, "<text x='%.1f' y='%.1f' %s>", x, y, attributes);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (strchr("<>&", *at))
            fprintf(svg, "&#%d;", *at);
        else
            fputc(*at < ' ' ? '?' : *at, svg);
    }
    fputs("</text>\n", svg);
}

static void put_number(FILE *svg, double x, double y, const char *attributes, double value) {
    static const char *const units[] = {"", "k", "M", "G"};
    size_t unit = 0;
    for (; value >= 1000 && unit + 1 < MN_COUNT(units); unit++) value /= 1000;
    fprintf(svg, "<text x='%.1f' y='%.1f' %s>%.3g%s</text>\n", x, y, attributes, value,
            units[unit]);
}

static void put_line(FILE *svg, double x1, double y1, double x2, double y2, const char *stroke) {
    fprintf(svg, "<path d='M%.1f %.1fL%.1f %.1f' stroke='%s'/>\n", x1, y1, x2, y2, stroke);
}

static void put_box(FILE *svg, double x, double y, double width, size_t series) {
    fprintf(svg, "<rect x='%.1f' y='%.1f' width='%.1f' height='12' fill='%s'/>\n", x, y, width,
            colour(series));
}

static void put_legend(FILE *svg, size_t series, const char *name) {
    double y = TOP + (double)series * LEGEND_PITCH;
    put_box(svg, RIGHT + 20, y, 12, series);
    put_text(svg, RIGHT + 38, y + 10, "", name);
}

static int begin(struct mn_output *output, const char *path, size_t height, const char *title,
                 struct mn_error *err) {
    MN_TRY(mn_output_open(output, path, 0666, err));
    fprintf(output->stream,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%zu' "
            "font-family='sans-serif' font-size='12'>\n"
            "<rect width='100%%' height='100%%' fill='white'/>\n",
            WIDTH, height);
    put_text(output->stream, WIDTH / 2.0, 24, "text-anchor='middle' font-size='15'", title);
    return MN_OK;
}

static int end(struct mn_output *output, struct mn_error *err) {
    fputs("</svg>\n", output->stream);
    return mn_output_commit(output, err);
}

/* From 0, in round steps. */
struct axis {
    double step;
    int steps;
};

static struct axis axis_to(double most) {
    if (!(most > 0)) return (struct axis){1, 1};
    double step = pow(10, floor(log10(most / 5)));
    step *= most / step > 30 ? 10 : most / step > 12 ? 5 : most / step > 6 ? 2 : 1;
    return (struct axis){step, (int)ceil(most / step)};
}

static double part_of(struct axis axis, double value) {
    return value / (axis.step * axis.steps);
}

/* "2 servers, tcp" */
static char *series_name(const json_t *row, const struct mn_plot *plot) {
    char *name = mn_copy_text("");
    for (size_t i = 0; i < MN_COUNT(plot->series) && plot->series[i]; i++) {
        const json_t *value = json_object_get(row, plot->series[i]);
        const char *comma = i ? ", " : "";
        char *longer =
            json_is_string(value)
                ? mn_format("%s%s%s", name, comma, json_string_value(value))
                : mn_format("%s%s%s %.10g", name, comma, plot->series[i], json_number_value(value));
        free(name);
        name = longer;
    }
    return name;
}

/* Sweeps mostly double, so x is logarithmic. */
struct frame {
    double least_x, most_x;
    struct axis y;
};

static double x_at(const struct frame *frame, double x) {
    double range = log(frame->most_x / frame->least_x);
    double part = range > 0 ? log(fmax(x, 1) / frame->least_x) / range : 0.5;
    return LEFT + 20 + part * (RIGHT - LEFT - 40);
}

static double y_at(const struct frame *frame, double y) {
    return BOTTOM - part_of(frame->y, y) * (BOTTOM - TOP);
}

static struct frame put_frame(FILE *svg, const json_t *rows, const struct mn_plot *plot) {
    struct frame frame = {.least_x = INFINITY, .most_x = 1};
    double most_y = 0;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        frame.least_x = fmin(frame.least_x, fmax(mn_row_get(row, plot->x_field), 1));
        frame.most_x = fmax(frame.most_x, mn_row_get(row, plot->x_field));
        most_y = fmax(most_y, mn_row_bound(row, plot->y_field, "_max"));
    }
    frame.y = axis_to(most_y);
    for (int i = 0; i <= frame.y.steps; i++) {
        double y = y_at(&frame, i * frame.y.step);
        put_line(svg, LEFT, y, RIGHT, y, i ? "#ddd" : "#555");
        put_number(svg, LEFT - 8, y + 4, "text-anchor='end'", i * frame.y.step);
    }
    for (size_t i = 0; i < json_array_size(rows); i++) {
        double x = mn_row_get(json_array_get(rows, i), plot->x_field);
        size_t first = 0;
        while (mn_row_get(json_array_get(rows, first), plot->x_field) != x) first++;
        if (first == i) put_number(svg, x_at(&frame, x), BOTTOM + 18, "text-anchor='middle'", x);
    }
    put_text(svg, (LEFT + RIGHT) / 2.0, BOTTOM + 40, "text-anchor='middle'", plot->x_label);
    put_text(svg, -(TOP + BOTTOM) / 2.0, 28, "text-anchor='middle' transform='rotate(-90)'",
             plot->y_label);
    return frame;
}

int mn_report_plot(const char *svg_path, const json_t *rows, const struct mn_plot *plot,
                   struct mn_error *err) {
    struct mn_output output;
    MN_TRY(begin(&output, svg_path, HEIGHT, plot->title, err));
    FILE *svg = output.stream;
    struct frame frame = put_frame(svg, rows, plot);
    struct line {
        char *name;
        double x, y; /* of its latest point */
    } *lines = mn_alloc(json_array_size(rows), sizeof *lines);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        struct line point = {series_name(row, plot), x_at(&frame, mn_row_get(row, plot->x_field)),
                             y_at(&frame, mn_row_get(row, plot->y_field))};
        size_t at = 0;
        while (lines[at].name && strcmp(lines[at].name, point.name) != 0) at++;
        if (lines[at].name)
            put_line(svg, lines[at].x, lines[at].y, point.x, point.y, colour(at));
        else if (*point.name)
            put_legend(svg, at, point.name);
        put_line(svg, point.x, y_at(&frame, mn_row_bound(row, plot->y_field, "_min")), point.x,
                 y_at(&frame, mn_row_bound(row, plot->y_field, "_max")), colour(at));
        fprintf(svg, "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'/>\n", point.x, point.y,
                colour(at));
        free(lines[at].name);
        lines[at] = point;
    }
    for (size_t i = 0; i < json_array_size(rows); i++) free(lines[i].name);
    free(lines);
    return end(&output, err);
}

static void put_bar_name(FILE *svg, double y, const char *name) {
    size_t length = MN_MIN(strlen(name), MOST_NAME_BYTES);
    while (((unsigned char)name[length] & 0xc0) == 0x80) length--; /* not inside a character */
    char *shown = mn_format("%.*s%s", (int)length, name, name[length] ? "..." : "");
    put_text(svg, BAR_LEFT - 8, y + 10, "text-anchor='end'", shown);
    free(shown);
}

int mn_report_bars(const char *svg_path, const json_t *rows, const struct mn_plot *plot,
                   struct mn_error *err) {
    size_t count = json_array_size(rows), parts = 0, bottom = TOP + MN_MAX(count, 3) * BAR_PITCH;
    while (parts < MN_COUNT(plot->series) && plot->series[parts]) parts++;
    double most = 0;
    for (size_t i = 0; i < count; i++) {
        double sum = 0;
        for (size_t j = 0; j < parts; j++)
            sum += mn_row_get(json_array_get(rows, i), plot->series[j]);
        most = fmax(most, sum);
    }
    struct axis axis = axis_to(most);
    struct mn_output output;
    MN_TRY(begin(&output, svg_path, bottom + HEIGHT - BOTTOM, plot->title, err));
    FILE *svg = output.stream;
    for (int i = 0; i <= axis.steps; i++) {
        double x = BAR_LEFT + part_of(axis, i * axis.step) * (RIGHT - BAR_LEFT);
        put_line(svg, x, TOP - 4, x, (double)bottom, i ? "#ddd" : "#555");
        put_number(svg, x, (double)bottom + 18, "text-anchor='middle'", i * axis.step);
    }
    put_text(svg, (BAR_LEFT + RIGHT) / 2.0, (double)bottom + 40, "text-anchor='middle'",
             plot->y_label);
    for (size_t j = 0; j < parts; j++) put_legend(svg, j, plot->series[j]);
    for (size_t i = 0; i < count; i++) {
        const json_t *row = json_array_get(rows, i);
        const char *name = json_string_value(json_object_get(row, plot->x_field));
        double x = BAR_LEFT, y = TOP + (double)i * BAR_PITCH;
        put_bar_name(svg, y, name ? name : "");
        for (size_t j = 0; j < parts; j++) {
            double width = part_of(axis, mn_row_get(row, plot->series[j])) * (RIGHT - BAR_LEFT);
            put_box(svg, x, y, width, j);
            x += width;
        }
    }
    return end(&output, err);
}

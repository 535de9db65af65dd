/* What the benchmarks share in taking sweeps and giving results. A result is a row: a JSON object,
 * which is printed as it is, or through a table or a plot that names its fields. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "lib/base/error.h"

enum { MN_MAX_SWEEP = 32 };

struct mn_sweep {
    const char *name; /* of its flag, without dashes */
    const char *text; /* such as "1,2,4" */
    int64_t min, max;
    bool takes_units; /* such as "1K,100M" */

    int64_t values[MN_MAX_SWEEP]; /* once it is parsed */
    size_t count;
};
int mn_sweep_parse(struct mn_sweep *sweep, struct mn_error *err);

/* The value of --seconds, which may have a fraction. */
int mn_seconds_parse(const char *text, int64_t *ms, struct mn_error *err);

/* Sorts the values, and gives the one that `part` (0 to 1) of them lie below; 0 if there are none.
 */
double mn_percentile(double *values, size_t count, double part);

/* Sets `field` to the values' median, and `field`_min and `field`_max. It sorts them. */
void mn_row_set_spread(json_t *row, const char *field, double *values, size_t count);

/* A value that is not finite becomes null. */
void mn_row_set(json_t *row, const char *field, double value);

/* 0 unless the field holds a number. */
double mn_row_get(const json_t *row, const char *field);

/* The "_min" or "_max" of a field, or the field itself if it has no spread. */
double mn_row_bound(const json_t *row, const char *field, const char *suffix);

/* The first of the rows with the most in `field`. */
json_t *mn_row_best(const json_t *rows, const char *field);

/* Shows a string, or a number times `scale` (1 if 0), followed by its spread if it has one. */
struct mn_column {
    const char *title; /* NULL ends a list */
    const char *field;
    int digits;
    double scale;
};
void mn_report_table(const json_t *rows, const struct mn_column *columns);

/* Rows that agree in the `series` fields form a line. A spread is drawn as a bar. */
struct mn_plot {
    const char *title;
    const char *x_field, *x_label;
    const char *y_field, *y_label;
    const char *series[3]; /* up to a NULL */
};
int mn_report_plot(const char *svg_path, const json_t *rows, const struct mn_plot *plot,
                   struct mn_error *err);

/* One bar for each row, named by its `x_field`, and made of the `series` fields end to end. */
int mn_report_bars(const char *svg_path, const json_t *rows, const struct mn_plot *plot,
                   struct mn_error *err);

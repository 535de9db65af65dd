#include "bench/harness/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

static bool parse_value(const struct mn_sweep *sweep, const char *word, int64_t *value) {
    size_t bytes;
    if (sweep->takes_units && mn_parse_size(word, &bytes) && bytes <= INT64_MAX)
        *value = (int64_t)bytes;
    else if (!mn_parse_integer(word, value))
        return false;
    return *value >= sweep->min && *value <= sweep->max;
}

int mn_sweep_parse(struct mn_sweep *sweep, struct mn_error *err) {
    char *copy = mn_copy_text(sweep->text), *rest = copy;
    bool is_valid = true;
    for (sweep->count = 0; is_valid && rest && sweep->count < MN_MAX_SWEEP; sweep->count++)
        is_valid = parse_value(sweep, strsep(&rest, ","), &sweep->values[sweep->count]);
    bool is_too_long = is_valid && rest;
    free(copy);
    if (is_too_long)
        return mn_fail(err, MN_EUSAGE, "--%s takes %d values at most", sweep->name, MN_MAX_SWEEP);
    if (is_valid) return MN_OK;
    return mn_fail(err, MN_EUSAGE,
                   "--%s takes a number from %" PRId64 " to %" PRId64
                   ", or several with commas between, not \"%s\"",
                   sweep->name, sweep->min, sweep->max, sweep->text);
}

int mn_seconds_parse(const char *text, int64_t *ms, struct mn_error *err) {
    char *end;
    double seconds = strtod(text, &end);
    if (*end || !(seconds >= 0.001 && seconds <= 3600))
        return mn_fail(err, MN_EUSAGE, "--seconds takes a number from 0.001 to 3600, not \"%s\"",
                       text);
    *ms = llround(1000 * seconds);
    return MN_OK;
}

static int compare_doubles(const void *first, const void *second) {
    const double *a = first, *b = second;
    return (*a > *b) - (*a < *b);
}

double mn_percentile(double *values, size_t count, double part) {
    if (count == 0) return 0;
    qsort(values, count, sizeof *values, compare_doubles);
    double place = part * (double)(count - 1);
    size_t below = (size_t)place, above = MN_MIN(below + 1, count - 1);
    return values[below] + (place - (double)below) * (values[above] - values[below]);
}

void mn_row_set(json_t *row, const char *field, double value) {
    json_object_set_new(row, field, isfinite(value) ? json_real(value) : json_null());
}

double mn_row_get(const json_t *row, const char *field) {
    return json_number_value(json_object_get(row, field));
}

double mn_row_bound(const json_t *row, const char *field, const char *suffix) {
    char *name = mn_format("%s%s", field, suffix);
    double value = mn_row_get(row, json_object_get(row, name) ? name : field);
    free(name);
    return value;
}

json_t *mn_row_best(const json_t *rows, const char *field) {
    json_t *best = json_array_get(rows, 0);
    for (size_t i = 1; i < json_array_size(rows); i++)
        if (mn_row_get(json_array_get(rows, i), field) > mn_row_get(best, field))
            best = json_array_get(rows, i);
    return best;
}

void mn_row_set_spread(json_t *row, const char *field, double *values, size_t count) {
    static const char *const suffixes[] = {"", "_min", "_max"};
    static const double parts[] = {0.5, 0, 1};
    for (size_t i = 0; i < MN_COUNT(parts); i++) {
        char *name = mn_format("%s%s", field, suffixes[i]);
        mn_row_set(row, name, mn_percentile(values, count, parts[i]));
        free(name);
    }
}

static char *cell_text(const json_t *row, const struct mn_column *column) {
    const json_t *value = json_object_get(row, column->field);
    if (!json_is_number(value)) {
        char *text = mn_copy_text(json_is_string(value) ? json_string_value(value) : "-");
        mn_make_printable(text);
        return text;
    }
    double scale = column->scale != 0 ? column->scale : 1, number = json_number_value(value);
    double least = mn_row_bound(row, column->field, "_min");
    double most = mn_row_bound(row, column->field, "_max");
    int digits = column->digits;
    if (least == most) return mn_format("%.*f", digits, number * scale);
    return mn_format("%.*f (%.*f to %.*f)", digits, number * scale, digits, least * scale, digits,
                     most * scale);
}

void mn_report_table(const json_t *rows, const struct mn_column *columns) {
    size_t count = 0, lines = 1 + json_array_size(rows);
    while (columns[count].title) count++;
    char **cells = mn_alloc(lines * count, sizeof *cells);
    int *widths = mn_alloc(count, sizeof *widths);
    for (size_t line = 0; line < lines; line++)
        for (size_t i = 0; i < count; i++) {
            char *text = line ? cell_text(json_array_get(rows, line - 1), &columns[i])
                              : mn_copy_text(columns[i].title);
            cells[line * count + i] = text;
            widths[i] = MN_MAX(widths[i], (int)strlen(text));
        }
    for (size_t line = 0; line < lines; line++)
        for (size_t i = 0; i < count; i++) {
            bool is_last = i + 1 == count;
            bool is_text =
                json_is_string(json_object_get(json_array_get(rows, 0), columns[i].field));
            int left_aligned = is_last ? 0 : -widths[i];
            printf("%*s%s", is_text ? left_aligned : widths[i], cells[line * count + i],
                   is_last ? "\n" : "  ");
            free(cells[line * count + i]);
        }
    free(widths);
    free(cells);
}

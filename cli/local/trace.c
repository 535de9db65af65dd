#include "cli/local/trace.h"

#include <dirent.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/trainer/recorder.h"

enum { NAME, CATEGORY, DETAIL, START, DURATION };

/* Taken off each span, so that rounding cannot make it overlap the next, which viewers drop. */
static const double gap_us = 0.005;

static int is_record(const struct dirent *entry) {
    const char *dot = strrchr(entry->d_name, '.');
    return strncmp(entry->d_name, MN_RECORD_STEM, strlen(MN_RECORD_STEM)) == 0 && dot &&
           strcmp(dot, ".json") == 0;
}

static int take_record(const char *folder, const char *name, json_t *records,
                       struct mn_error *err) {
    char *path = mn_format("%s/%s", folder, name);
    json_error_t problem;
    json_t *record = json_load_file(path, 0, &problem);
    unlink(path);
    free(path);
    if (!record) return mn_fail(err, MN_EIO, "cannot read a task's %s: %s", name, problem.text);
    json_array_append_new(records, record);
    return MN_OK;
}

int mn_records_take(const char *folder, json_t *records, struct mn_error *err) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_record, versionsort), code = MN_OK;
    if (count < 0) return mn_fail_errno(err, "cannot list %s", folder);
    for (int i = 0; i < count; i++) {
        if (code == MN_OK) code = take_record(folder, entries[i]->d_name, records, err);
        free(entries[i]);
    }
    free(entries);
    return code;
}

static double number_at(const json_t *span, size_t index) {
    return json_number_value(json_array_get(span, index));
}

static double earliest_us(const json_t *records) {
    double earliest = INFINITY;
    for (size_t i = 0; i < json_array_size(records); i++) {
        const json_t *record = json_array_get(records, i),
                     *spans = json_object_get(record, "spans");
        for (size_t j = 0; j < json_array_size(spans); j++)
            earliest = fmin(earliest, json_number_value(json_object_get(record, "epoch_us")) +
                                          number_at(json_array_get(spans, j), START));
    }
    return floor(earliest) - 1;
}

static void put_event(FILE *stream, json_t *event, bool is_first) {
    if (!event) return;
    fputs(is_first ? "\n" : ",\n", stream);
    json_dumpf(event, stream, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_decref(event);
}

static const char *text_at(const json_t *record, const char *field) {
    const char *text = json_string_value(json_object_get(record, field));
    return text ? text : "";
}

static void put_process(FILE *stream, const json_t *record, int pid, double origin_us) {
    const char *title = text_at(record, "title"), *host = text_at(record, "host");
    json_t *name = *host ? json_sprintf("%s%srank %.0f on %s", title, *title ? ": " : "",
                                        json_number_value(json_object_get(record, "rank")), host)
                         : json_string(title);
    put_event(stream,
              json_pack("{ss ss si s{so}}", "name", "process_name", "ph", "M", "pid", pid, "args",
                        "name", name),
              pid == 1);
    put_event(stream,
              json_pack("{ss ss si si s{ss}}", "name", "thread_name", "ph", "M", "pid", pid, "tid",
                        pid, "args", "name", text_at(record, "device")),
              false);
    const json_t *spans = json_object_get(record, "spans");
    double shift_us = json_number_value(json_object_get(record, "epoch_us")) - origin_us;
    for (size_t i = 0; i < json_array_size(spans); i++) {
        const json_t *span = json_array_get(spans, i);
        double start_us = round((number_at(span, START) + shift_us) * 1000) / 1000;
        double duration_us = round(fmax(number_at(span, DURATION) - gap_us, 0) * 1000) / 1000;
        json_t *detail = json_array_get(span, DETAIL);
        put_event(stream,
                  json_pack("{sO sO ss si si sf sf so*}", "name", json_array_get(span, NAME), "cat",
                            json_array_get(span, CATEGORY), "ph", "X", "pid", pid, "tid", pid, "ts",
                            start_us, "dur", duration_us, "args",
                            json_is_string(detail) ? json_pack("{sO}", "detail", detail) : NULL),
                  false);
    }
}

int mn_trace_write(const char *path, const json_t *records, struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_output_open(&output, path, 0666, err));
    double origin_us = earliest_us(records);
    fputs("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[", output.stream);
    for (size_t i = 0; i < json_array_size(records); i++)
        put_process(output.stream, json_array_get(records, i), (int)i + 1, origin_us);
    fputs("\n]}\n", output.stream);
    MN_TRY(mn_output_commit(&output, err));
    mn_log("Trace: %s (open it in ui.perfetto.dev)", path);
    return MN_OK;
}

int mn_job_trace_begin(struct mn_job_trace *trace, Mn__JobSpec *spec, struct mn_error *err) {
    if (!trace->path) return MN_OK;
    MN_TRY(mn_check_output_path(trace->path, err));
    MN_TRY(mn_make_temporary_folder("monsoon-trace", &trace->folder, err));
    trace->variables[0] = mn_format(MN_RECORD_VARIABLE "=timeline");
    trace->variables[1] = mn_format(MN_RECORD_FOLDER_VARIABLE "=%s", trace->folder);
    spec->variables = trace->variables;
    spec->n_variables = MN_COUNT(trace->variables);
    return MN_OK;
}

int mn_job_trace_end(struct mn_job_trace *trace, int code, struct mn_error *err) {
    if (!trace->folder) return code;
    json_t *records = json_array();
    if (code == MN_OK) code = mn_records_take(trace->folder, records, err);
    if (code == MN_OK) code = mn_trace_write(trace->path, records, err);
    json_decref(records);
    mn_remove_tree(trace->folder);
    free(trace->folder);
    for (size_t i = 0; i < MN_COUNT(trace->variables); i++) free(trace->variables[i]);
    return code;
}

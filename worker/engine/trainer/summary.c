#include "worker/engine/trainer/summary.h"

#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/redact.h"

static json_t *path_json(const char *path) {
    json_t *text = path ? json_string(path) : NULL;
    return text ? text : json_null();
}

int mn_summary_write(const char *path, const struct mn_summary *summary, struct mn_error *err) {
    const struct monsoon_totals *totals = &summary->last_cut->totals;
    json_t *tests = json_array();
    for (size_t i = 0; i < summary->test_count; i++)
        json_array_append_new(tests, mn_evaluation_json(&summary->tests[i]));
    json_t *root = json_object();
    json_object_set_new(root, "iterations", json_integer((json_int_t)summary->last_cut->iteration));
    json_object_set_new(root, "stopped", json_boolean(summary->was_stopped));
    json_object_set_new(root, "seconds", json_real(totals->seconds));
    json_object_set_new(root, "samples", json_integer((json_int_t)totals->samples));
    json_object_set_new(
        root, "samples_per_second",
        json_real(totals->seconds > 0 ? (double)totals->samples / totals->seconds : 0));
    json_object_set_new(
        root, "test", summary->test_count ? json_incref(json_array_get(tests, 0)) : json_object());
    json_object_set_new(root, "test_nets", tests);
    json_object_set_new(root, "staleness",
                        json_pack("{sf sI sI}", "mean", totals->mean_staleness, "max",
                                  (json_int_t)totals->max_staleness, "refused",
                                  (json_int_t)totals->refused_tickets));
    json_object_set_new(root, "workers", json_integer(summary->job->workers));
    json_object_set_new(root, "servers", json_integer(summary->job->servers));
    json_object_set_new(root, "consistency", json_string(summary->job->is_sync ? "sync" : "async"));
    json_object_set_new(root, "seed", json_integer((json_int_t)summary->seed));
    json_object_set_new(root, "model", path_json(summary->model_path));
    json_object_set_new(root, "state", path_json(summary->state_path));

    struct mn_output output;
    int code = mn_output_open(&output, path, 0666, err);
    if (code == MN_OK) {
        json_dumpf(root, output.stream, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
        fputc('\n', output.stream);
        code = mn_output_commit(&output, err);
    }
    json_decref(root);
    return code;
}

static void print_text(FILE *stream, const char *before, const char *text, const char *after) {
    if (!text) return;
    char *printable = mn_copy_text(text);
    mn_make_printable(printable);
    fprintf(stream, "%s%s%s", before, printable, after);
    free(printable);
}

static double number_at(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static int print_file(const char *path, FILE *stream, struct mn_error *err) {
    json_error_t problem;
    json_t *root = json_load_file(path, 0, &problem);
    if (!root) return mn_fail(err, MN_EIO, "cannot read %s: %s", path, problem.text);
    bool was_stopped = json_is_true(json_object_get(root, "stopped"));
    fprintf(stream, "%s iteration %.0f after %.1f s, at %.0f samples/s",
            was_stopped ? "Stopped at" : "Reached", number_at(root, "iterations"),
            number_at(root, "seconds"), number_at(root, "samples_per_second"));
    const json_t *staleness = json_object_get(root, "staleness");
    if (number_at(staleness, "max") > 0)
        fprintf(stream, "; staleness %.1f on average, %.0f at most", number_at(staleness, "mean"),
                number_at(staleness, "max"));
    fputc('\n', stream);

    const char *name;
    json_t *value;
    json_object_foreach(json_object_get(root, "test"), name, value) {
        if (!json_is_number(value)) continue;
        print_text(stream, "Test ", name, "");
        fprintf(stream, " = %.5g\n", json_number_value(value));
    }
    print_text(stream, "Model: ", json_string_value(json_object_get(root, "model")), "\n");
    if (was_stopped)
        print_text(stream, "Resume with --snapshot ",
                   json_string_value(json_object_get(root, "state")), "\n");
    json_decref(root);
    return MN_OK;
}

int mn_summary_print(const char *path, FILE *stream, struct mn_error *err) {
    char *file;
    /* A store may let us write and not read, and the job has succeeded all the same. */
    int code =
        mn_cache_localize(path, &file, NULL, err) == MN_OK ? print_file(file, stream, err) : MN_OK;
    char *shown = mn_redact(path);
    if (code == MN_OK) print_text(stream, "Summary: ", shown, "\n");
    free(shown);
    free(file);
    return code;
}

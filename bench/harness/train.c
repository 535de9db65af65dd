/* Times real training jobs of several shapes, and says what limits each. */
#include "bench/harness/train.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/harness/bench.h"
#include "bench/harness/report.h"
#include "cli/local/trace.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/storage/url.h"

/* Flags that are handed on to each job, where `train` checks them. */
enum { SOLVER, WEIGHTS, THREADS, CONSISTENCY, REPLICAS, DEVICE, PRECISION, TRANSPORT, CODEC };
static const char *const handed_on[] = {"--solver",      "--weights",   "--threads",
                                        "--consistency", "--replicas",  "--device",
                                        "--precision",   "--transport", "--codec"};

struct options {
    const char *values[MN_COUNT(handed_on)];
    const char *model, *workers, *servers, *plot_path, *trace_path;
    struct mn_words overrides;
    int64_t repeats;
    bool shuffle, as_json;
};

/* Its rate is low enough for any net. */
static int write_solver(const char *model, const char *path, struct mn_error *err) {
    char *here = getcwd(NULL, 0);
    if (!here) return mn_fail_errno(err, "cannot find the working directory");
    char *net = mn_url_is_remote(model) ? mn_copy_text(model) : mn_path_absolute(model, here);
    free(here);
    struct mn_output output;
    int code = mn_output_open(&output, path, 0600, err);
    if (code == MN_OK) {
        fputs("base_lr: 0.0001 lr_policy: 'fixed' momentum: 0.9 weight_decay: 0.0005\n"
              "max_iter: 1\nnet: '",
              output.stream);
        for (const char *at = net; *at; at++) fprintf(output.stream, "\\%03o", (unsigned char)*at);
        fputs("'\n", output.stream);
        code = mn_output_commit(&output, err);
    }
    free(net);
    return code;
}

static void gather_words(struct mn_train_bench *bench, const struct options *options) {
    for (size_t i = 0; i < MN_COUNT(handed_on); i++) {
        if (!options->values[i]) continue;
        mn_words_add(&bench->words, handed_on[i]);
        mn_words_add(&bench->words, options->values[i]);
    }
    for (size_t i = 0; i < options->overrides.count; i++) {
        mn_words_add(&bench->words, "--set");
        mn_words_add(&bench->words, options->overrides.items[i]);
    }
    if (options->shuffle) mn_words_add(&bench->words, "--shuffle");
    if (bench->cluster_path) return;
    mn_words_add(&bench->words, "--output");
    mn_words_add(&bench->words, bench->folder);
}

/* With `runs_it` false, this only checks the flags. */
static int time_run(const struct mn_train_bench *bench, struct mn_train_run *run, bool runs_it,
                    struct mn_error *err) {
    static const char *const endless[] = {"--max-iter=2000000000", NULL};
    struct mn_bench_job job;
    int code = mn_train_bench_parse(bench, run, endless, &job, err);
    if (code == MN_OK && runs_it) code = mn_train_bench_run(bench, &job.flags, true, run, err);
    mn_train_flags_release(&job.flags);
    return code;
}

/* For each shape its repeats, and then the run that is traced. */
struct plan {
    struct mn_train_run *runs;
    size_t shapes, repeats;
};

static struct mn_train_run *run_of(const struct plan *plan, size_t shape, size_t repeat) {
    return &plan->runs[shape * (plan->repeats + 1) + repeat];
}

static int make_plan(const struct options *options, struct plan *plan, struct mn_error *err) {
    struct mn_sweep workers, servers;
    MN_TRY(mn_sweep_parse(
        (struct mn_sweep_flag){"workers", options->workers, .min = 1, .max = MN_MAX_WORKERS},
        &workers, err));
    MN_TRY(mn_sweep_parse(
        (struct mn_sweep_flag){"servers", options->servers, .min = 1, .max = MN_MAX_SERVERS},
        &servers, err));
    plan->shapes = workers.count * servers.count;
    plan->repeats = (size_t)options->repeats;
    plan->runs = mn_alloc(plan->shapes * (plan->repeats + 1), sizeof *plan->runs);
    for (size_t shape = 0; shape < plan->shapes; shape++)
        for (size_t repeat = 0; repeat <= plan->repeats; repeat++)
            *run_of(plan, shape, repeat) = (struct mn_train_run){
                workers.values[shape % workers.count], servers.values[shape / workers.count],
                .wants_timeline = repeat == plan->repeats, .records = json_array()};
    return MN_OK;
}

/* Shapes take turns, so that a change in the machine's speed falls on all alike. */
static int measure(const struct mn_train_bench *bench, const struct plan *plan, json_t *rows,
                   bool *was_checked, struct mn_error *err) {
    struct mn_train_run largest = {0};
    for (size_t shape = 0; shape < plan->shapes; shape++) {
        struct mn_train_run *run = run_of(plan, shape, 0);
        MN_TRY(time_run(bench, run, false, err));
        largest.workers = MN_MAX(largest.workers, run->workers);
        largest.servers = MN_MAX(largest.servers, run->servers);
    }
    mn_log("Checking a first update against one computed here");
    MN_TRY(mn_train_bench_rehearse(bench, largest, was_checked, err));
    if (!*was_checked) mn_log("Skipped: the net's data is not on this machine");
    for (size_t repeat = 0; repeat < plan->repeats; repeat++)
        for (size_t shape = 0; shape < plan->shapes; shape++) {
            struct mn_train_run *run = run_of(plan, shape, repeat);
            mn_log("Timing --workers %" PRId64 " --servers %" PRId64 " (%zu of %zu)", run->workers,
                   run->servers, repeat + 1, plan->repeats);
            MN_TRY(time_run(bench, run, true, err));
        }
    for (size_t shape = 0; shape < plan->shapes; shape++) {
        json_t *row;
        MN_TRY(mn_train_bench_analyse(run_of(plan, shape, 0), plan->repeats, !bench->cluster_path,
                                      &row, err));
        json_array_append_new(rows, row);
    }
    return MN_OK;
}

/* In runs of its own, since timing each op slows a GPU. */
static int trace(struct mn_train_bench bench, const struct plan *plan, const char *path,
                 struct mn_error *err) {
    enum { TRACED_MS = 300 };
    bench.duration_ms = MN_MIN(bench.duration_ms, TRACED_MS);
    json_t *records = json_array();
    int code = MN_OK;
    for (size_t shape = 0; code == MN_OK && shape < plan->shapes; shape++) {
        struct mn_train_run *run = run_of(plan, shape, plan->repeats);
        code = time_run(&bench, run, true, err);
        for (size_t i = 0; plan->shapes > 1 && i < json_array_size(run->records); i++)
            json_object_set_new(
                json_array_get(run->records, i), "title",
                json_sprintf("workers %" PRId64 ", servers %" PRId64, run->workers, run->servers));
        json_array_extend(records, run->records);
    }
    if (code == MN_OK) code = mn_trace_write(path, records, err);
    json_decref(records);
    return code;
}

static json_t *fastest(const json_t *rows) {
    json_t *best = json_array_get(rows, 0);
    for (size_t i = 1; i < json_array_size(rows); i++) {
        json_t *row = json_array_get(rows, i);
        if (mn_row_get(row, "samples_per_second") > mn_row_get(best, "samples_per_second"))
            best = row;
    }
    return best;
}

static void advise(const json_t *row) {
    static const char *const advice[][2] = {
        {"compute", "it needs more cores or GPUs to go faster"},
        {"data", "put the data on a faster disk, or store it decoded"},
        {"network", "try --codec bf16 or int8, or a larger batch"},
        {"servers", "add servers, or use a larger batch"},
    };
    const char *limit = json_string_value(json_object_get(row, "limit"));
    double needed = mn_row_get(row, "servers_needed");
    printf("\nWith --workers %.0f --servers %.0f, the job is limited by %s",
           mn_row_get(row, "workers"), mn_row_get(row, "servers"), limit);
    for (size_t i = 0; i < MN_COUNT(advice); i++)
        if (strcmp(advice[i][0], limit) == 0) printf(": %s", advice[i][1]);
    printf(".\nIt needs %.0f server%s.\n", needed, needed == 1 ? "" : "s");
}

static void print_report(json_t *rows, bool was_checked, bool as_json) {
    static const struct mn_column columns[] = {{"Workers", .field = "workers"},
                                               {"Servers", .field = "servers"},
                                               {"Samples/s", .field = "samples_per_second"},
                                               {"p50 ms", "p50_ms", .digits = 2},
                                               {"p99 ms", "p99_ms", .digits = 2},
                                               {"Data %", "data_ratio", .scale = 100},
                                               {"Wait %", "wait_ratio", .scale = 100},
                                               {"Task cores", "worker_cores", .digits = 2},
                                               {"Server cores", "server_cores", .digits = 2},
                                               {"Task MB", "task_peak_bytes", .scale = 1e-6},
                                               {"Server MB", "server_peak_bytes", .scale = 1e-6},
                                               {"Limit", .field = "limit"},
                                               {"Servers needed", .field = "servers_needed"},
                                               {0}};
    if (as_json) {
        json_t *report = json_copy(fastest(rows));
        json_object_set_new(report, "verified", json_boolean(was_checked));
        json_object_set(report, "results", rows);
        mn_print_json(report);
        return;
    }
    mn_report_table(rows, columns);
    advise(fastest(rows));
}

static int run(struct mn_train_bench *bench, const struct options *options, struct mn_error *err) {
    static const struct mn_plot plot = {"Training speed",     "workers",          "workers",
                                        "samples_per_second", "samples a second", {"servers"}};
    gather_words(bench, options);
    struct plan plan = {0};
    json_t *rows = json_array();
    bool was_checked = false;
    int code = make_plan(options, &plan, err);
    if (code == MN_OK) code = measure(bench, &plan, rows, &was_checked, err);
    if (code == MN_OK) print_report(rows, was_checked, options->as_json);
    if (code == MN_OK && options->plot_path)
        code = mn_report_plot(options->plot_path, rows, &plot, err);
    if (code == MN_OK && options->trace_path) code = trace(*bench, &plan, options->trace_path, err);
    for (size_t i = 0; i < plan.shapes * (plan.repeats + 1); i++) json_decref(plan.runs[i].records);
    free(plan.runs);
    json_decref(rows);
    return code;
}

static int run_in_folder(struct mn_train_bench *bench, struct options *options,
                         struct mn_error *err) {
    if (!options->model == !options->values[SOLVER])
        return mn_fail(err, MN_EUSAGE, "give either --solver or --model");
    if (bench->job_files_flags.inputs.count && !bench->cluster_path)
        return mn_fail(err, MN_EUSAGE, "--input is for --cluster");
    MN_TRY(mn_check_output_path(options->plot_path, err));
    MN_TRY(mn_check_output_path(options->trace_path, err));
    MN_TRY(mn_signals_open(false, &bench->signals, err));
    char *folder = NULL, *solver = NULL;
    int code = mn_make_temporary_folder("monsoon-bench", &folder, err);
    bench->folder = folder;
    if (code == MN_OK && options->model) {
        options->values[SOLVER] = solver = mn_format("%s/solver.prototxt", folder);
        code = write_solver(options->model, solver, err);
    }
    if (code == MN_OK) code = run(bench, options, err);
    if (folder) mn_remove_tree(folder);
    close(bench->signals);
    free(solver);
    free(folder);
    return code;
}

int mn_bench_train(int argc, char **argv, struct mn_error *err) {
    struct options options = {.workers = "1", .servers = "1", .repeats = 3};
    struct mn_train_bench bench = {0};
    const char **values = options.values, *seconds = "2";
    const struct mn_flag flags[] = {
        {"solver", "FILE", "A Caffe solver; its tests and snapshots are left out",
         .text = &values[SOLVER]},
        {"model", "NET", "Or a net, to train by SGD with momentum", .text = &options.model},
        {"weights", "FILE", "A .caffemodel to start from", .text = &values[WEIGHTS]},
        {"set", "FIELD=VALUE", "Replaces a field of the solver; may be repeated",
         .repeated = &options.overrides},
        {"shuffle", NULL, "Read the records in a new order each epoch",
         .present = &options.shuffle},
        {"workers", "N,...", "(default 1)", .text = &options.workers},
        {"servers", "M,...", "(default 1)", .text = &options.servers},
        {"threads", "T", "For each task (default: the cores, shared out)",
         .text = &values[THREADS]},
        {"consistency", "async|sync", "(default async)", .text = &values[CONSISTENCY]},
        {"replicas", "R", "(default 1)", .text = &values[REPLICAS]},
        {"device", "auto|cpu|gpu", "(default auto)", .text = &values[DEVICE]},
        {"precision", "f32|tf32|bf16", "Of a GPU (default f32)", .text = &values[PRECISION]},
        {"transport", "auto|tcp", "auto uses shared memory on one host",
         .text = &values[TRANSPORT]},
        {"codec", "f32|bf16|int8", "How gradients travel (default f32)", .text = &values[CODEC]},
        {"seconds", "S", "To time each run for, after a warm-up (default 2)", .text = &seconds},
        {"repeats", "R", "Runs of each shape (default 3)", .integer = &options.repeats, .min = 1,
         .max = 100},
        {"cluster", "FILE", "Run on this cluster, not on a local one", .text = &bench.cluster_path},
        {"input", "URL[#NAME]", "With --cluster: data for the tasks, as for `submit`",
         .repeated = &bench.job_files_flags.inputs},
        {"json", NULL, "Print JSON", .present = &options.as_json},
        {"plot", "FILE", "Draw speed against workers, as SVG", .text = &options.plot_path},
        MN_TRACE_FLAG(options.trace_path),
        {0},
    };
    const struct mn_usage usage = {
        .command = "bench train",
        .synopsis = "(--solver FILE | --model NET) [FLAGS]",
        .about = "Times training with each number of workers and servers, and says what limits it "
                 "and how "
                 "many servers it needs.",
        .example =
            "monsoon bench train --solver lenet_solver.prototxt --workers 1,2,4 --servers 1,2",
        .flags = flags};
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = mn_seconds_parse(seconds, &bench.duration_ms, err);
    if (code == MN_OK) code = run_in_folder(&bench, &options, err);
    mn_job_files_flags_release(&bench.job_files_flags);
    free(options.overrides.items);
    free(bench.words.items);
    return code;
}

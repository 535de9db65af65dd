/* `bench wire` and `bench sparse`: how fast the servers take pushes and answer pulls. */

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/harness/bench.h"
#include "bench/harness/report.h"
#include "bench/harness/site.h"
#include "cli/caffe/train_flags.h"
#include "cli/flags.h"
#include "cli/jobs/job_options.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/model/row_format.h"

struct options {
    bool is_sparse;
    const char *seconds_text;
    const char *cluster_path, *plot_path;
    int64_t width, table_rows, replicas, repeats, total_ms;
    int transport, codec; /* the latter is an enum monsoon_codec */
    bool is_trusted, as_json;
    struct mn_sweep sizes, workers, servers;
};

struct rounds_job {
    const struct options *options;
    int64_t values;               /* of a dense tensor; or 0, and: */
    int64_t rows, width, batches; /* the table has `batches` times the rows of a round */
    uint32_t workers, servers;
    int64_t repeat_ms;
};

/* One measurement of `bench wire` or `bench sparse`: a job whose tasks only push and pull. */

enum { START_PAUSE_MS = 20, TIMING_PAUSE_MS = 200 };

static int submit(struct mn_bench_site *site, const struct rounds_job *job, struct mn_error *err) {
    struct mn_words command = {0};
    mn_words_add(&command, "bench");
    mn_words_add(&command, "rounds");
    mn_words_format(&command, "--values=%" PRId64, job->values);
    mn_words_format(&command, "--rows=%" PRId64, job->rows);
    mn_words_format(&command, "--width=%" PRId64, MN_MAX(job->width, 1));
    mn_words_format(&command, "--batches=%" PRId64, MN_MAX(job->batches, 1));
    mn_words_format(&command, "--codec=%d", job->options->codec);
    mn_words_format(&command, "--repeats=%" PRId64, job->options->repeats);
    mn_words_format(&command, "--repeat-ms=%" PRId64, job->repeat_ms);
    Mn__JobSpec spec = {MN_MESSAGE(job_spec),
                        .name = job->rows ? "bench sparse" : "bench wire",
                        .workers = job->workers,
                        .servers = job->servers,
                        .replicas = (uint32_t)job->options->replicas,
                        .has_staleness_bound = true,
                        .staleness_bound = INT32_MAX, /* every push counts */
                        .allow_shared_memory = job->options->transport == 0};
    return mn_bench_site_submit_tasks(site, spec, &command, err);
}

/* The load is the last that was read while the servers were still at work. */
static int follow(struct mn_bench_site *site, const struct rounds_job *job,
                  struct mn_server_load *load, struct mn_error *err) {
    int pause_ms = (int)MN_MIN(TIMING_PAUSE_MS, job->options->repeats * job->repeat_ms / 4 + 1);
    struct mn_server_load latest = {0};
    bool is_timing = false;
    for (;;) {
        MN_TRY(mn_bench_site_look(site, is_timing ? pause_ms : START_PAUSE_MS, err));
        if (mn_job_has_ended(site->status)) return MN_OK;
        if (mn_bench_site_count_notes(site, MN_FIGURES_NOTE)) {
            is_timing = false;
        } else if (is_timing) {
            MN_TRY(mn_bench_site_read_load(site, &latest, err));
            if (latest.peak_bytes > 0) *load = latest;
        } else if (mn_bench_site_count_notes(site, MN_TIMING_NOTE)) {
            is_timing = true;
            MN_TRY(mn_bench_site_start_load(site, err));
        }
    }
}

static double item(const json_t *figures, const char *list, size_t index) {
    return json_number_value(json_array_get(json_object_get(figures, list), index));
}

struct latency {
    double us, rounds;
};

static int compare_latencies(const void *first, const void *second) {
    const struct latency *a = first, *b = second;
    return (a->us > b->us) - (a->us < b->us);
}

/* Over the rounds of all tasks, so a task counts by how many it made. */
static void add_latencies(json_t *row, const json_t *tasks, size_t repeats) {
    size_t count = json_array_size(tasks) * MN_LATENCY_STEPS;
    struct latency *steps = mn_alloc(count, sizeof *steps);
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *task = json_array_get(tasks, i / MN_LATENCY_STEPS);
        steps[i].us = item(task, "latencies_us", i % MN_LATENCY_STEPS);
        for (size_t repeat = 0; repeat < repeats; repeat++)
            steps[i].rounds += item(task, "rounds", repeat);
        total += steps[i].rounds;
    }
    qsort(steps, count, sizeof *steps, compare_latencies);
    static const struct {
        const char *field;
        double percent;
    } wanted[] = {{"p50_us", 50}, {"p90_us", 90}, {"p99_us", 99}, {"max_us", 100}};
    double below = 0;
    for (size_t i = 0, next = 0; i < count; i++) {
        below += steps[i].rounds;
        for (; next < MN_COUNT(wanted) && 100 * below >= wanted[next].percent * total; next++)
            mn_row_set(row, wanted[next].field, steps[i].us);
    }
    free(steps);
}

static void add_rates(json_t *row, const json_t *tasks, const struct rounds_job *job) {
    size_t repeats = (size_t)job->options->repeats;
    double rounds[MN_MOST_BENCH_REPEATS], gigabytes[MN_MOST_BENCH_REPEATS];
    double rows[MN_MOST_BENCH_REPEATS], cpu_seconds = 0, seconds = 0, peak_bytes = 0;
    double round_bytes = 2.0 * sizeof(float) * (double)(job->values + job->rows * job->width);
    for (size_t repeat = 0; repeat < repeats; repeat++) {
        double done = 0, longest = 0;
        for (size_t i = 0; i < json_array_size(tasks); i++) {
            const json_t *task = json_array_get(tasks, i);
            done += item(task, "rounds", repeat);
            longest = MN_MAX(longest, item(task, "seconds", repeat));
            cpu_seconds += item(task, "cpu_seconds", repeat);
            peak_bytes = MN_MAX(peak_bytes, mn_row_get(task, "peak_bytes"));
        }
        seconds += longest;
        rounds[repeat] = done / longest;
        gigabytes[repeat] = rounds[repeat] * round_bytes / 1e9;
        rows[repeat] = rounds[repeat] * (double)job->rows;
    }
    mn_row_set_spread(row, "gb_per_second", gigabytes, repeats);
    mn_row_set_spread(row, "rounds_per_second", rounds, repeats);
    if (job->rows) mn_row_set_spread(row, "rows_per_second", rows, repeats);
    mn_row_set(row, "worker_cores", cpu_seconds / seconds);
    mn_row_set(row, "worker_peak_bytes", peak_bytes);
}

/* Adds the figures to `row`. */
static int rounds_job_run(struct mn_bench_site *site, const struct rounds_job *job, json_t *row,
                          struct mn_error *err) {
    struct mn_server_load load = {0};
    MN_TRY(submit(site, job, err));
    MN_TRY(follow(site, job, &load, err));
    const Mn__JobStatus *status = site->status;
    json_t *tasks = json_array();
    for (size_t i = 0; i < status->n_notes; i++)
        if (strncmp(status->notes[i], MN_FIGURES_NOTE, strlen(MN_FIGURES_NOTE)) == 0)
            json_array_append_new(tasks,
                                  json_loads(status->notes[i] + strlen(MN_FIGURES_NOTE), 0, NULL));
    bool is_whole = json_array_size(tasks) == job->workers && status->redone_iterations == 0;
    if (is_whole) {
        add_rates(row, tasks, job);
        add_latencies(row, tasks, (size_t)job->options->repeats);
        /* A run can be over before there is a reading. */
        bool is_read = load.peak_bytes > 0;
        mn_row_set(row, "server_cores", is_read ? load.cores : NAN);
        mn_row_set(row, "server_peak_bytes", is_read ? load.peak_bytes : NAN);
    }
    json_decref(tasks);
    if (is_whole) return MN_OK;
    return mn_fail(err, MN_ECLUSTER,
                   "job %" PRIu64 " lost a task or a server, so it does not count", status->id);
}

/* On a crowded host a process may go unscheduled for long, and nothing here is meant to die. */
enum { NODE_TIMEOUT_S = 60 };

static int check(struct options *options, struct mn_error *err) {
    MN_TRY(mn_sweep_parse(&options->sizes, err));
    MN_TRY(mn_sweep_parse(&options->workers, err));
    MN_TRY(mn_sweep_parse(&options->servers, err));
    MN_TRY(mn_seconds_parse(options->seconds_text, &options->total_ms, err));
    for (size_t i = 0; i < options->servers.count; i++)
        if (options->servers.values[i] < options->replicas)
            return mn_fail(err, MN_EUSAGE, "--replicas 2 needs --servers 2 or more");
    if (options->is_trusted && options->cluster_path)
        return mn_fail(
            err, MN_EUSAGE,
            "--trusted-network cannot go with --cluster: its scheduler has settled that");
    return mn_check_output_path(options->plot_path, err);
}

static json_t *describe(const struct options *options, const struct rounds_job *job) {
    json_t *row = options->is_sparse ? json_pack("{sI sI sI}", "rows", (json_int_t)job->rows,
                                                 "width", (json_int_t)job->width, "table_rows",
                                                 (json_int_t)job->rows * job->batches)
                                     : json_pack("{sI ss}", "bytes", (json_int_t)job->values * 4,
                                                 "codec", mn_codec_names[options->codec]);
    json_object_update_new(row, json_pack("{si si si ss}", "workers", (int)job->workers, "servers",
                                          (int)job->servers, "replicas", (int)options->replicas,
                                          "transport", mn_transport_names[options->transport]));
    if (!options->cluster_path)
        json_object_set_new(row, "trusted_network", json_boolean(options->is_trusted));
    return row;
}

/* A local cluster is started afresh, so that its servers' peak memory is this job's alone. */
static int measure(const struct options *options, const struct rounds_job *job, int signals,
                   json_t *rows, struct mn_error *err) {
    mn_log("Measuring %" PRId64 " %s with --workers %" PRIu32 " --servers %" PRIu32,
           job->rows + job->values * 4, job->rows ? "rows" : "bytes", job->workers, job->servers);
    struct mn_local_cluster_config local = {.servers = job->servers,
                                            .workers = 1,
                                            .slots = job->workers,
                                            .timeout_s = NODE_TIMEOUT_S,
                                            .is_trusted = options->is_trusted};
    struct mn_bench_site site;
    json_t *row = describe(options, job);
    int code = mn_bench_site_open(&site, options->cluster_path, &local, signals, err);
    if (code == MN_OK) code = rounds_job_run(&site, job, row, err);
    if (code == MN_OK) json_array_append(rows, row);
    json_decref(row);
    mn_bench_site_close(&site);
    return code;
}

static int sweep(const struct options *options, int signals, json_t *rows, struct mn_error *err) {
    struct rounds_job job = {options, .repeat_ms = MN_MAX(options->total_ms / options->repeats, 1)};
    for (size_t i = 0; i < options->sizes.count; i++) {
        int64_t size = options->sizes.values[i];
        if (options->is_sparse) {
            job.rows = size;
            job.width = options->width;
            job.batches = MN_MAX(options->table_rows / size, 1);
        } else {
            job.values = size / (int64_t)sizeof(float);
        }
        for (size_t j = 0; j < options->servers.count * options->workers.count; j++) {
            job.servers = (uint32_t)options->servers.values[j / options->workers.count];
            job.workers = (uint32_t)options->workers.values[j % options->workers.count];
            MN_TRY(measure(options, &job, signals, rows, err));
        }
    }
    return MN_OK;
}

/* The fastest result's fields, and all the results. */
static void print_json(json_t *rows) {
    json_t *whole = json_copy(mn_row_best(rows, "gb_per_second"));
    json_object_set(whole, "results", rows);
    mn_print_json(whole);
}

static int report(const struct options *options, json_t *rows, struct mn_error *err) {
    const char *size = options->sizes.name;
    const struct mn_column columns[] = {
        {options->is_sparse ? "Rows" : "Bytes", size, .digits = 0},
        {"Workers", "workers", .digits = 0},
        {"Servers", "servers", .digits = 0},
        {"GB/s", "gb_per_second", .digits = 3},
        {"Rounds/s", "rounds_per_second", .digits = 1},
        {"p50 us", "p50_us", .digits = 0},
        {"p99 us", "p99_us", .digits = 0},
        {"Workers' cores", "worker_cores", .digits = 2},
        {"Servers' cores", "server_cores", .digits = 2},
        {"Worker MB", "worker_peak_bytes", .scale = 1e-6},
        {"Server MB", "server_peak_bytes", .scale = 1e-6},
        {0},
    };
    if (options->as_json)
        print_json(rows);
    else
        mn_report_table(rows, columns);
    struct mn_plot plot = {
        "Pushed plus pulled", size,   options->is_sparse ? "Rows a round" : "Bytes a round",
        "gb_per_second",      "GB/s", {"workers", "servers"}};
    if (options->sizes.count == 1 && options->workers.count > 1)
        plot =
            (struct mn_plot){plot.title, "workers", "Workers", plot.y_field, "GB/s", {"servers"}};
    else if (options->sizes.count == 1 && options->servers.count > 1)
        plot =
            (struct mn_plot){plot.title, "servers", "Servers", plot.y_field, "GB/s", {"workers"}};
    return options->plot_path ? mn_report_plot(options->plot_path, rows, &plot, err) : MN_OK;
}

static const char fields[] =
    "    results: a row for each combination. The fastest one's fields are at the top too.\n"
    "    bytes, codec, or rows, width, table_rows: the work of a round.\n"
    "    workers, servers, replicas, transport, trusted_network: the combination.\n"
    "    gb_per_second, rounds_per_second, rows_per_second: the median of the parts, over\n"
    "      all workers. Each has a _min and a _max.\n"
    "    p50_us, p90_us, p99_us, max_us: a round.\n"
    "    worker_cores, server_cores: kept busy by all tasks, and by all servers.\n"
    "    worker_peak_bytes, server_peak_bytes: of the largest, with shared pages. The\n"
    "      servers' figures are null if the run was too short for a reading.\n";

static int run(struct mn_usage usage, struct options *options, int argc, char **argv,
               struct mn_error *err) {
    options->workers = (struct mn_sweep){"workers", "1", .min = 1, .max = MN_MOST_BENCH_WORKERS};
    options->servers = (struct mn_sweep){"servers", "1", .min = 1, .max = MN_MAX_SERVERS};
    options->seconds_text = "3";
    options->replicas = 1;
    options->repeats = 5;
    const struct mn_flag flags[] = {
        {"workers", "N,...", "Tasks that push and pull (default 1)",
         .text = &options->workers.text},
        {"servers", "M,...", "Default 1", .text = &options->servers.text},
        {"transport", NULL, "auto shares memory with servers on the same host",
         .choice = &options->transport, .choices = mn_transport_names},
        {"trusted-network", NULL, "Do not encrypt tensors", .present = &options->is_trusted},
        {"seconds", "S", "Of timing for each combination (default 3)",
         .text = &options->seconds_text},
        {"repeats", "N", "Parts of that time, for the median and spread (default 5)",
         .integer = &options->repeats, .min = 1, .max = MN_MOST_BENCH_REPEATS},
        {"replicas", "R", "Copies of each shard (default 1)", .integer = &options->replicas,
         .min = 1, .max = 2},
        {"cluster", "FILE", "Measure this cluster instead of a local one",
         .text = &options->cluster_path},
        {"plot", "FILE", "Also draw the results, as SVG", .text = &options->plot_path},
        {"json", NULL, "Print JSON: the fastest result, and all under \"results\"",
         .present = &options->as_json},
        {0},
    };
    const struct mn_flag *own = usage.flags;
    usage.flags = flags;
    MN_TRY(mn_flags_parse_shared(&usage, own, NULL, argc, argv, err));
    MN_TRY(check(options, err));
    int signals;
    MN_TRY(mn_signals_open(false, &signals, err));
    json_t *rows = json_array();
    int code = sweep(options, signals, rows, err);
    /* What was measured before a failure is still shown. */
    struct mn_error ignored;
    if (code == MN_OK)
        code = report(options, rows, err);
    else if (json_array_size(rows) > 0)
        report(options, rows, &ignored);
    json_decref(rows);
    close(signals);
    return code;
}

int mn_bench_wire(int argc, char **argv, struct mn_error *err) {
    struct options options = {
        .sizes = {"bytes", "1724320", sizeof(float), INT64_C(1) << 37, .takes_units = true}};
    const struct mn_flag flags[] = {
        {"bytes", "N,...", "The model's size, such as 1K,100M (default: LeNet's 1.7 MB)",
         .text = &options.sizes.text},
        {"codec", NULL, "How gradients travel", .choice = &options.codec,
         .choices = mn_codec_names},
        {0},
    };
    const struct mn_usage usage = {
        .command = "bench wire",
        .synopsis = "[FLAGS]",
        .about = "Measures rounds in which each worker pushes a gradient, the servers apply SGD,\n"
                 "and the weights come back. The weights are checked first. GB/s counts float32\n"
                 "values, pushed plus pulled, over all workers.",
        .fields = fields,
        .example = "monsoon bench wire --bytes 1K,1M,100M --workers 1,2 --plot wire.svg",
        .flags = flags};
    return run(usage, &options, argc, argv, err);
}

int mn_bench_sparse(int argc, char **argv, struct mn_error *err) {
    struct options options = {.is_sparse = true,
                              .sizes = {"rows", "10000", .min = 1, .max = INT32_MAX},
                              .width = 64,
                              .table_rows = 1000000};
    const struct mn_flag flags[] = {
        {"rows", "N,...", "Distinct ids in a round (default 10000)", .text = &options.sizes.text},
        {"width", "N", "Values in a row (default 64)", .integer = &options.width, .min = 1,
         .max = MN_MAX_ROW_WIDTH},
        {"table-rows", "N", "Rows in the table, which rounds go through in turn (default 1000000)",
         .integer = &options.table_rows, .min = 1, .max = INT32_MAX},
        {0},
    };
    const struct mn_usage usage = {
        .command = "bench sparse",
        .synopsis = "[FLAGS]",
        .about = "Measures rounds in which each worker pushes gradients for some rows of a table,\n"
                 "the servers apply SGD, and the rows come back. The table is filled and checked\n"
                 "first. GB/s counts float32 values, pushed plus pulled.",
        .fields = fields,
        .example = "monsoon bench sparse --rows 100,10000 --servers 1,2",
        .flags = flags};
    return run(usage, &options, argc, argv, err);
}

#include "bench/harness/rounds_job.h"

#include <inttypes.h>
#include <math.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/harness/report.h"
#include "bench/harness/rounds.h"
#include "cli/jobs/job_status.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { START_PAUSE_MS = 20, TIMING_PAUSE_MS = 200 };

static int submit(struct mn_bench_site *site, const struct mn_rounds_job *job,
                  struct mn_error *err) {
    char *command[] = {mn_copy_text("bench"),
                       mn_copy_text("rounds"),
                       mn_format("--values=%" PRId64, job->values),
                       mn_format("--rows=%" PRId64, job->rows),
                       mn_format("--width=%" PRId64, MN_MAX(job->width, 1)),
                       mn_format("--batches=%" PRId64, MN_MAX(job->batches, 1)),
                       mn_format("--codec=%d", job->codec),
                       mn_format("--repeats=%" PRId64, job->repeats),
                       mn_format("--repeat-ms=%" PRId64, job->repeat_ms)};
    const struct passwd *user = getpwuid(geteuid());
    Mn__JobSpec spec = {MN_MESSAGE(job_spec),
                        .has_discards_model = true,
                        .discards_model = true,
                        .name = job->rows ? "bench sparse" : "bench wire",
                        .n_command = MN_COUNT(command),
                        .command = command,
                        .is_builtin = true,
                        .folder = "",
                        .workers = job->workers,
                        .min_workers = job->workers,
                        .servers = job->servers,
                        .min_servers = job->servers,
                        .replicas = job->replicas,
                        .has_staleness_bound = true,
                        .staleness_bound = INT32_MAX, /* every push counts */
                        .is_plain_async = true,
                        .allow_shared_memory = job->allows_shared_memory,
                        .user = user ? user->pw_name : ""};
    int code = mn_bench_site_submit(site, &spec, err);
    for (size_t i = 0; i < MN_COUNT(command); i++) free(command[i]);
    return code;
}

static size_t count_notes(const Mn__JobStatus *status, const char *start) {
    size_t count = 0;
    for (size_t i = 0; i < status->n_notes; i++)
        count += strncmp(status->notes[i], start, strlen(start)) == 0;
    return count;
}

/* The load is the last that was read while the servers were still at work. */
static int follow(struct mn_bench_site *site, const struct mn_rounds_job *job,
                  const Mn__JobStatus **status, struct mn_server_load *load, struct mn_error *err) {
    int pause_ms = (int)MN_MIN(TIMING_PAUSE_MS, job->repeats * job->repeat_ms / 4 + 1);
    struct mn_server_load latest = {0};
    bool is_timing = false;
    for (;;) {
        MN_TRY(mn_bench_site_look(site, is_timing ? pause_ms : START_PAUSE_MS, status, err));
        if (mn_job_has_ended(*status)) return MN_OK;
        if (count_notes(*status, MN_FIGURES_NOTE)) {
            is_timing = false;
        } else if (is_timing) {
            MN_TRY(mn_bench_site_read_load(site, &latest, err));
            if (latest.peak_bytes > 0) *load = latest;
        } else if (count_notes(*status, MN_TIMING_NOTE)) {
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

static void add_rates(json_t *row, const json_t *tasks, const struct mn_rounds_job *job) {
    size_t repeats = (size_t)job->repeats;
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

int mn_rounds_job_run(struct mn_bench_site *site, const struct mn_rounds_job *job, json_t *row,
                      struct mn_error *err) {
    const Mn__JobStatus *status;
    struct mn_server_load load = {0};
    MN_TRY(submit(site, job, err));
    MN_TRY(follow(site, job, &status, &load, err));
    json_t *tasks = json_array();
    for (size_t i = 0; i < status->n_notes; i++)
        if (strncmp(status->notes[i], MN_FIGURES_NOTE, strlen(MN_FIGURES_NOTE)) == 0)
            json_array_append_new(tasks,
                                  json_loads(status->notes[i] + strlen(MN_FIGURES_NOTE), 0, NULL));
    bool is_whole = json_array_size(tasks) == job->workers && status->redone_iterations == 0;
    if (is_whole) {
        add_rates(row, tasks, job);
        add_latencies(row, tasks, (size_t)job->repeats);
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

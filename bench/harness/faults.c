/* Measures what faults cost, on synthetic jobs. A figure counts only if its job then succeeds,
 * which takes a last cut that finds each ticket applied once. On the user's cluster only the job's
 * own tasks come to harm. */
#include <inttypes.h>
#include <jansson.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "bench/harness/bench.h"
#include "bench/harness/report.h"
#include "bench/harness/site.h"
#include "cli/jobs/remote.h"
#include "lib/base/clock.h"
#include "lib/base/error.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "scheduler/daemon.h"

/* Shows what `bench faults` has measured; a figure that is missing is left out. */

static json_t *list_outages(const json_t *figures) {
    static const struct {
        const char *fault, *field;
    } outages[] = {{"A replicated server is killed", "kill_recovery_seconds"},
                   {"A replicated server freezes", "freeze_recovery_seconds"},
                   {"A task is killed", "task_recovery_seconds"}};
    json_t *rows = json_array();
    for (size_t i = 0; i < MN_COUNT(outages); i++) {
        const char *field = outages[i].field;
        if (!json_object_get(figures, field)) continue;
        json_t *row = json_pack("{ss}", "fault", outages[i].fault);
        mn_row_set(row, "seconds", mn_row_get(figures, field));
        mn_row_set(row, "seconds_min", mn_row_bound(figures, field, "_min"));
        mn_row_set(row, "seconds_max", mn_row_bound(figures, field, "_max"));
        json_array_append_new(rows, row);
    }
    return rows;
}

static void print_figures(const json_t *figures, const json_t *outages) {
    printf("%.0f workers, %.0f servers, %.0f values, %.0f ms a step\n\n",
           mn_row_get(figures, "workers"), mn_row_get(figures, "servers"),
           mn_row_get(figures, "values"), mn_row_get(figures, "step_ms"));
    mn_report_table(outages, (struct mn_column[]){{"Fault", .field = "fault"},
                                                  {"Seconds to recover", "seconds", .digits = 2},
                                                  {0}});
    puts("");
    if (json_object_get(figures, "restarting_ratio"))
        printf("A process restarts every %2.0f s:  %.1f%% of the undisturbed %.1f iterations/s\n",
               mn_row_get(figures, "restart_period_seconds"),
               100 * mn_row_get(figures, "restarting_ratio"),
               mn_row_get(figures, "undisturbed_per_second"));
    printf("One worker at a quarter speed:  %.1f%% of the workers' summed %.1f iterations/s\n",
           100 * mn_row_get(figures, "straggler_ratio"), mn_row_get(figures, "summed_per_second"));
    printf("Each of %.0f tickets was applied exactly once.\n",
           mn_row_get(figures, "verified_tickets"));
}

/* `plot_path` may be NULL. */
static int faults_report(json_t *figures, bool as_json, const char *plot_path,
                         struct mn_error *err) {
    json_t *outages = list_outages(figures);
    if (as_json)
        mn_print_json(json_incref(figures));
    else
        print_figures(figures, outages);
    struct mn_plot plot = {"What a fault costs", "fault",    "Fault", "seconds",
                           "Seconds to recover", {"seconds"}};
    int code = plot_path ? mn_report_bars(plot_path, outages, &plot, err) : MN_OK;
    json_decref(outages);
    return code;
}

enum {
    SLOWDOWN = 4,
    LENET_VALUES = 431080,
    CHECKPOINT_MS = 60000, /* as for a training job */
    LOOK_MS = 5,
    PATIENCE_MS = 120000,
    MOST_TRIALS = 5,
    STEPS_OF_A_LIFE = 20, /* of the task that keeps dying */
};

struct schedule {
    int kills, freezes, restarts;
    int64_t restart_period_ms, steady_ms;
};
static const struct schedule full_schedule = {MOST_TRIALS, 3, 6, 10000, 12000};
static const struct schedule quick_schedule = {1, 1, 3, 2000, 1500};

struct bench {
    struct schedule schedule;
    int64_t values, step_ms, timeout_s;
    int64_t workers, servers;
    struct mn_bench_site site;
    json_t *figures;
    uint64_t verified_tickets;
    Mn__JobSpec spec;
};

static int look_again(struct bench *bench, int64_t since_ms, struct mn_error *err) {
    if (mn_now_ms() > since_ms + PATIENCE_MS)
        return mn_fail(err, MN_ETIMEOUT, "the job is stuck at iteration %" PRIu64 ": %s",
                       bench->site.status->iteration, bench->site.status->reason);
    return mn_bench_site_look(&bench->site, LOOK_MS, err);
}

/* Waits until the job has had all its workers and copies for some iterations. */
static int settle(struct bench *bench, struct mn_error *err) {
    int64_t start_ms = mn_now_ms();
    uint64_t whole_since = bench->site.status->iteration;
    do {
        MN_TRY(look_again(bench, start_ms, err));
        const Mn__JobStatus *status = bench->site.status;
        if (status->workers != bench->spec.workers || status->copies != bench->spec.replicas)
            whole_since = status->iteration;
    } while (bench->site.status->iteration < whole_since + 4 * (uint64_t)bench->spec.workers);
    return MN_OK;
}

/* The last rank takes `slowdown` times as long for a step, and dies `deaths` times. */
static int start_job(struct bench *bench, int64_t workers, int slowdown, int deaths,
                     struct mn_error *err) {
    struct mn_words command = {0};
    mn_words_add(&command, "bench");
    mn_words_add(&command, "task");
    mn_words_format(&command, "--values=%" PRId64, bench->values);
    mn_words_format(&command, "--step-ms=%" PRId64, bench->step_ms);
    mn_words_format(&command, "--last-rank-step-ms=%" PRId64, slowdown * bench->step_ms);
    mn_words_format(&command, "--last-rank-steps=%d", deaths ? STEPS_OF_A_LIFE : 0);
    bench->spec.workers = (uint32_t)workers;
    MN_TRY(mn_bench_site_submit_tasks(&bench->site, bench->spec, &command, err));
    MN_TRY(mn_bench_site_look(&bench->site, 0, err));
    return deaths ? MN_OK : settle(bench, err);
}

static int verify_job(struct bench *bench, struct mn_error *err) {
    MN_TRY(mn_bench_site_finish(&bench->site, err));
    if (bench->site.status->redone_iterations)
        return mn_fail(err, MN_ECLUSTER,
                       "the job lost both copies of a shard; is this machine overloaded?");
    bench->verified_tickets += bench->site.status->iteration;
    return MN_OK;
}

static int strike_server(struct bench *bench, uint32_t server, int signal_number, double *seconds,
                         struct mn_error *err) {
    MN_TRY(settle(bench, err));
    /* Work that was already acknowledged may still be reported, and does not count as movement. */
    uint64_t last_under_way = bench->site.status->iteration + bench->spec.workers;
    int64_t struck_ms = mn_now_ms();
    mn_local_cluster_signal(bench->site.local, MN_LOCAL_SERVER, server, signal_number);
    int code = MN_OK;
    while (code == MN_OK && bench->site.status->iteration <= last_under_way)
        code = look_again(bench, struck_ms, err);
    *seconds = (double)(mn_now_ms() - struck_ms) / 1000;
    mn_local_cluster_signal(bench->site.local, MN_LOCAL_SERVER, server, SIGCONT);
    return code;
}

static int measure_outages(struct bench *bench, int signal_number, int trials, const char *field,
                           struct mn_error *err) {
    double seconds[MOST_TRIALS];
    for (int i = 0; i < trials; i++)
        MN_TRY(
            strike_server(bench, (uint32_t)(i % bench->servers), signal_number, &seconds[i], err));
    mn_row_set_spread(bench->figures, field, seconds, (size_t)trials);
    return MN_OK;
}

/* Ends just as an iteration does, so that a slow job's rate is not rounded. */
static int await_iteration(struct bench *bench, struct mn_error *err) {
    MN_TRY(mn_bench_site_look(&bench->site, 0, err));
    int64_t start_ms = mn_now_ms();
    for (uint64_t seen = bench->site.status->iteration; bench->site.status->iteration == seen;)
        MN_TRY(look_again(bench, start_ms, err));
    return MN_OK;
}

/* In iterations a second. Each period begins with a kill, if `restarts` is above 0. */
static int measure_rate(struct bench *bench, int restarts, int64_t period_ms, double *rate,
                        struct mn_error *err) {
    static const enum mn_local_role victims[] = {MN_LOCAL_SERVER, MN_LOCAL_WORKER,
                                                 MN_LOCAL_SCHEDULER};
    MN_TRY(await_iteration(bench, err));
    double first = (double)bench->site.status->iteration;
    int64_t start_ms = mn_now_ms();
    for (int i = 0; i < MN_MAX(restarts, 1); i++) {
        if (restarts)
            mn_local_cluster_signal(bench->site.local, victims[i % MN_COUNT(victims)], 0, SIGKILL);
        /* A pause starts again whatever was killed. The scheduler may be among those. */
        for (int64_t end_ms = mn_now_ms() + period_ms; mn_now_ms() < end_ms;)
            MN_TRY(mn_bench_site_pause(&bench->site, LOOK_MS, err));
    }
    MN_TRY(await_iteration(bench, err));
    *rate =
        1000 * ((double)bench->site.status->iteration - first) / (double)(mn_now_ms() - start_ms);
    return MN_OK;
}

static int measure_daemon_deaths(struct bench *bench, struct mn_error *err) {
    const struct schedule *schedule = &bench->schedule;
    double steady, restarting;
    bench->spec.replicas = 2;
    MN_TRY(start_job(bench, bench->workers, 1, 0, err));
    mn_log("Measuring an undisturbed job");
    MN_TRY(measure_rate(bench, 0, schedule->steady_ms, &steady, err));
    mn_log("Killing a server, a worker and the scheduler in turn");
    MN_TRY(measure_rate(bench, schedule->restarts, schedule->restart_period_ms, &restarting, err));
    mn_row_set(bench->figures, "restart_period_seconds",
               (double)schedule->restart_period_ms / 1000);
    mn_row_set(bench->figures, "undisturbed_per_second", steady);
    mn_row_set(bench->figures, "restarting_per_second", restarting);
    mn_row_set(bench->figures, "restarting_ratio", restarting / steady);
    mn_log("Killing servers");
    MN_TRY(measure_outages(bench, SIGKILL, schedule->kills, "kill_recovery_seconds", err));
    mn_log("Freezing servers");
    MN_TRY(measure_outages(bench, SIGSTOP, schedule->freezes, "freeze_recovery_seconds", err));
    return verify_job(bench, err);
}

static int await_notes(struct bench *bench, const char *line, int wanted, struct mn_error *err) {
    int64_t start_ms = mn_now_ms();
    while (mn_bench_site_count_notes(&bench->site, line) < (size_t)wanted)
        MN_TRY(look_again(bench, start_ms, err));
    return MN_OK;
}

static int measure_task_deaths(struct bench *bench, struct mn_error *err) {
    int deaths = bench->schedule.kills;
    double seconds[MOST_TRIALS];
    bench->spec.replicas = 1;
    mn_log("Killing a task");
    MN_TRY(start_job(bench, bench->workers, 1, deaths, err));
    for (int i = 0; i < deaths; i++) {
        MN_TRY(await_notes(bench, MN_LAST_STEP_NOTE, i + 1, err));
        int64_t died_ms = mn_now_ms() + bench->step_ms;
        MN_TRY(await_notes(bench, MN_FIRST_STEP_NOTE, i + 2, err));
        seconds[i] = (double)MN_MAX(mn_now_ms() - died_ms, 0) / 1000;
    }
    mn_row_set_spread(bench->figures, "task_recovery_seconds", seconds, (size_t)deaths);
    return verify_job(bench, err);
}

static int measure_straggler(struct bench *bench, struct mn_error *err) {
    double fast, slow, mixed;
    int64_t steady_ms = bench->schedule.steady_ms;
    const struct {
        int64_t workers;
        int slowdown;
        int64_t ms;
        double *rate;
    } runs[] = {{1, 1, steady_ms / 4, &fast},
                {1, SLOWDOWN, steady_ms / 4, &slow},
                {bench->workers, SLOWDOWN, steady_ms, &mixed}};
    bench->spec.replicas = 1;
    mn_log("Measuring a fast worker and a slow one, alone and together");
    for (size_t i = 0; i < MN_COUNT(runs); i++) {
        MN_TRY(start_job(bench, runs[i].workers, runs[i].slowdown, 0, err));
        MN_TRY(measure_rate(bench, 0, runs[i].ms, runs[i].rate, err));
        MN_TRY(verify_job(bench, err));
    }
    double summed = (double)(bench->workers - 1) * fast + slow;
    mn_row_set(bench->figures, "summed_per_second", summed);
    mn_row_set(bench->figures, "straggler_per_second", mixed);
    mn_row_set(bench->figures, "straggler_ratio", mixed / summed);
    return MN_OK;
}

static int measure(struct bench *bench, const char *cluster_path, int signals,
                   struct mn_error *err) {
    struct mn_local_cluster_config config = {.servers = (uint32_t)bench->servers,
                                             .workers = (uint32_t)bench->workers,
                                             .slots = 1,
                                             .timeout_s = bench->timeout_s};
    bench->spec =
        (Mn__JobSpec){MN_MESSAGE(job_spec), .name = "bench faults", .servers = config.servers,
                      .allow_shared_memory = true, .checkpoint_period_ms = CHECKPOINT_MS};
    MN_TRY(mn_bench_site_open(&bench->site, cluster_path, &config, signals, err));
    if (bench->site.local) MN_TRY(measure_daemon_deaths(bench, err));
    MN_TRY(measure_task_deaths(bench, err));
    MN_TRY(measure_straggler(bench, err));
    json_object_set_new(bench->figures, "verified_tickets",
                        json_integer((json_int_t)bench->verified_tickets));
    return MN_OK;
}

static const char fields[] =
    "    kill_recovery_seconds, freeze_recovery_seconds: from a replicated server's death\n"
    "      or freeze until training moves again. Each has a _min and a _max.\n"
    "    task_recovery_seconds: likewise, until a killed task's replacement is at work.\n"
    "    restarting_ratio: the speed with a daemon killed every restart_period_seconds,\n"
    "      over the undisturbed speed.\n"
    "    straggler_ratio: with one worker at a quarter of the speed, over the sum of theirs.\n"
    "    verified_tickets: those that were found applied exactly once.\n";

int mn_bench_faults(int argc, char **argv, struct mn_error *err) {
    struct bench bench = {.values = LENET_VALUES,
                          .step_ms = 50,
                          .timeout_s = MN_NODE_TIMEOUT_S,
                          .workers = 4,
                          .servers = 2};
    bool is_quick = false, as_json = false;
    const char *cluster_path = NULL, *plot_path = NULL;
    const struct mn_flag flags[] = {
        {"quick", NULL, "A rough run of 20 s, with a restart every 2 s", .present = &is_quick},
        {"workers", "N", "Default 4", .integer = &bench.workers, .min = 2, .max = 64},
        {"servers", "M", "Default 2", .integer = &bench.servers, .min = 1, .max = 64},
        {"values", "N", "The model's size (default: LeNet's 431080)", .integer = &bench.values,
         .min = 2048, .max = INT32_MAX},
        {"step-ms", "MS", "How long a step sleeps (default 50)", .integer = &bench.step_ms,
         .min = 1, .max = 1000},
        {"node-timeout", "SECONDS", "A local scheduler's (default 3)", .integer = &bench.timeout_s,
         .min = 2, .max = 60},
        {"cluster", "FILE", "Use this cluster, whose daemons are left alone",
         .text = &cluster_path},
        {"plot", "FILE", "Also draw the times, as SVG", .text = &plot_path},
        {"json", NULL, "Print JSON", .present = &as_json},
        {0},
    };
    const struct mn_usage usage = {
        .command = "bench faults",
        .synopsis = "[FLAGS]",
        .about = "Kills, freezes and slows the processes of a cluster of its own, and measures\n"
                 "the cost to a synthetic job. It takes about two minutes. With --cluster, only\n"
                 "the job's own tasks are killed and slowed.",
        .fields = fields,
        .example = "monsoon bench faults --json",
        .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    if (bench.servers < 2 && !cluster_path)
        return mn_fail(err, MN_EUSAGE, "a replica needs --servers 2 or more");
    MN_TRY(mn_check_output_path(plot_path, err));
    int signals;
    MN_TRY(mn_signals_open(false, &signals, err));
    bench.schedule = is_quick ? quick_schedule : full_schedule;
    bench.figures = json_pack("{sI sI sI sI}", "workers", (json_int_t)bench.workers, "servers",
                              (json_int_t)bench.servers, "values", (json_int_t)bench.values,
                              "step_ms", (json_int_t)bench.step_ms);
    int code = measure(&bench, cluster_path, signals, err);
    mn_bench_site_close(&bench.site);
    close(signals);
    if (code == MN_OK) code = faults_report(bench.figures, as_json, plot_path, err);
    json_decref(bench.figures);
    return code;
}

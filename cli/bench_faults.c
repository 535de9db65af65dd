/* Measures what faults cost, on synthetic jobs and a local cluster. A figure counts only if its job
 * then succeeds, which takes a last cut that finds each ticket applied once. */
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "cli/bench.h"
#include "cli/job_status.h"
#include "cli/local_cluster.h"
#include "cli/remote.h"
#include "scheduler/daemon.h"

enum {
    WORKERS = 4,
    SERVERS = 2,
    SLOWDOWN = 4,
    LENET_VALUES = 431080,
    CHECKPOINT_MS = 60000, /* as for a training job */
    LOOK_US = 5000,
    PATIENCE_MS = 120000,
    MOST_TRIALS = 5,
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
    struct mn_local_cluster *local;
    struct mn_control *control;
    Mn__JobSpec spec;
    Mn__JobStatus status; /* the latest of the current job; its pointers are stale */
};

/* Rates are in iterations a second. */
struct results {
    double kill_s, freeze_s;
    double steady_rate, restarting_rate;
    double summed_rate, mixed_rate;
    uint64_t verified_tickets;
};

static int ask(struct bench *bench, Mn__Request *request, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_local_cluster_tend(bench->local, NULL, err));
    MN_TRY(mn_control_ask(bench->control, request, mn_now_ms() + PATIENCE_MS, -1, &response, err));
    bench->status = *response->job;
    if (bench->status.state == MN__JOB_STATUS__STATE__FAILED)
        return mn_fail(err, MN_ECLUSTER, "the job failed: %s", bench->status.reason);
    return MN_OK;
}

static int look(struct bench *bench, struct mn_error *err) {
    Mn__Watch watch = {MN_MESSAGE(watch), bench->status.id, UINT64_MAX};
    return ask(bench, MN_REQUEST(WATCH, watch, &watch), err);
}

static int look_again(struct bench *bench, int64_t since_ms, struct mn_error *err) {
    if (mn_now_ms() > since_ms + PATIENCE_MS)
        return mn_fail(err, MN_ETIMEOUT, "the job is stuck at iteration %" PRIu64 ": %s",
                       bench->status.iteration, bench->status.reason);
    usleep(LOOK_US);
    return look(bench, err);
}

/* Waits until the job has had all its workers and copies for some iterations. */
static int settle(struct bench *bench, struct mn_error *err) {
    const Mn__JobStatus *status = &bench->status;
    int64_t start_ms = mn_now_ms();
    uint64_t whole_since = status->iteration;
    do {
        MN_TRY(look_again(bench, start_ms, err));
        if (status->workers != bench->spec.workers || status->copies != bench->spec.replicas)
            whole_since = status->iteration;
    } while (status->iteration < whole_since + 4 * (uint64_t)bench->spec.workers);
    return MN_OK;
}

/* The last rank takes `slowdown` times as long for a step. */
static int start_job(struct bench *bench, uint32_t workers, int slowdown, struct mn_error *err) {
    char *flags[] = {mn_format("--values=%" PRId64, bench->values),
                     mn_format("--step-ms=%" PRId64, bench->step_ms),
                     mn_format("--last-rank-step-ms=%" PRId64, slowdown * bench->step_ms)};
    char *command[] = {"bench", "task", flags[0], flags[1], flags[2]};
    Mn__JobSpec spec = bench->spec;
    spec.n_command = MN_COUNT(command);
    spec.command = command;
    spec.workers = spec.min_workers = bench->spec.workers = workers;
    int code = ask(bench, MN_REQUEST(SUBMIT, submit, &spec), err);
    for (size_t i = 0; i < MN_COUNT(flags); i++) free(flags[i]);
    return code == MN_OK ? settle(bench, err) : code;
}

static int verify_job(struct bench *bench, struct results *results, struct mn_error *err) {
    MN_TRY(ask(bench, MN_REQUEST(STOP, stop, bench->status.id), err));
    for (int64_t start_ms = mn_now_ms(); !mn_job_has_ended(&bench->status);)
        MN_TRY(look_again(bench, start_ms, err));
    if (bench->status.redone_iterations)
        return mn_fail(err, MN_ECLUSTER,
                       "the job lost both copies of a shard; is this machine overloaded?");
    results->verified_tickets += bench->status.iteration;
    return MN_OK;
}

static int strike_server(struct bench *bench, uint32_t server, int signal_number, double *seconds,
                         struct mn_error *err) {
    MN_TRY(settle(bench, err));
    /* Work that was already acknowledged may still be reported, and does not count as movement. */
    uint64_t last_under_way = bench->status.iteration + WORKERS;
    int64_t struck_ms = mn_now_ms();
    mn_local_cluster_signal(bench->local, MN_LOCAL_SERVER, server, signal_number);
    while (bench->status.iteration <= last_under_way) MN_TRY(look_again(bench, struck_ms, err));
    *seconds = (double)(mn_now_ms() - struck_ms) / 1000;
    mn_local_cluster_signal(bench->local, MN_LOCAL_SERVER, server, SIGCONT);
    return MN_OK;
}

static int compare_doubles(const void *first, const void *second) {
    const double *a = first, *b = second;
    return (*a > *b) - (*a < *b);
}

static int median_outage(struct bench *bench, int signal_number, int trials, double *median_s,
                         struct mn_error *err) {
    double seconds[MOST_TRIALS];
    for (int i = 0; i < trials; i++)
        MN_TRY(strike_server(bench, i % SERVERS, signal_number, &seconds[i], err));
    qsort(seconds, (size_t)trials, sizeof *seconds, compare_doubles);
    *median_s = seconds[trials / 2];
    return MN_OK;
}

/* Lets `ms` pass, starting again whatever was killed. */
static int pass(struct bench *bench, int64_t ms, struct mn_error *err) {
    for (int64_t end_ms = mn_now_ms() + ms; mn_now_ms() < end_ms; usleep(LOOK_US))
        MN_TRY(mn_local_cluster_tend(bench->local, NULL, err));
    return MN_OK;
}

/* Ends just as an iteration does, so that a slow job's rate is not rounded. */
static int await_iteration(struct bench *bench, struct mn_error *err) {
    MN_TRY(look(bench, err));
    int64_t start_ms = mn_now_ms();
    for (uint64_t seen = bench->status.iteration; bench->status.iteration == seen;)
        MN_TRY(look_again(bench, start_ms, err));
    return MN_OK;
}

/* Each period begins with a kill, if `restarts` is above 0. */
static int measure_rate(struct bench *bench, int restarts, int64_t period_ms, double *rate,
                        struct mn_error *err) {
    static const enum mn_local_role victims[] = {MN_LOCAL_SERVER, MN_LOCAL_WORKER,
                                                 MN_LOCAL_SCHEDULER};
    MN_TRY(await_iteration(bench, err));
    double first = (double)bench->status.iteration;
    int64_t start_ms = mn_now_ms();
    for (int i = 0; i < MN_MAX(restarts, 1); i++) {
        if (restarts)
            mn_local_cluster_signal(bench->local, victims[i % MN_COUNT(victims)], 0, SIGKILL);
        MN_TRY(pass(bench, period_ms, err));
    }
    MN_TRY(await_iteration(bench, err));
    *rate = 1000 * ((double)bench->status.iteration - first) / (double)(mn_now_ms() - start_ms);
    return MN_OK;
}

static int measure_deaths(struct bench *bench, struct results *results, struct mn_error *err) {
    const struct schedule *schedule = &bench->schedule;
    bench->spec.replicas = 2;
    MN_TRY(start_job(bench, WORKERS, 1, err));
    mn_log("Measuring an undisturbed job");
    MN_TRY(measure_rate(bench, 0, schedule->steady_ms, &results->steady_rate, err));
    mn_log("Killing a server, a worker and the scheduler in turn");
    MN_TRY(measure_rate(bench, schedule->restarts, schedule->restart_period_ms,
                        &results->restarting_rate, err));
    mn_log("Killing servers");
    MN_TRY(median_outage(bench, SIGKILL, schedule->kills, &results->kill_s, err));
    mn_log("Freezing servers");
    MN_TRY(median_outage(bench, SIGSTOP, schedule->freezes, &results->freeze_s, err));
    return verify_job(bench, results, err);
}

static int measure_straggler(struct bench *bench, struct results *results, struct mn_error *err) {
    double fast, slow;
    int64_t steady_ms = bench->schedule.steady_ms;
    const struct {
        uint32_t workers;
        int slowdown;
        int64_t ms;
        double *rate;
    } runs[] = {{1, 1, steady_ms / 4, &fast},
                {1, SLOWDOWN, steady_ms / 4, &slow},
                {WORKERS, SLOWDOWN, steady_ms, &results->mixed_rate}};
    bench->spec.replicas = 1;
    mn_log("Measuring a fast worker and a slow one, alone and together");
    for (size_t i = 0; i < MN_COUNT(runs); i++) {
        MN_TRY(start_job(bench, runs[i].workers, runs[i].slowdown, err));
        MN_TRY(measure_rate(bench, 0, runs[i].ms, runs[i].rate, err));
        MN_TRY(verify_job(bench, results, err));
    }
    results->summed_rate = (WORKERS - 1) * fast + slow;
    return MN_OK;
}

static void print_results(const struct bench *bench, const struct results *results, bool as_json) {
    double period_s = (double)bench->schedule.restart_period_ms / 1000;
    double restarting = results->restarting_rate / results->steady_rate;
    double mixed = results->mixed_rate / results->summed_rate;
    if (as_json) {
        mn_print_json(json_pack(
            "{sI sI sf sf sf sf sf sf sf sf sf sI}", "values", (json_int_t)bench->values, "step_ms",
            (json_int_t)bench->step_ms, "kill_recovery_seconds", results->kill_s,
            "freeze_recovery_seconds", results->freeze_s, "restart_period_seconds", period_s,
            "undisturbed_per_second", results->steady_rate, "restarting_per_second",
            results->restarting_rate, "restarting_ratio", restarting, "summed_per_second",
            results->summed_rate, "straggler_per_second", results->mixed_rate, "straggler_ratio",
            mixed, "verified_tickets", (json_int_t)results->verified_tickets));
        return;
    }
    printf("%d workers, %d servers, %" PRId64 " values, %" PRId64 " ms a step\n", WORKERS, SERVERS,
           bench->values, bench->step_ms);
    printf("A replicated server is killed:  training moves again after %.2f s (median of %d)\n",
           results->kill_s, bench->schedule.kills);
    printf("A replicated server freezes:    training moves again after %.2f s (median of %d)\n",
           results->freeze_s, bench->schedule.freezes);
    printf("A process restarts every %2.0f s:  %.1f%% of the undisturbed %.1f iterations/s\n",
           period_s, 100 * restarting, results->steady_rate);
    printf("One worker at a quarter speed:  %.1f%% of the workers' summed %.1f iterations/s\n",
           100 * mixed, results->summed_rate);
    printf("Each of %" PRIu64 " tickets was applied exactly once.\n", results->verified_tickets);
}

static int measure(struct bench *bench, struct results *results, struct mn_error *err) {
    struct mn_local_cluster_config config = {
        .servers = SERVERS, .workers = WORKERS, .slots = 1, .timeout_s = bench->timeout_s};
    bench->spec = (Mn__JobSpec){MN_MESSAGE(job_spec),
                                .name = "bench",
                                .is_builtin = true,
                                .folder = "",
                                .servers = SERVERS,
                                .min_servers = SERVERS,
                                .is_plain_async = true,
                                .allow_shared_memory = true,
                                .checkpoint_period_ms = CHECKPOINT_MS,
                                .user = ""};
    MN_TRY(mn_local_cluster_start(&config, &bench->local, err));
    MN_TRY(mn_control_open(mn_local_cluster_file(bench->local), &bench->control, err));
    MN_TRY(measure_deaths(bench, results, err));
    return measure_straggler(bench, results, err);
}

int mn_bench_faults(int argc, char **argv, struct mn_error *err) {
    struct bench bench = {.values = LENET_VALUES, .step_ms = 50, .timeout_s = MN_NODE_TIMEOUT_S};
    bool is_quick = false, as_json = false;
    const struct mn_flag flags[] = {
        {"quick", NULL, "A rough run of 20 s, with a restart every 2 s", .present = &is_quick},
        {"values", "N", "The model's size (default: LeNet's 431080)", .integer = &bench.values,
         .min = 2048, .max = INT32_MAX},
        {"step-ms", "MS", "How long a step sleeps (default 50)", .integer = &bench.step_ms,
         .min = 1, .max = 1000},
        {"node-timeout", "SECONDS", "The scheduler's (default 3)", .integer = &bench.timeout_s,
         .min = 2, .max = 60},
        {"json", NULL, "Print JSON", .present = &as_json},
        {0},
    };
    const struct mn_usage usage = {"bench faults",
                                   "[FLAGS]",
                                   "Kills, freezes and slows the processes of a cluster of its "
                                   "own, and measures the cost to a "
                                   "synthetic job.\nIt takes about two minutes.",
                                   "monsoon bench faults --json",
                                   flags,
                                   NULL};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    bench.schedule = is_quick ? quick_schedule : full_schedule;
    struct results results = {0};
    int code = measure(&bench, &results, err);
    mn_control_close(bench.control);
    mn_local_cluster_stop(bench.local);
    if (code == MN_OK) print_results(&bench, &results, as_json);
    return code;
}

/* Times real training jobs of several shapes, and says what limits each. */

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/harness/bench.h"
#include "bench/harness/limit.h"
#include "bench/harness/report.h"
#include "bench/harness/site.h"
#include "bench/harness/step.h"
#include "cli/caffe/train_job.h"
#include "cli/jobs/fetch.h"
#include "cli/local/trace.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/net_files.h"
#include "worker/engine/trainer/recorder.h"

struct train_bench {
    const char *cluster_path; /* NULL: each job gets a local cluster */
    struct mn_job_files_flags job_files_flags;
    struct mn_words words; /* the flags of `train` that all its jobs have */
    const char *folder;    /* ours, for the jobs' outputs */
    int signals;
    int64_t duration_ms;
};

/* One job, which is timed from `first_ticket` up to `end_ticket`. */
struct train_run {
    int64_t workers, servers;
    bool wants_timeline;

    bool is_sync, allows_shared_memory;
    int64_t threads; /* 0 where the workers' hosts decide */
    uint64_t first_ticket, end_ticket;
    struct mn_server_load load;
    json_t *records; /* an array, for the caller to make and release */
};

/* The flags of a job, with the words that they borrow. */
struct bench_job {
    struct mn_train_flags flags;
    char workers_flag[32], servers_flag[32];
};

/* Runs one of the training benchmark's jobs, and brings its tasks' records. */

enum {
    LOOK_MS = 50,
    NODE_TIMEOUT_S = 10, /* as for `train` */
    /* For each worker. The first tickets touch fresh memory, here and on the servers. */
    WARM_UP_TICKETS = 3,
    LEAST_TICKETS = 3,
    /* Status and servers' readings are up to a second old. */
    REMOTE_WARM_UP_MS = 1000,
};

/* Parses the bench's flags and then `more`, which ends with NULL. Release `job->flags` whatever
 * this returns. */
static int train_bench_parse(const struct train_bench *bench, const struct train_run *run,
                             const char *const *more, struct bench_job *job, struct mn_error *err) {
    snprintf(job->workers_flag, sizeof job->workers_flag, "--workers=%" PRId64, run->workers);
    snprintf(job->servers_flag, sizeof job->servers_flag, "--servers=%" PRId64, run->servers);
    const char *own[] = {job->workers_flag, job->servers_flag,  "--checkpoint-interval=0",
                         "--set=display=0", "--set=snapshot=0", "--set=test_interval=0"};
    struct mn_words words = {0};
    for (size_t i = 0; i < bench->words.count; i++) mn_words_add(&words, bench->words.items[i]);
    for (size_t i = 0; i < MN_COUNT(own); i++) mn_words_add(&words, own[i]);
    for (; *more; more++) mn_words_add(&words, *more);
    const struct mn_usage usage = {.command = "bench train"};
    int code =
        mn_train_flags_parse(&usage, (int)words.count, (char **)words.items, &job->flags, err);
    free(words.items);
    return code;
}

static int await_tickets(struct mn_bench_site *site, const struct train_run *run,
                         uint64_t each_worker, int64_t duration_ms, uint64_t *ticket,
                         struct mn_error *err) {
    uint64_t goal = *ticket + each_worker * (uint64_t)run->workers;
    int64_t end_ms = mn_now_ms() + duration_ms;
    do {
        MN_TRY(mn_bench_site_look(site, LOOK_MS, err));
        if (mn_job_has_ended(site->status))
            return mn_fail(err, MN_ECLUSTER, "job %" PRIu64 " was stopped early", site->status->id);
        *ticket = site->status->iteration * (run->is_sync ? (uint64_t)run->workers : 1);
    } while (*ticket < goal || mn_now_ms() < end_ms);
    return MN_OK;
}

static int time_job(const struct train_bench *bench, struct mn_bench_site *site,
                    struct train_run *run, struct mn_error *err) {
    uint64_t ticket = 0;
    MN_TRY(await_tickets(site, run, 1, 0, &ticket, err));
    int64_t warm_up_ms = bench->cluster_path ? REMOTE_WARM_UP_MS : bench->duration_ms / 10;
    MN_TRY(await_tickets(site, run, WARM_UP_TICKETS - 1, warm_up_ms, &ticket, err));
    run->first_ticket = ticket;
    MN_TRY(mn_bench_site_start_load(site, err));
    MN_TRY(await_tickets(site, run, LEAST_TICKETS, bench->duration_ms, &ticket, err));
    run->end_ticket = ticket;
    return mn_bench_site_read_load(site, &run->load, err);
}

static int follow(const struct train_bench *bench, struct mn_bench_site *site, Mn__JobSpec spec,
                  bool is_timed, struct train_run *run, struct mn_error *err) {
    char *variable = run->wants_timeline ? MN_RECORD_VARIABLE "=benchmark,timeline"
                                         : MN_RECORD_VARIABLE "=benchmark";
    spec.name = "bench train";
    spec.variables = &variable;
    spec.n_variables = 1;
    MN_TRY(mn_bench_site_submit(site, &spec, err));
    if (is_timed) {
        MN_TRY(time_job(bench, site, run, err));
        MN_TRY(mn_bench_site_finish(site, err));
    } else {
        do MN_TRY(mn_bench_site_look(site, LOOK_MS, err));
        while (!mn_job_has_ended(site->status));
    }
    if (bench->cluster_path)
        MN_TRY(mn_fetch_quietly(bench->cluster_path, site->status->id, bench->folder, err));
    return mn_records_take(bench->folder, run->records, err);
}

/* Runs the job to its end, or if `is_timed` for the bench's duration after a warm-up. */
static int train_bench_run(const struct train_bench *bench, struct mn_train_flags *flags,
                           bool is_timed, struct train_run *run, struct mn_error *err) {
    run->is_sync = flags->training.is_sync;
    run->allows_shared_memory = flags->job.allow_shared_memory;
    run->threads = bench->cluster_path ? flags->threads : flags->training.device.threads;
    struct mn_local_cluster_config local = {.servers = flags->job.servers,
                                            .workers = 1,
                                            .slots = flags->job.workers,
                                            .timeout_s = NODE_TIMEOUT_S};
    struct mn_bench_site site = {0};
    struct mn_job_files job_files = {0};
    struct mn_train_job job = {0};
    int code = bench->cluster_path ? MN_OK : mn_train_job_prepare(flags, &job, err);
    if (code == MN_OK)
        code = mn_bench_site_open(&site, bench->cluster_path, &local, bench->signals, err);
    if (code == MN_OK && bench->cluster_path) {
        code = mn_job_files_open(&job_files, NULL, &bench->job_files_flags, NULL, true, err);
        if (code == MN_OK) code = mn_train_job_pack(flags, &job_files, &job, err);
        if (code == MN_OK) code = mn_job_files_ship(&job_files, &site.remote, err);
        job.spec.job_files = job_files.message;
    }
    if (code == MN_OK) code = follow(bench, &site, job.spec, is_timed, run, err);
    mn_bench_site_close(&site);
    mn_train_job_release(&job);
    mn_job_files_release(&job_files);
    return code;
}

/* The check before timing: a sync job's first round must move the weights as it does in here. */

enum { MOST_WORKERS = 2 };

/* The rate is chosen to take this part off the loss, so that a lost update stands out. */
static const double planned_fall = 0.05;

struct expectation {
    int64_t workers;
    bool is_old_style; /* the solver has a solver_type */
    float rate;
    float losses[MOST_WORKERS + 1]; /* of the first round's tickets, and of the one after */
};

static bool is_learned(const struct mn_param *param) {
    return !param->is_statistic && param->lr_mult != 0;
}

static float choose_rate(const struct mn_bench_step *step) {
    const struct mn_param_table *table = mn_net_params(step->net);
    double slope = 0;
    for (size_t i = 0; i < table->param_count; i++)
        if (is_learned(&table->params[i]))
            slope +=
                fabsf(table->params[i].lr_mult) *
                mn_squared_norm(mn_learned_count(&table->params[i]), step->gradients.values[i]);
    return slope > 0 ? (float)fmin(planned_fall * fabsf(step->loss) / slope, 1) : 1;
}

static int compute(struct mn_bench_step *step, struct expectation *expected, struct mn_error *err) {
    /* Which worker's state a later batch would start from is not known. */
    if (mn_net_carries_state(step->net)) expected->workers = 1;
    expected->rate = choose_rate(step);
    expected->losses[0] = step->loss;
    uint64_t batch = 1;
    for (; batch < (uint64_t)expected->workers; batch++)
        MN_TRY(mn_net_run(step->net, &(struct mn_pass){batch, .accumulate = true},
                          &expected->losses[batch], err));
    const struct mn_param_table *table = mn_net_params(step->net);
    for (size_t i = 0; i < table->param_count; i++)
        if (is_learned(&table->params[i]))
            mn_blend(mn_learned_count(&table->params[i]), 1, step->weights.values[i],
                     -expected->rate * table->params[i].lr_mult / (float)expected->workers,
                     step->gradients.values[i]);
    return mn_net_run(step->net, &(struct mn_pass){.batch = batch}, &expected->losses[batch], err);
}

static int expect(const struct mn_net_training_options *options, bool is_local,
                  struct expectation *expected, bool *was_possible, struct mn_error *err) {
    struct mn_solver_spec *solver;
    MN_TRY(mn_solver_spec_read(options->solver_path, options->overrides, options->override_count,
                               &solver, err));
    expected->is_old_style = mn_solver_spec_settings(solver)->has_solver_type;
    struct mn_bench_step_config config = {mn_solver_spec_train_net(solver), options->weights_paths,
                                          .device.kind = MN_DEVICE_CPU, .backward = true,
                                          .shuffle = options->shuffle};
    struct mn_bench_step step = {0};
    *was_possible = is_local || mn_net_is_at_hand(config.spec);
    int code = *was_possible ? mn_bench_step_open(&step, &config, err) : MN_OK;
    if (code == MN_OK && *was_possible) code = compute(&step, expected, err);
    mn_bench_step_close(&step);
    mn_solver_spec_free(solver);
    return code;
}

static double find_loss(const json_t *records, int64_t number) {
    for (size_t i = 0; i < json_array_size(records); i++) {
        const json_t *tickets = json_object_get(json_array_get(records, i), "tickets");
        for (size_t j = 0; j < json_array_size(tickets); j++) {
            const json_t *ticket = json_array_get(tickets, j);
            if (mn_ticket_field(ticket, MN_TICKET_NUMBER) == (double)number)
                return mn_ticket_field(ticket, MN_TICKET_LOSS);
        }
    }
    return NAN;
}

static int compare(const struct expectation *expected,
                   const struct mn_net_training_options *options, const json_t *records,
                   struct mn_error *err) {
    static const double tolerances[] = {
        [MN_PRECISION_F32] = 1e-3, [MN_PRECISION_TF32] = 1e-2, [MN_PRECISION_BF16] = 5e-2};
    double tolerance =
        fmax(tolerances[options->device.precision], options->codec == MONSOON_F32 ? 0 : 1e-2);
    for (int64_t i = 0; i <= expected->workers; i++) {
        double loss = find_loss(records, i), right = expected->losses[i];
        if (!(fabs(loss - right) <= tolerance * fmax(fabs(right), fabsf(expected->losses[0]))))
            return mn_fail(err, MN_ECLUSTER,
                           "the job's result is wrong: the loss of batch %" PRId64
                           ", %s the first update, is %.6g there and %.6g here",
                           i, i < expected->workers ? "before" : "after", loss, right);
    }
    return MN_OK;
}

static int perform(const struct train_bench *bench, struct train_run run,
                   const struct expectation *expected, struct mn_error *err) {
    char rate[48], seed[32];
    snprintf(rate, sizeof rate, "--set=base_lr=%.9g", expected->rate);
    snprintf(seed, sizeof seed, "--set=random_seed=%d", MN_BENCH_SEED);
    const char *plain_sgd[] = {expected->is_old_style ? "--set=solver_type=SGD" : "--set=type=SGD",
                               rate,
                               seed,
                               "--set=lr_policy=fixed",
                               "--set=momentum=0",
                               "--set=weight_decay=0",
                               "--set=clip_gradients=-1",
                               "--set=iter_size=1",
                               "--consistency=sync",
                               "--max-iter=2",
                               NULL};
    run.workers = expected->workers;
    run.records = json_array();
    struct bench_job job;
    int code = train_bench_parse(bench, &run, plain_sgd, &job, err);
    if (code == MN_OK) code = train_bench_run(bench, &job.flags, false, &run, err);
    if (code == MN_OK) code = compare(expected, &job.flags.training, run.records, err);
    mn_train_flags_release(&job.flags);
    json_decref(run.records);
    return code;
}

/* Has a job take one step of plain SGD, and checks its losses before and after against the same
 * computed here. `*was_checked` is false if the data is not on this machine. */
static int train_bench_rehearse(const struct train_bench *bench, struct train_run run,
                                bool *was_checked, struct mn_error *err) {
    struct expectation expected = {.workers = MN_MIN(run.workers, MOST_WORKERS)};
    struct bench_job job;
    int code = train_bench_parse(bench, &run, (const char *[]){NULL}, &job, err);
    if (code == MN_OK)
        code = expect(&job.flags.training, !bench->cluster_path, &expected, was_checked, err);
    mn_train_flags_release(&job.flags);
    return code == MN_OK && *was_checked ? perform(bench, run, &expected, err) : code;
}

/* From the tasks' records of some runs to a row of the report. */

/* What is measured once a run; the row has the median of each. */
enum figure {
    RATE,
    COMPUTE,
    DATA,
    WAIT,
    LEAST_WAIT,
    WORKER_CORES,
    SERVER_CORES,
    BUSIEST_SERVER_CORES,
    HOST_BUSY,
    FIGURE_COUNT
};

static const double full_host = 0.85;

struct tally {
    double *step_ms; /* of all runs */
    size_t step_count;
    double task_bytes, server_bytes;
};

/* Sums each field over a task's timed tickets, and returns their duration. */
static double sum_tickets(const struct train_run *run, const json_t *record, double *sums,
                          struct tally *tally) {
    const json_t *tickets = json_object_get(record, "tickets");
    double total_us = 0;
    for (size_t i = 0; i < json_array_size(tickets); i++) {
        const json_t *ticket = json_array_get(tickets, i);
        double number = mn_ticket_field(ticket, MN_TICKET_NUMBER), us = 0;
        if (number < (double)run->first_ticket || number >= (double)run->end_ticket) continue;
        for (int field = 0; field < MN_TICKET_FIELD_COUNT; field++)
            sums[field] += mn_ticket_field(ticket, field);
        for (int field = MN_TICKET_DATA; field <= MN_TICKET_WAIT; field++)
            us += mn_ticket_field(ticket, field);
        MN_APPEND(tally->step_ms, tally->step_count, us / 1000);
        total_us += us;
    }
    return total_us;
}

static int measure_run(const struct train_run *run, double *figures, struct tally *tally,
                       struct mn_error *err) {
    size_t earlier_count = tally->step_count, tasks = 0;
    figures[LEAST_WAIT] = 1;
    for (size_t i = 0; i < json_array_size(run->records); i++) {
        const json_t *record = json_array_get(run->records, i);
        double sums[MN_TICKET_FIELD_COUNT] = {0}, us = sum_tickets(run, record, sums, tally);
        tally->task_bytes = fmax(tally->task_bytes, mn_row_get(record, "peak_bytes"));
        if (us <= 0) continue;
        double wait = (sums[MN_TICKET_PUSH] + sums[MN_TICKET_WAIT]) / us;
        figures[RATE] += sums[MN_TICKET_SAMPLES] / us * 1e6;
        figures[COMPUTE] += sums[MN_TICKET_COMPUTE] / us;
        figures[DATA] += sums[MN_TICKET_DATA] / us;
        figures[WAIT] += wait;
        figures[LEAST_WAIT] = fmin(figures[LEAST_WAIT], wait);
        figures[WORKER_CORES] += sums[MN_TICKET_CPU] / us;
        tasks++;
    }
    uint64_t applied = run->end_ticket - run->first_ticket;
    size_t computed = tally->step_count - earlier_count;
    if (computed < applied || tasks == 0)
        return mn_fail(err, MN_ECLUSTER,
                       "the tasks' records have %zu of the %" PRIu64
                       " timed steps; did a worker die?",
                       computed, applied);
    /* A ticket that was computed twice counts once. */
    figures[RATE] *= (double)applied / (double)computed;
    for (int figure = COMPUTE; figure <= WAIT; figure++) figures[figure] /= (double)tasks;
    figures[SERVER_CORES] = run->load.cores;
    figures[BUSIEST_SERVER_CORES] = run->load.busiest_cores;
    figures[HOST_BUSY] = run->load.host_busy;
    tally->server_bytes = fmax(tally->server_bytes, run->load.peak_bytes);
    return MN_OK;
}

static json_t *make_row(const struct train_run *run, double (*figures)[FIGURE_COUNT], size_t count,
                        bool is_local, struct tally *tally) {
    json_t *row = json_pack("{sI sI so sO?}", "workers", (json_int_t)run->workers, "servers",
                            (json_int_t)run->servers, "threads",
                            run->threads ? json_integer(run->threads) : json_null(), "device",
                            json_object_get(json_array_get(run->records, 0), "device"));
    double medians[FIGURE_COUNT], *values = mn_alloc(count, sizeof *values);
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        for (size_t i = 0; i < count; i++) values[i] = figures[i][figure];
        medians[figure] = mn_percentile(values, count, 0.5);
        if (figure == RATE) mn_row_set_spread(row, "samples_per_second", values, count);
    }
    free(values);
    mn_row_set(row, "p50_ms", mn_percentile(tally->step_ms, tally->step_count, 0.5));
    mn_row_set(row, "p99_ms", mn_percentile(tally->step_ms, tally->step_count, 0.99));
    mn_row_set(row, "compute_ratio", medians[COMPUTE]);
    mn_row_set(row, "data_ratio", medians[DATA]);
    mn_row_set(row, "wait_ratio", medians[WAIT]);
    mn_row_set(row, "worker_cores", medians[WORKER_CORES]);
    mn_row_set(row, "server_cores", medians[SERVER_CORES]);
    json_object_set_new(row, "task_peak_bytes", json_integer((json_int_t)tally->task_bytes));
    json_object_set_new(row, "server_peak_bytes", json_integer((json_int_t)tally->server_bytes));
    double cores = medians[WORKER_CORES] + medians[SERVER_CORES];
    double busy = fmax(medians[HOST_BUSY], cores / mn_core_count());
    /* In sync mode all but the slowest task also wait for that one. */
    struct mn_job_profile profile = {run->workers,
                                     run->servers,
                                     medians[DATA],
                                     medians[run->is_sync ? LEAST_WAIT : WAIT],
                                     medians[WORKER_CORES],
                                     medians[SERVER_CORES],
                                     medians[BUSIEST_SERVER_CORES],
                                     is_local && busy >= full_host,
                                     is_local && run->allows_shared_memory};
    json_object_set_new(row, "limit", json_string(mn_limit_names[mn_job_limit(&profile)]));
    json_object_set_new(row, "servers_needed", json_integer(mn_servers_needed(&profile)));
    return row;
}

/* Adds a row for several runs of one shape. It fails if their records do not cover the timed
 * tickets. */
static int train_bench_analyse(const struct train_run *runs, size_t count, bool is_local,
                               json_t *rows, struct mn_error *err) {
    double(*figures)[FIGURE_COUNT] = mn_alloc(count, sizeof *figures);
    struct tally tally = {0};
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < count; i++)
        code = measure_run(&runs[i], figures[i], &tally, err);
    if (code == MN_OK)
        json_array_append_new(rows, make_row(runs, figures, count, is_local, &tally));
    free(tally.step_ms);
    free(figures);
    return code;
}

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

static void gather_words(struct train_bench *bench, const struct options *options) {
    struct mn_words *words = &bench->words;
    for (size_t i = 0; i < MN_COUNT(handed_on); i++)
        mn_words_add_flag(words, handed_on[i], options->values[i]);
    for (size_t i = 0; i < options->overrides.count; i++)
        mn_words_add_flag(words, "--set", options->overrides.items[i]);
    if (options->shuffle) mn_words_add(words, "--shuffle");
    if (!bench->cluster_path) mn_words_add_flag(words, "--output", bench->folder);
}

/* With `runs_it` false, this only checks the flags. */
static int time_run(const struct train_bench *bench, struct train_run *run, bool runs_it,
                    struct mn_error *err) {
    static const char *const endless[] = {"--max-iter=2000000000", NULL};
    struct bench_job job;
    int code = train_bench_parse(bench, run, endless, &job, err);
    if (code == MN_OK && runs_it) code = train_bench_run(bench, &job.flags, true, run, err);
    mn_train_flags_release(&job.flags);
    return code;
}

/* For each shape its repeats, and then the run that is traced. */
struct plan {
    struct train_run *runs;
    size_t shapes, repeats;
};

static struct train_run *run_of(const struct plan *plan, size_t shape, size_t repeat) {
    return &plan->runs[shape * (plan->repeats + 1) + repeat];
}

static int make_plan(const struct options *options, struct plan *plan, struct mn_error *err) {
    struct mn_sweep workers = {"workers", options->workers, .min = 1, .max = MN_MAX_WORKERS};
    struct mn_sweep servers = {"servers", options->servers, .min = 1, .max = MN_MAX_SERVERS};
    MN_TRY(mn_sweep_parse(&workers, err));
    MN_TRY(mn_sweep_parse(&servers, err));
    plan->shapes = workers.count * servers.count;
    plan->repeats = (size_t)options->repeats;
    plan->runs = mn_alloc(plan->shapes * (plan->repeats + 1), sizeof *plan->runs);
    for (size_t shape = 0; shape < plan->shapes; shape++)
        for (size_t repeat = 0; repeat <= plan->repeats; repeat++)
            *run_of(plan, shape, repeat) = (struct train_run){
                workers.values[shape % workers.count], servers.values[shape / workers.count],
                .wants_timeline = repeat == plan->repeats, .records = json_array()};
    return MN_OK;
}

/* Shapes take turns, so that a change in the machine's speed falls on all alike. */
static int measure(const struct train_bench *bench, const struct plan *plan, json_t *rows,
                   bool *was_checked, struct mn_error *err) {
    struct train_run largest = {0};
    for (size_t shape = 0; shape < plan->shapes; shape++) {
        struct train_run *run = run_of(plan, shape, 0);
        MN_TRY(time_run(bench, run, false, err));
        largest.workers = MN_MAX(largest.workers, run->workers);
        largest.servers = MN_MAX(largest.servers, run->servers);
    }
    mn_log("Checking a first update against one computed here");
    MN_TRY(train_bench_rehearse(bench, largest, was_checked, err));
    if (!*was_checked) mn_log("Skipped: the net's data is not on this machine");
    for (size_t repeat = 0; repeat < plan->repeats; repeat++)
        for (size_t shape = 0; shape < plan->shapes; shape++) {
            struct train_run *run = run_of(plan, shape, repeat);
            mn_log("Timing --workers %" PRId64 " --servers %" PRId64 " (%zu of %zu)", run->workers,
                   run->servers, repeat + 1, plan->repeats);
            MN_TRY(time_run(bench, run, true, err));
        }
    for (size_t shape = 0; shape < plan->shapes; shape++)
        MN_TRY(train_bench_analyse(run_of(plan, shape, 0), plan->repeats, !bench->cluster_path,
                                   rows, err));
    return MN_OK;
}

/* In runs of its own, since timing each op slows a GPU. */
static int trace(struct train_bench bench, const struct plan *plan, const char *path,
                 struct mn_error *err) {
    enum { TRACED_MS = 300 };
    bench.duration_ms = MN_MIN(bench.duration_ms, TRACED_MS);
    json_t *records = json_array();
    int code = MN_OK;
    for (size_t shape = 0; code == MN_OK && shape < plan->shapes; shape++) {
        struct train_run *run = run_of(plan, shape, plan->repeats);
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
        json_t *report = json_copy(mn_row_best(rows, "samples_per_second"));
        json_object_set_new(report, "verified", json_boolean(was_checked));
        json_object_set(report, "results", rows);
        mn_print_json(report);
        return;
    }
    mn_report_table(rows, columns);
    advise(mn_row_best(rows, "samples_per_second"));
}

static int run(struct train_bench *bench, const struct options *options, struct mn_error *err) {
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

static int run_in_folder(struct train_bench *bench, struct options *options, struct mn_error *err) {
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

static const char fields[] =
    "    results: a row for each combination. The fastest one's fields are at the top too.\n"
    "    workers, servers, threads, device: the combination.\n"
    "    verified: whether a sync step's losses matched ones computed here. With --cluster\n"
    "      that needs the data on this machine too.\n"
    "    samples_per_second: the median of the runs, with a _min and a _max.\n"
    "    p50_ms, p99_ms: a step, with its wait for fresh weights.\n"
    "    compute_ratio, data_ratio, wait_ratio: parts of a task's time. Pushes are waiting.\n"
    "    worker_cores, server_cores: kept busy by all tasks, and by all servers.\n"
    "    task_peak_bytes, server_peak_bytes: of the largest. With --cluster, other jobs\n"
    "      count in a server's figures.\n"
    "    servers_needed: for the workers not to wait, if each server has a core and a link\n"
    "      of its own, and is 70% busy at most.\n"
    "    limit: `data` if tasks wait for batches a fifth of the time, and no less than for\n"
    "      weights. `compute` if they wait for weights under a fifth of the time, or fill\n"
    "      a local cluster's cores. `servers` if the busiest one's load explains half the\n"
    "      wait, or no network is used. Otherwise `network`.\n";

int mn_bench_train(int argc, char **argv, struct mn_error *err) {
    struct options options = {.workers = "1", .servers = "1", .repeats = 3};
    struct train_bench bench = {0};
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
        .about = "Times training with each number of workers and servers, and says what limits it\n"
                 "and how many servers it needs.",
        .fields = fields,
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

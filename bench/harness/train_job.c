/* Runs one of the training benchmark's jobs, and brings its tasks' records. */
#include <inttypes.h>
#include <stdlib.h>

#include "bench/harness/train.h"
#include "cli/jobs/fetch.h"
#include "cli/local/trace.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/trainer/recorder.h"

enum {
    LOOK_MS = 50,
    NODE_TIMEOUT_S = 10, /* as for `train` */
    FETCH_MS = 60000,
    /* For each worker. The first tickets touch fresh memory, here and on the servers. */
    WARM_UP_TICKETS = 3,
    LEAST_TICKETS = 3,
    /* Status and servers' readings are up to a second old. */
    REMOTE_WARM_UP_MS = 1000,
};

int mn_train_bench_parse(const struct mn_train_bench *bench, const struct mn_train_run *run,
                         const char *const *more, struct mn_bench_job *job, struct mn_error *err) {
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

static int await_tickets(struct mn_bench_site *site, const struct mn_train_run *run,
                         uint64_t each_worker, int64_t duration_ms, uint64_t *ticket,
                         struct mn_error *err) {
    uint64_t goal = *ticket + each_worker * (uint64_t)run->workers;
    int64_t end_ms = mn_now_ms() + duration_ms;
    do {
        const Mn__JobStatus *status;
        MN_TRY(mn_bench_site_look(site, LOOK_MS, &status, err));
        if (mn_job_has_ended(status))
            return mn_fail(err, MN_ECLUSTER, "job %" PRIu64 " was stopped early", status->id);
        *ticket = status->iteration * (run->is_sync ? (uint64_t)run->workers : 1);
    } while (*ticket < goal || mn_now_ms() < end_ms);
    return MN_OK;
}

static int time_job(const struct mn_train_bench *bench, struct mn_bench_site *site,
                    struct mn_train_run *run, struct mn_error *err) {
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

static int fetch_records(const struct mn_train_bench *bench, uint64_t job, struct mn_error *err) {
    struct mn_artifact_client *line;
    MN_TRY(mn_dial_artifacts(bench->cluster_path, FETCH_MS, &line, err));
    struct mn_fetch fetch = {job, bench->folder, .is_quiet = true};
    int code = mn_fetch_outputs(line, &fetch, err);
    mn_artifacts_hang_up(line);
    return code;
}

static int follow(const struct mn_train_bench *bench, struct mn_bench_site *site, Mn__JobSpec spec,
                  bool is_timed, struct mn_train_run *run, struct mn_error *err) {
    char *variable = run->wants_timeline ? MN_RECORD_VARIABLE "=benchmark,timeline"
                                         : MN_RECORD_VARIABLE "=benchmark";
    spec.name = "bench train";
    spec.variables = &variable;
    spec.n_variables = 1;
    spec.min_workers = spec.workers;
    spec.min_servers = spec.servers;
    MN_TRY(mn_bench_site_submit(site, &spec, err));
    const Mn__JobStatus *status;
    if (is_timed) {
        MN_TRY(time_job(bench, site, run, err));
        MN_TRY(mn_bench_site_finish(site, &status, err));
    } else {
        do MN_TRY(mn_bench_site_look(site, LOOK_MS, &status, err));
        while (!mn_job_has_ended(status));
    }
    if (bench->cluster_path) MN_TRY(fetch_records(bench, status->id, err));
    return mn_records_take(bench->folder, run->records, err);
}

static int pack(const struct mn_train_bench *bench, struct mn_train_flags *flags,
                struct mn_bench_site *site, struct mn_job_files **job_files,
                struct mn_train_job *job, struct mn_error *err) {
    MN_TRY(mn_job_files_new(NULL, job_files, err));
    MN_TRY(mn_job_files_add_flags(*job_files, &bench->job_files_flags, NULL, true, err));
    MN_TRY(mn_train_job_pack(flags, *job_files, job, err));
    job->spec.job_files = mn_job_files_message(*job_files);
    return mn_job_files_ship(*job_files, mn_bench_site_remote(site), err);
}

int mn_train_bench_run(const struct mn_train_bench *bench, struct mn_train_flags *flags,
                       bool is_timed, struct mn_train_run *run, struct mn_error *err) {
    run->is_sync = flags->training.is_sync;
    run->allows_shared_memory = flags->job.allow_shared_memory;
    run->threads = bench->cluster_path ? flags->threads : flags->training.device.threads;
    struct mn_local_cluster_config local = {.servers = flags->job.servers,
                                            .workers = 1,
                                            .slots = flags->job.workers,
                                            .timeout_s = NODE_TIMEOUT_S};
    struct mn_bench_site *site = NULL;
    struct mn_job_files *job_files = NULL;
    struct mn_train_job job = {0};
    int code = bench->cluster_path ? MN_OK : mn_train_job_prepare(flags, &job, err);
    if (code == MN_OK)
        code = mn_bench_site_open(bench->cluster_path, &local, bench->signals, &site, err);
    if (code == MN_OK && bench->cluster_path)
        code = pack(bench, flags, site, &job_files, &job, err);
    if (code == MN_OK) code = follow(bench, site, job.spec, is_timed, run, err);
    mn_bench_site_close(site);
    mn_train_job_release(&job);
    if (job_files) mn_job_files_free(job_files);
    return code;
}

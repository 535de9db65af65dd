/* Checks the job here, where a mistake is cheap, then runs it on a local cluster. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/process.h"
#include "cli/commands.h"
#include "cli/follow.h"
#include "cli/train_flags.h"
#include "worker/trainer/summary.h"

/* What is left to know of the job once its files are closed. */
struct checked_job {
    uint64_t first_iteration, end_iteration;
    char *summary_path;
};

static int check_job(const struct mn_training_options *options, struct checked_job *job,
                     struct mn_error *err) {
    struct mn_training *training;
    MN_TRY(mn_training_open(options, &training, err));
    char *report;
    int code = mn_training_check(training, &report, err);
    if (code == MN_OK && options->snapshot_path)
        mn_log("Resuming at iteration %" PRId64 " from %s", training->origin.iteration,
               options->snapshot_path);
    else if (code == MN_OK && report)
        mn_log("%s", report);
    *job = (struct checked_job){(uint64_t)training->origin.iteration,
                                (uint64_t)training->settings->max_iter,
                                mn_training_summary_path(training)};
    free(report);
    mn_training_free(training);
    return code;
}

static int run_job(const struct mn_train_flags *flags, const Mn__JobSpec *spec,
                   const struct checked_job *job, struct mn_error *err) {
    /* An OpenMP thread that spins between steps takes the core that a server needs just then. */
    bool is_crowded = (int)spec->workers * flags->training.device.threads > mn_core_count();
    const char *spin[] = {is_crowded ? "GOMP_SPINCOUNT=100" : "GOMP_SPINCOUNT=10000", NULL};
    bool is_users_choice = getenv("GOMP_SPINCOUNT") || getenv("OMP_WAIT_POLICY");
    struct mn_local_cluster_config cluster = {spec->servers, spec->workers,
                                              is_users_choice ? NULL : spin};

    struct mn_follow_config follow = {NULL, spec, job->first_iteration, job->end_iteration, -1};
    MN_TRY(mn_signals_open(true, &follow.signals, err));
    int code = mn_local_cluster_start(&cluster, &follow.local, err);
    if (code == MN_OK) code = mn_follow_job(&follow, err);
    mn_local_cluster_stop(follow.local);
    close(follow.signals);
    return code;
}

static int train(int argc, char **argv, struct mn_train_flags *flags, struct mn_error *err) {
    /* Drawn once, here, because all tasks must agree on it. */
    uint32_t seed;
    if (getrandom(&seed, sizeof seed, 0) < 0) return mn_fail_errno(err, "cannot draw a seed");
    flags->training.default_seed = seed;
    char seed_flag[32];
    snprintf(seed_flag, sizeof seed_flag, "--default-seed=%" PRIu32, seed);

    struct mn_words command = {0};
    mn_words_add(&command, "trainer");
    mn_words_add(&command, seed_flag);
    for (int i = 0; i < argc; i++) mn_words_add(&command, argv[i]);
    Mn__JobSpec spec = flags->job;
    spec.name = (char *)mn_path_name(flags->training.solver_path);
    spec.n_command = command.count;
    spec.command = (char **)command.items;

    struct checked_job job = {0};
    int code = check_job(&flags->training, &job, err);
    if (code == MN_OK) code = run_job(flags, &spec, &job, err);
    if (code == MN_OK) code = mn_summary_print(job.summary_path, stdout, err);
    free(job.summary_path);
    free(command.items);
    return code;
}

int mn_command_train(int argc, char **argv, struct mn_error *err) {
    struct mn_train_flags flags;
    int code = mn_train_flags_parse(argc, argv, &flags, err);
    if (code == MN_OK) code = train(argc, argv, &flags, err);
    mn_train_flags_release(&flags);
    return code;
}

#include "cli/train_job.h"

#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"

static int check(const struct mn_training_options *options, struct mn_train_job *job,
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
    job->summary_path = mn_training_summary_path(training);
    free(report);
    mn_training_free(training);
    return code;
}

int mn_train_job_prepare(struct mn_train_flags *flags, struct mn_train_job *job,
                         struct mn_error *err) {
    *job = (struct mn_train_job){.spec = flags->job, .folder = getcwd(NULL, 0)};
    if (!job->folder) return mn_fail_errno(err, "cannot find the working directory");
    /* Drawn once, here, because all tasks must agree on it. */
    uint32_t seed;
    if (getrandom(&seed, sizeof seed, 0) < 0) return mn_fail_errno(err, "cannot draw a seed");
    flags->training.default_seed = seed;
    snprintf(job->seed_flag, sizeof job->seed_flag, "--default-seed=%" PRIu32, seed);

    mn_words_add(&job->command, "trainer");
    mn_words_add(&job->command, job->seed_flag);
    for (size_t i = 0; i < flags->words.count; i++)
        mn_words_add(&job->command, flags->words.items[i]);
    const struct passwd *user = getpwuid(getuid());
    job->spec.name = (char *)mn_path_name(flags->training.solver_path);
    job->spec.user = user ? user->pw_name : "";
    job->spec.folder = job->folder;
    job->spec.n_command = job->command.count;
    job->spec.command = (char **)job->command.items;
    return check(&flags->training, job, err);
}

void mn_train_job_release(struct mn_train_job *job) {
    free(job->summary_path);
    free(job->command.items);
    free(job->folder);
}

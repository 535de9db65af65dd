#include "cli/caffe/train_job.h"

#include <inttypes.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "lib/storage/store.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/net_files.h"

static int check(struct mn_net_training *training, struct mn_error *err) {
    char *report;
    MN_TRY(mn_net_training_check(training, &report, err));
    const char *state_path = training->options->snapshot_path;
    char *shown = state_path ? mn_redact(state_path) : NULL;
    if (shown)
        mn_log("Resuming at iteration %" PRId64 " from %s", training->origin.iteration, shown);
    else if (report)
        mn_log("%s", report);
    free(shown);
    free(report);
    return MN_OK;
}

static int describe(struct mn_train_flags *flags, struct mn_train_job *job, struct mn_error *err) {
    *job = (struct mn_train_job){.spec = flags->job, .folder = getcwd(NULL, 0)};
    if (!job->folder) return mn_fail_errno(err, "cannot find the working directory");
    /* Drawn once, here, because all tasks must agree on it. */
    uint32_t seed;
    if (getrandom(&seed, sizeof seed, 0) < 0) return mn_fail_errno(err, "cannot draw a seed");
    flags->training.default_seed = seed;

    mn_words_add(&job->command, "trainer");
    mn_words_format(&job->command, "--default-seed=%" PRIu32, seed);
    for (size_t i = 0; i < flags->words.count; i++)
        mn_words_add(&job->command, flags->words.items[i]);
    const struct passwd *user = getpwuid(getuid());
    job->spec.name = (char *)mn_path_name(flags->training.solver_path);
    job->spec.user = user ? user->pw_name : "";
    job->spec.folder = job->folder;
    job->spec.n_command = job->command.count;
    job->spec.command = (char **)job->command.items;
    return MN_OK;
}

int mn_train_job_prepare(struct mn_train_flags *flags, struct mn_train_job *job,
                         struct mn_error *err) {
    MN_TRY(describe(flags, job, err));
    struct mn_net_training *training;
    MN_TRY(mn_net_training_open(&flags->training, &training, err));
    int code = check(training, err);
    if (code == MN_OK) code = mn_store_check_writable(training->destination, err);
    job->summary_path = training->spool ? mn_url_join(training->destination, "summary.json")
                                        : mn_net_training_summary_path(training);
    mn_net_training_free(training);
    return code;
}

static int check_with_data(struct mn_net_training_options options, char **model_path,
                           struct mn_error *err) {
    if (!mn_path_is_here(options.weights_paths)) options.weights_paths = NULL;
    if (!mn_path_is_here(options.snapshot_path)) options.snapshot_path = NULL;
    /* The solver's own weights are among the options by now, if they count and are here. */
    struct mn_words overrides = {0};
    for (size_t i = 0; i < options.override_count; i++)
        mn_words_add(&overrides, options.overrides[i]);
    mn_words_add(&overrides, "weights=");
    options.overrides = overrides.items;
    options.override_count = overrides.count;
    struct mn_net_training *training;
    int code = mn_net_training_open(&options, &training, err);
    if (code == MN_OK && options.snapshot_path)
        *model_path = mn_copy_text(training->first_weights_paths);
    if (code == MN_OK) code = check(training, err);
    mn_net_training_free(training);
    free(overrides.items);
    return code;
}

static int pack_nets(struct mn_net_training_options *options, struct mn_train_job *job,
                     struct mn_job_files *job_files, char **model_path, struct mn_error *err) {
    struct mn_solver_spec *solver;
    MN_TRY(mn_solver_spec_read(options->solver_path, options->overrides, options->override_count,
                               &solver, err));
    if (!options->weights_paths && !options->snapshot_path &&
        mn_path_is_here(mn_solver_spec_weights(solver)))
        options->weights_paths = job->solver_weights = mn_copy_text(mn_solver_spec_weights(solver));
    size_t count = 1 + mn_solver_spec_test_net_count(solver), at_hand = 0;
    while (at_hand < count && mn_net_is_at_hand(mn_solver_spec_net(solver, at_hand))) at_hand++;
    int code = at_hand == count ? check_with_data(*options, model_path, err) : MN_OK;
    for (size_t i = 0; code == MN_OK && i < count; i++) {
        code = mn_net_check_outline(mn_solver_spec_net(solver, i), err);
        if (code == MN_OK)
            code = mn_job_files_add_net(job_files, mn_solver_spec_net(solver, i), err);
    }
    mn_solver_spec_free(solver);
    return code;
}

static int check_kind(const char *path, enum mn_file_kind wanted, struct mn_error *err) {
    enum mn_file_kind kind = mn_path_is_here(path) ? mn_file_kind_of(path) : wanted;
    if (kind == wanted || kind == MN_FILE_HDF5 || kind == MN_FILE_UNKNOWN) return MN_OK;
    mn_error_set(err, MN_EINVAL, "%s is another kind of file than that flag takes", path);
    return mn_file_kind_explain(path, wanted, err);
}

/* Without the net's shapes a .solverstate cannot be read, so its model is taken to be the one that
 * was written with it. */
static char *guess_model(const char *state_path) {
    const char *name = mn_path_name(state_path), *kind = strstr(name, ".solverstate");
    char *path = kind ? mn_format("%.*s.caffemodel%s", (int)(kind - state_path), state_path,
                                  kind + strlen(".solverstate"))
                      : NULL;
    if (!path || access(path, F_OK) == 0) return path;
    free(path);
    return NULL;
}

static int pack_file(struct mn_train_job *job, struct mn_job_files *job_files, const char *flag,
                     const char *path, struct mn_error *err) {
    if (!path) return MN_OK;
    const char *task_path;
    MN_TRY(strcmp(flag, "--weights") == 0
               ? mn_job_files_add_weights(job_files, path, &task_path, err)
               : mn_job_files_add_file(job_files, path, &task_path, err));
    if (strcmp(task_path, path) == 0) return MN_OK;
    mn_words_add_flag(&job->command, flag, task_path);
    job->spec.n_command = job->command.count;
    job->spec.command = (char **)job->command.items;
    return MN_OK;
}

int mn_train_job_pack(struct mn_train_flags *flags, struct mn_job_files *job_files,
                      struct mn_train_job *job, struct mn_error *err) {
    MN_TRY(describe(flags, job, err));
    struct mn_net_training_options *options = &flags->training;
    MN_TRY(check_kind(options->weights_paths, MN_FILE_MODEL, err));
    MN_TRY(check_kind(options->snapshot_path, MN_FILE_STATE, err));
    char *model_path = NULL;
    int code = mn_job_files_is_task_path(options->solver_path)
                   ? MN_OK
                   : pack_nets(options, job, job_files, &model_path, err);
    if (!model_path && mn_path_is_here(options->snapshot_path))
        model_path = guess_model(options->snapshot_path);
    if (code == MN_OK && model_path)
        code = mn_job_files_add_file(job_files, model_path, &(const char *){NULL}, err);
    free(model_path);
    MN_TRY(code);
    MN_TRY(pack_file(job, job_files, "--solver", options->solver_path, err));
    MN_TRY(pack_file(job, job_files, "--weights", options->weights_paths, err));
    return pack_file(job, job_files, "--snapshot", options->snapshot_path, err);
}

void mn_train_job_release(struct mn_train_job *job) {
    free(job->summary_path);
    free(job->solver_weights);
    mn_words_release(&job->command);
    free(job->folder);
}

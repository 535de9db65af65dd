#include "worker/engine/trainer/training.h"

#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/model_file.h"
#include "worker/engine/caffe/net_files.h"
#include "worker/engine/trainer/tables.h"
#include "worker/runner/isolation/view.h"

static enum monsoon_method method_of(const struct mn_solver_spec *solver) {
    switch (mn_solver_spec_method(solver)) {
    case CAFFE__SOLVER_PARAMETER__SOLVER_TYPE__NESTEROV: return MONSOON_CAFFE_NESTEROV;
    case CAFFE__SOLVER_PARAMETER__SOLVER_TYPE__ADAGRAD: return MONSOON_CAFFE_ADAGRAD;
    case CAFFE__SOLVER_PARAMETER__SOLVER_TYPE__RMSPROP: return MONSOON_CAFFE_RMSPROP;
    case CAFFE__SOLVER_PARAMETER__SOLVER_TYPE__ADADELTA: return MONSOON_CAFFE_ADADELTA;
    case CAFFE__SOLVER_PARAMETER__SOLVER_TYPE__ADAM: return MONSOON_CAFFE_ADAM;
    default: return MONSOON_CAFFE_SGD;
    }
}

static int name_outputs(struct mn_net_training *training, struct mn_error *err) {
    const struct mn_net_training_options *options = training->options;
    const char *prefix =
        training->settings->snapshot_prefix ? training->settings->snapshot_prefix : "";
    training->destination =
        options->output_folder ? mn_copy_text(options->output_folder) : mn_path_folder(prefix);
    if (mn_url_is_remote(training->destination))
        MN_TRY(mn_spool_new(training->destination, &training->spool, err));
    training->output_folder = training->spool ? mn_copy_text(mn_spool_folder(training->spool))
                                              : mn_url_local_path(training->destination);
    char *folder = training->output_folder;
    for (size_t end = strlen(folder); end > 1 && folder[end - 1] == '/';) folder[--end] = '\0';

    const char *name = mn_path_name(prefix);
    size_t length = strlen(name);
    if (length == 0) {
        name = mn_path_name(options->solver_path);
        const char *dot = strrchr(name, '.');
        length = dot && dot != name ? (size_t)(dot - name) : strlen(name);
    }
    training->snapshot_stem = strcmp(folder, ".") == 0
                                  ? mn_format("%.*s", (int)length, name)
                                  : mn_format("%s/%.*s", folder, (int)length, name);
    return MN_OK;
}

static int plan_nets(struct mn_net_training *training, struct mn_error *err) {
    const struct mn_net_spec *spec = mn_solver_spec_train_net(training->solver);
    struct mn_net_config config = {.seed = training->seed,
                                   .shuffle = training->options->shuffle,
                                   .backward = true,
                                   .tables = training->options->tables,
                                   .table_count = training->options->table_count};
    MN_TRY(mn_net_plan(spec, &config, &training->net, err));
    training->params = mn_net_params(training->net);
    if (training->params->param_count == 0)
        return mn_fail(err, MN_EINVAL, "%s: no layer of the TRAIN net has weights to learn",
                       mn_net_spec_path(spec));

    MN_TRY(mn_tables_check(training, err));

    training->test_net_count = mn_solver_spec_test_net_count(training->solver);
    training->test_nets = mn_alloc(training->test_net_count, sizeof *training->test_nets);
    for (size_t i = 0; i < training->test_net_count; i++)
        MN_TRY(mn_tester_plan(mn_solver_spec_test_net(training->solver, i), training->seed,
                              training->params, &training->test_nets[i], err));
    return MN_OK;
}

static int find_origin(struct mn_net_training *training, struct mn_error *err) {
    const char *path = training->options->snapshot_path;
    if (!path) {
        const char *given = training->options->weights_paths;
        training->first_weights_paths =
            mn_copy_text(given ? given : mn_solver_spec_weights(training->solver));
        return MN_OK;
    }
    struct mn_solver_state state = {0};
    MN_TRY(mn_solver_state_load(path, training->params, monsoon_state_count(training->method), NULL,
                                &state, err));
    training->first_weights_paths = state.model_path;
    training->origin = (struct mn_schedule_origin){state.iteration, state.current_step};
    if (state.iteration <= training->settings->max_iter) return MN_OK;
    char *shown = mn_redact(path);
    mn_error_set(err, MN_EINVAL,
                 "%s is at iteration %" PRId64 ", past max_iter %d; raise that with --max-iter",
                 shown, state.iteration, training->settings->max_iter);
    free(shown);
    return MN_EINVAL;
}

static int read_all(struct mn_net_training *training, struct mn_error *err) {
    const struct mn_net_training_options *options = training->options;
    MN_TRY(mn_solver_spec_read(options->solver_path, options->overrides, options->override_count,
                               &training->solver, err));
    training->settings = mn_solver_spec_settings(training->solver);
    training->method = method_of(training->solver);
    int64_t seed = training->settings->random_seed;
    training->seed = seed >= 0 ? (uint64_t)seed : options->default_seed;
    MN_TRY(name_outputs(training, err));
    size_t net_count = 1 + mn_solver_spec_test_net_count(training->solver);
    for (size_t i = 0; mn_task_is_entered() && i < net_count; i++)
        MN_TRY(mn_net_check_reach(mn_solver_spec_net(training->solver, i), err));
    MN_TRY(plan_nets(training, err));
    return find_origin(training, err);
}

int mn_net_training_open(const struct mn_net_training_options *options,
                         struct mn_net_training **out, struct mn_error *err) {
    struct mn_net_training *training = mn_alloc(1, sizeof *training);
    training->options = options;
    int code = read_all(training, err);
    if (code != MN_OK) mn_net_training_free(training);
    *out = code == MN_OK ? training : NULL;
    return code;
}

void mn_net_training_free(struct mn_net_training *training) {
    if (!training) return;
    for (size_t i = 0; i < training->test_net_count; i++)
        mn_tester_release(&training->test_nets[i]);
    free(training->test_nets);
    mn_net_free(training->net);
    mn_solver_spec_free(training->solver);
    free(training->first_weights_paths);
    mn_spool_free(training->spool);
    free(training->destination);
    free(training->output_folder);
    free(training->snapshot_stem);
    free(training);
}

int mn_net_training_check(struct mn_net_training *training, char **report, struct mn_error *err) {
    *report = NULL;
    MN_TRY(mn_model_check_size(training->params, monsoon_state_count(training->method), err));
    MN_TRY(mn_net_check_data(training->net, err));
    for (size_t i = 0; i < training->test_net_count; i++)
        MN_TRY(mn_net_check_data(training->test_nets[i].net, err));
    if (training->first_weights_paths)
        MN_TRY(mn_model_survey(training->first_weights_paths, training->params, report, err));
    return MN_OK;
}

int mn_net_training_deliver(struct mn_net_training *training, struct mn_error *err) {
    if (!training->spool) return mn_task_deliver(err);
    MN_TRY(mn_spool_send(training->spool, err));
    /* A long job's snapshots would fill the temporary folder. */
    char *pattern = mn_format("%s/*_iter_*", training->output_folder);
    glob_t sent = {0};
    glob(pattern, 0, NULL, &sent);
    for (size_t i = 0; i < sent.gl_pathc; i++) unlink(sent.gl_pathv[i]);
    globfree(&sent);
    free(pattern);
    return MN_OK;
}

char *mn_net_training_show_output(const struct mn_net_training *training, const char *path) {
    return training->spool && path ? mn_spool_show(training->spool, path) : mn_copy_text(path);
}

char *mn_net_training_summary_path(const struct mn_net_training *training) {
    if (strcmp(training->output_folder, ".") == 0) return mn_format("summary.json");
    return mn_format("%s/summary.json", training->output_folder);
}

enum monsoon_rule mn_net_training_rule(const struct mn_net_training *training,
                                       const struct mn_param *param) {
    if (param->is_table) return MONSOON_FROZEN;
    if (param->is_statistic) return MONSOON_RUNNING;
    if (param->lr_mult != 0) return MONSOON_LEARNED;
    /* Caffe's adaptive solvers keep a history of a frozen blob's decay, which a snapshot shows. */
    bool is_adaptive =
        training->method != MONSOON_CAFFE_SGD && training->method != MONSOON_CAFFE_NESTEROV;
    bool decays = training->settings->weight_decay * param->decay_mult != 0;
    return is_adaptive && decays ? MONSOON_LEARNED : MONSOON_FROZEN;
}

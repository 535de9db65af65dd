/* A cut: the snapshot and the tests that fall on its iteration. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/model_file.h"
#include "worker/engine/trainer/summary.h"
#include "worker/engine/trainer/whole_model.h"
#include "worker/runner/isolation/view.h"

enum { SHOWN_VALUES = 10 };

/* Finite gradients can still overflow the weights, and after the last update nothing else looks. */
static int check_weights(const struct mn_trainer *trainer, uint64_t iteration,
                         struct mn_error *err) {
    const struct mn_param_table *table = trainer->training->params;
    for (size_t i = 0; i < table->param_count; i++) {
        if (table->params[i].is_table) continue;
        size_t count = mn_shape_count(&table->params[i].shape), finite = 0;
        for (size_t j = 0; j < count; j++) finite += isfinite(trainer->weights[i][j]) != 0;
        if (finite < count)
            return mn_fail(err, MN_EINVAL,
                           "training diverged by iteration %" PRIu64 ": the weights "
                           "of layer \"%s\" overflowed; try a lower learning rate",
                           iteration, table->params[i].layer);
    }
    return MN_OK;
}

static int write_snapshot(const struct mn_training *training, const struct mn_whole_model *model,
                          const struct mn_solver_state *state, const char *state_path,
                          struct mn_error *err) {
    /* The model goes first, so that no state file names a model that is missing. */
    MN_TRY(mn_model_save(state->model_path, training->params, model->weights, err));
    return mn_solver_state_save(state_path, training->params, monsoon_state_count(training->method),
                                model->history, state, err);
}

/* Leaves the last weights for the job's later steps, if it has any. */
static int hand_off(struct mn_trainer *trainer, struct mn_error *err) {
    if (!mn_task_handoff_folder()) return MN_OK;
    char *path = mn_format("%s/model.caffemodel", mn_task_handoff_folder());
    struct mn_whole_model model;
    int code = mn_whole_model_open(trainer, false, &model, err);
    if (code == MN_OK) code = mn_whole_model_read_tables(trainer, &model, err);
    if (code == MN_OK) code = mn_model_save(path, trainer->training->params, model.weights, err);
    mn_whole_model_release(trainer, &model);
    free(path);
    return code;
}

static int save_snapshot(struct mn_trainer *trainer, uint64_t iteration, char *model_path,
                         const char *state_path, struct mn_error *err) {
    const struct mn_training *training = trainer->training;
    mn_net_release_gradients(training->net); /* to make room for the state */
    MN_TRY(mn_trainer_check(trainer, monsoon_pull_state(trainer->session, MONSOON_FOREVER), err));
    struct mn_solver_state state = {
        (int64_t)iteration,
        mn_schedule_current_step(training->settings, training->origin, (int64_t)iteration),
        model_path};
    struct mn_whole_model model;
    int code = mn_whole_model_open(trainer, true, &model, err);
    if (code == MN_OK) code = mn_whole_model_read_tables(trainer, &model, err);
    if (code == MN_OK) code = write_snapshot(training, &model, &state, state_path, err);
    mn_whole_model_release(trainer, &model);
    if (code == MN_OK) code = mn_training_deliver(trainer->training, err);
    char *shown = mn_training_show_output(training, model_path);
    if (code == MN_OK) mn_trainer_note(trainer, "Snapshot %s", shown);
    if (code == MN_OK) monsoon_saved(trainer->session, shown);
    free(shown);
    return code;
}

static char *snapshot_path(const struct mn_training *training, uint64_t iteration,
                           const char *kind) {
    return mn_format("%s_iter_%" PRIu64 ".%s", training->snapshot_stem, iteration, kind);
}

/* No cut can come after a ticket that cannot be done. But no round ends without it either, so in
 * sync mode or with one worker, the servers hold exactly the iterations before it. */
int mn_trainer_keep_progress(struct mn_trainer *trainer, uint64_t iteration, struct mn_error *err) {
    const struct mn_training *training = trainer->training;
    if ((err->code != MN_EINVAL && err->code != MN_EIO) ||
        iteration <= (uint64_t)training->origin.iteration)
        return err->code;
    char *model_path = snapshot_path(training, iteration, "caffemodel");
    char *state_path = snapshot_path(training, iteration, "solverstate");
    char *shown = mn_training_show_output(training, state_path);
    struct mn_error why;
    if (check_weights(trainer, iteration, &why) == MN_OK &&
        save_snapshot(trainer, iteration, model_path, state_path, &why) == MN_OK)
        mn_error_set(err, err->code, "%s; once that is mended, resume with --snapshot %s",
                     err->text, shown);
    else
        mn_trainer_note(trainer, "No snapshot could be written: %s", why.text);
    free(shown);
    free(state_path);
    free(model_path);
    return err->code;
}

static void note_test(struct mn_trainer *trainer, uint64_t iteration, size_t net,
                      const struct mn_evaluation *evaluation) {
    char *line;
    size_t bytes;
    FILE *stream = open_memstream(&line, &bytes);
    if (!stream) return;
    fprintf(stream, "Iteration %" PRIu64 ": test", iteration);
    if (trainer->training->test_net_count > 1) fprintf(stream, " net %zu", net);
    for (size_t i = 0; i < evaluation->score_count; i++) {
        const struct mn_score *score = &evaluation->scores[i];
        fprintf(stream, "%s %s", i ? "," : "", score->name);
        for (size_t j = 0; j < MN_MIN(score->count, SHOWN_VALUES); j++)
            fprintf(stream, " %.5g", score->means[j]);
        if (score->count > SHOWN_VALUES) fputs(" ...", stream);
    }
    if (trainer->training->settings->test_compute_loss)
        fprintf(stream, "; total loss %.5g", evaluation->loss);
    fclose(stream);
    mn_trainer_note(trainer, "%s", line);
    free(line);
}

/* A score of a few values is charted as "name[0]", "name[1]" and so on; a longer one is not. */
static void chart_test(struct mn_trainer *trainer, size_t net,
                       const struct mn_evaluation *evaluation) {
    for (size_t i = 0; i < evaluation->score_count; i++) {
        const struct mn_score *score = &evaluation->scores[i];
        for (size_t j = 0; score->count <= SHOWN_VALUES && j < score->count; j++) {
            char prefix[32] = "", suffix[32] = "";
            if (net > 0) snprintf(prefix, sizeof prefix, "net%zu/", net);
            if (score->count > 1) snprintf(suffix, sizeof suffix, "[%zu]", j);
            char *name = mn_format("%s%s%s", prefix, score->name, suffix);
            monsoon_score(trainer->session, name, (float)score->means[j]);
            free(name);
        }
    }
}

static int run_tests(struct mn_trainer *trainer, uint64_t iteration, struct mn_evaluation *results,
                     struct mn_error *err) {
    const struct mn_training *training = trainer->training;
    const Caffe__SolverParameter *settings = training->settings;
    uint64_t interval = (uint64_t)settings->test_interval, earlier = 0;
    if (interval > 0 && iteration > 0)
        earlier = (iteration - 1) / interval + (settings->test_initialization != 0);
    for (size_t i = 0; i < training->test_net_count; i++) {
        MN_TRY(mn_tester_run(training->test_nets[i], earlier, (uint64_t)settings->test_iter[i],
                             &results[i], err));
        note_test(trainer, iteration, i, &results[i]);
        chart_test(trainer, i, &results[i]);
    }
    return MN_OK;
}

static bool falls_on(uint64_t iteration, int32_t period) {
    return period > 0 && iteration % (uint64_t)period == 0;
}

int mn_trainer_cut(struct mn_trainer *trainer, const struct monsoon_work *work,
                   struct mn_error *err) {
    const struct mn_training *training = trainer->training;
    const Caffe__SolverParameter *settings = training->settings;
    uint64_t iteration = work->iteration;
    bool was_stopped = work->is_last_cut && iteration < (uint64_t)settings->max_iter;
    bool saves = was_stopped || work->is_save_requested ||
                 (work->is_last_cut && settings->snapshot_after_train) ||
                 (falls_on(iteration, settings->snapshot) &&
                  iteration > (uint64_t)training->origin.iteration);
    bool tests =
        !was_stopped && (work->is_last_cut || falls_on(iteration, settings->test_interval));
    if (mn_recorder_is_benchmark(trainer->recorder)) saves = tests = false;
    MN_TRY(check_weights(trainer, iteration, err));

    char *model_path = saves ? snapshot_path(training, iteration, "caffemodel") : NULL;
    char *state_path = saves ? snapshot_path(training, iteration, "solverstate") : NULL;
    struct mn_evaluation *results = mn_alloc(training->test_net_count, sizeof *results);
    char *summary_path = mn_training_summary_path(training);
    char *shown_model = mn_training_show_output(training, model_path);
    char *shown_state = mn_training_show_output(training, state_path);
    struct mn_summary summary = {work,        &trainer->job,
                                 was_stopped, training->seed,
                                 results,     tests ? training->test_net_count : 0,
                                 shown_model, shown_state};
    int code = saves ? save_snapshot(trainer, iteration, model_path, state_path, err) : MN_OK;
    if (code == MN_OK && tests && (code = run_tests(trainer, iteration, results, err)) != MN_OK &&
        !saves)
        mn_trainer_keep_progress(trainer, iteration, err);
    if (code == MN_OK && work->is_last_cut) code = mn_summary_write(summary_path, &summary, err);
    if (code == MN_OK && work->is_last_cut) code = hand_off(trainer, err);
    if (code == MN_OK && work->is_last_cut) code = mn_training_deliver(trainer->training, err);
    if (code == MN_OK && work->is_last_cut) code = mn_task_deliver_last(err);
    if (code == MN_OK)
        code = mn_trainer_check(trainer, monsoon_finish(trainer->session, NULL), err);

    for (size_t i = 0; i < training->test_net_count; i++) mn_evaluation_clear(&results[i]);
    free(results);
    free(model_path);
    free(state_path);
    free(shown_model);
    free(shown_state);
    free(summary_path);
    return code == MN_EWITHDRAWN ? MN_OK : code;
}

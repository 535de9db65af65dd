#include "worker/engine/trainer/trainer.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/model_file.h"
#include "worker/engine/trainer/client_calls.h"
#include "worker/engine/trainer/introduction.h"
#include "worker/engine/trainer/local_steps.h"
#include "worker/engine/trainer/recorder.h"
#include "worker/engine/trainer/summary.h"
#include "worker/engine/trainer/tables.h"
#include "worker/runner/isolation/view.h"

struct trainer {
    struct mn_net_training *training;
    struct monsoon_session *session;
    struct monsoon_job job;
    struct mn_device *device;
    struct mn_local_steps *local; /* NULL without --local-steps */
    float **weights; /* the session's or else those of `local`, one for each parameter */
    /* For each parameter, where the device itself delivers its gradient encoded, or NULL. */
    void **encoded;
    bool device_clips;
    struct mn_tables tables;
    struct mn_recorder *recorder; /* may be NULL */
    size_t early_ops;             /* of the next ticket, done before it was given */

    float *recent_losses; /* a ring of average_loss, for the display */
    size_t loss_capacity, loss_count;
};

/* Long enough for any one wait; the trainer waits again, since the scheduler decides when to give
 * up, and the worker then ends the task. */
enum { WAIT_MS = 30000 };

static int declare(struct trainer *trainer, struct mn_error *err) {
    const struct mn_net_training *training = trainer->training;
    const Caffe__SolverParameter *settings = training->settings;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        char *name = mn_format("layer \"%s\", blob %zu", param->layer, param->index);
        struct monsoon_tensor tensor = {
            .name = name,
            .count = mn_shape_count(&param->shape),
            .rule = mn_net_training_rule(training, param),
            .rate_scale = param->lr_mult,
            .decay_scale = param->decay_mult,
            .keep = param->is_statistic ? powf(param->keep, (float)settings->iter_size) : 0,
            .shape = (const uint64_t *)param->shape.dims,
            .dimension_count = (size_t)param->shape.rank};
        /* One value stands in for a table, so that tensors are numbered as parameters. */
        if (param->is_table) tensor.count = 1, tensor.dimension_count = 0;
        int code = monsoon_declare(trainer->session, &tensor, NULL);
        free(name);
        MN_TRY(mn_client_check(trainer->session, code, err));
    }
    trainer->tables = (struct mn_tables){training, .session = trainer->session};
    MN_TRY(mn_tables_declare(&trainer->tables, err));
    if (training->options->has_local_steps) {
        MN_TRY(mn_local_steps_open(training, trainer->session, &trainer->local, err));
        trainer->tables.own_history = trainer->local->history;
    }
    uint64_t first = (uint64_t)training->origin.iteration;
    uint64_t test_interval = training->test_net_count ? (uint64_t)settings->test_interval : 0;
    uint64_t periods[] = {test_interval, (uint64_t)settings->snapshot};
    struct monsoon_plan plan = {.method = training->method,
                                .codec = training->options->codec,
                                .rounds_weights = !trainer->local,
                                .first_iteration = first,
                                .end_iteration = (uint64_t)settings->max_iter,
                                .cut_periods = periods,
                                .cut_period_count = MN_COUNT(periods),
                                .cut_at_start = test_interval && first % test_interval == 0 &&
                                                (first > 0 || settings->test_initialization),
                                .events_folder = training->output_folder};
    return mn_client_check(trainer->session, monsoon_start(trainer->session, &plan), err);
}

/* In sync mode it is the round's sum that is clipped, by the servers. */
static void leave_encoding_to_device(struct trainer *trainer) {
    const struct mn_net_training *training = trainer->training;
    const struct mn_net_training_options *options = training->options;
    trainer->device_clips = !options->is_sync && training->settings->clip_gradients > 0;
    if (!trainer->device_clips && options->codec == MONSOON_F32) return;
    for (size_t i = 0; i < training->params->param_count; i++)
        if (mn_net_training_rule(training, &training->params->params[i]) == MONSOON_LEARNED)
            trainer->encoded[i] = monsoon_encoded_gradient(trainer->session, i);
    struct mn_encoding encoding = {
        .codec = (enum mn_codec)options->codec,
        .clip_norm = trainer->device_clips ? training->settings->clip_gradients : 0,
        .carries_error = !options->is_sync && options->codec == MONSOON_INT8};
    mn_net_encode_gradients(training->net, encoding, trainer->encoded);
}

static int prepare(struct trainer *trainer, struct mn_error *err) {
    struct mn_net_training *training = trainer->training;
    size_t count = training->params->param_count;
    MN_TRY(mn_device_open(&training->options->device, &trainer->device, err));
    /* Every task says this, since the one that introduces the job may have had better luck. */
    if (trainer->device->gpu_would_not_open)
        mn_client_note(trainer->session, "--device auto chose the CPU for a task: %s",
                       mn_device_why_no_gpu(trainer->device));
    trainer->loss_capacity = (size_t)MN_MIN(training->settings->average_loss, 1 << 20);
    trainer->recent_losses = mn_alloc(trainer->loss_capacity, sizeof *trainer->recent_losses);
    trainer->weights = mn_alloc(count, sizeof *trainer->weights);
    float **gradients = mn_alloc(count, sizeof *gradients);
    for (size_t i = 0; i < count; i++) {
        const struct mn_local_steps *local = trainer->local;
        trainer->weights[i] = local ? local->weights[i] : monsoon_weights(trainer->session, i);
        gradients[i] = local ? local->gradients[i] : monsoon_gradient(trainer->session, i);
    }
    trainer->encoded = mn_alloc(count, sizeof *trainer->encoded);
    if (trainer->device->backend->encodes && !trainer->local) leave_encoding_to_device(trainer);
    int code = mn_net_prepare(training->net, trainer->device, trainer->weights, gradients, err);
    free(gradients);
    mn_tables_connect(&trainer->tables);
    for (size_t i = 0; code == MN_OK && i < training->test_net_count; i++)
        code = mn_tester_prepare(
            &training->test_nets[i], trainer->device, trainer->weights,
            training->options->snapshot_path ? NULL : training->first_weights_paths, err);
    return code;
}

static void unload_nets(const struct mn_net_training *training) {
    mn_net_unload(training->net);
    for (size_t i = 0; i < training->test_net_count; i++) mn_net_unload(training->test_nets[i].net);
}

static void release_nets(struct trainer *trainer) {
    mn_recorder_free(trainer->recorder);
    /* A GPU must let go of the task's own arrays before they are freed. */
    if (trainer->local && trainer->weights) unload_nets(trainer->training);
    mn_local_steps_close(trainer->local);
    mn_net_training_free(trainer->training);
    mn_device_close(trainer->device);
    free(trainer->weights);
    free(trainer->encoded);
    free(trainer->tables.groups);
    free(trainer->recent_losses);
}

/* A GPU has pinned the arrays' old pages, and keeps to those until the last net has let go. */
static int pin_again(const struct mn_net_training *training, struct mn_error *err) {
    unload_nets(training);
    MN_TRY(mn_net_load(training->net, err));
    for (size_t i = 0; i < training->test_net_count; i++)
        MN_TRY(mn_net_load(training->test_nets[i].net, err));
    return MN_OK;
}

static int read_history(const struct mn_net_training *training, const struct mn_whole_model *model,
                        struct mn_error *err) {
    struct mn_solver_state state = {0};
    int code =
        mn_solver_state_load(training->options->snapshot_path, training->params,
                             monsoon_state_count(training->method), model->history, &state, err);
    free(state.model_path);
    return code;
}

static int read_first_model(const struct mn_net_training *training,
                            const struct mn_whole_model *model, struct mn_error *err) {
    mn_net_fill(training->net, model->weights);
    if (training->first_weights_paths)
        MN_TRY(mn_model_load(training->first_weights_paths, training->params, model->weights, NULL,
                             err));
    return model->history ? read_history(training, model, err) : MN_OK;
}

static int load(struct trainer *trainer, struct mn_error *err) {
    mn_introduce_job(&(struct mn_introduction){trainer->training, trainer->device, trainer->job,
                                               trainer->session});
    mn_tables_introduce(&trainer->tables);
    struct mn_whole_model model;
    bool resumes = trainer->training->options->snapshot_path != NULL;
    int code = mn_whole_model_open(&trainer->tables, trainer->weights, resumes, &model, err);
    if (code == MN_OK) code = read_first_model(trainer->training, &model, err);
    if (code == MN_OK)
        code = mn_whole_model_move_tables(&trainer->tables, &model, MN_TO_SERVERS, err);
    mn_whole_model_release(&trainer->tables, &model);
    if (code != MN_OK && code != MN_EWITHDRAWN) return code;
    if (trainer->local) mn_local_steps_show(trainer->local);
    return mn_client_check(trainer->session, monsoon_finish(trainer->session, NULL), err);
}

/* With local steps, every task takes the history of the snapshot that the job resumes from. */
static int join_rounds(struct trainer *trainer, struct mn_error *err) {
    MN_TRY(mn_local_steps_fit(trainer->local, trainer->job.workers, err));
    if (!trainer->training->options->snapshot_path) return MN_OK;
    struct mn_whole_model model;
    int code = mn_whole_model_open(&trainer->tables, trainer->weights, true, &model, err);
    if (code == MN_OK) code = read_history(trainer->training, &model, err);
    mn_whole_model_release(&trainer->tables, &model);
    return code;
}

/* A cut: the snapshot and the tests that fall on its iteration. */

enum { SHOWN_VALUES = 10 };

/* Finite gradients can still overflow the weights, and after the last update nothing else looks. */
static int check_weights(const struct trainer *trainer, uint64_t iteration, struct mn_error *err) {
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

/* Writes the model, and then the solver's state if it is given. */
static int write_model(struct trainer *trainer, const char *model_path,
                       const struct mn_solver_state *state, const char *state_path,
                       struct mn_error *err) {
    const struct mn_net_training *training = trainer->training;
    struct mn_whole_model model;
    int code = mn_whole_model_open(&trainer->tables, trainer->weights, state != NULL, &model, err);
    if (code == MN_OK)
        code = mn_whole_model_move_tables(&trainer->tables, &model, MN_FROM_SERVERS, err);
    /* The model goes first, so that no state file names a model that is missing. */
    if (code == MN_OK) code = mn_model_save(model_path, training->params, model.weights, err);
    if (code == MN_OK && state)
        code =
            mn_solver_state_save(state_path, training->params,
                                 monsoon_state_count(training->method), model.history, state, err);
    mn_whole_model_release(&trainer->tables, &model);
    return code;
}

/* Leaves the last weights for the job's later steps, if it has any. */
static int hand_off(struct trainer *trainer, struct mn_error *err) {
    if (!mn_task_handoff_folder()) return MN_OK;
    char *path = mn_format("%s/model.caffemodel", mn_task_handoff_folder());
    int code = write_model(trainer, path, NULL, NULL, err);
    free(path);
    return code;
}

static int save_snapshot(struct trainer *trainer, uint64_t iteration, char *model_path,
                         const char *state_path, struct mn_error *err) {
    const struct mn_net_training *training = trainer->training;
    if (!trainer->local) {
        mn_net_release_gradients(training->net); /* to make room for the state */
        MN_TRY(mn_client_check(trainer->session,
                               monsoon_pull_state(trainer->session, MONSOON_FOREVER), err));
    }
    struct mn_solver_state state = {
        (int64_t)iteration,
        mn_schedule_current_step(training->settings, training->origin, (int64_t)iteration),
        model_path};
    MN_TRY(write_model(trainer, model_path, &state, state_path, err));
    MN_TRY(mn_net_training_deliver(trainer->training, err));
    char *shown = mn_net_training_show_output(training, model_path);
    mn_client_note(trainer->session, "Snapshot %s", shown);
    monsoon_saved(trainer->session, shown);
    free(shown);
    return MN_OK;
}

static char *snapshot_path(const struct mn_net_training *training, uint64_t iteration,
                           const char *kind) {
    return mn_format("%s_iter_%" PRIu64 ".%s", training->snapshot_stem, iteration, kind);
}

/* A ticket's may have been rounded by the codec. */
static int pull_exact_weights(struct trainer *trainer, struct mn_error *err) {
    if (trainer->local)
        return trainer->local->is_apart
                   ? mn_local_steps_exchange(trainer->local, MONSOON_SEND_AND_FETCH, err)
                   : MN_OK;
    if (trainer->training->options->codec == MONSOON_F32) return MN_OK;
    uint64_t request;
    int code = monsoon_pull(trainer->session, &request);
    if (code == MONSOON_OK) code = monsoon_wait(trainer->session, request, MONSOON_FOREVER);
    return mn_client_check(trainer->session, code, err);
}

/* For a pass that has failed with `err`. If its data is the cause, writes a snapshot of the weights
 * at hand, and names it in the error. Returns the error's code.
 *
 * No cut can come after a ticket that cannot be done. But no round ends without it either, so in
 * sync mode or with one worker, the servers hold exactly the iterations before it. */
static int keep_progress(struct trainer *trainer, uint64_t iteration, struct mn_error *err) {
    const struct mn_net_training *training = trainer->training;
    if ((err->code != MN_EINVAL && err->code != MN_EIO) ||
        iteration <= (uint64_t)training->origin.iteration)
        return err->code;
    char *model_path = snapshot_path(training, iteration, "caffemodel");
    char *state_path = snapshot_path(training, iteration, "solverstate");
    char *shown = mn_net_training_show_output(training, state_path);
    struct mn_error why;
    if (pull_exact_weights(trainer, &why) == MN_OK &&
        check_weights(trainer, iteration, &why) == MN_OK &&
        save_snapshot(trainer, iteration, model_path, state_path, &why) == MN_OK)
        mn_error_set(err, err->code, "%s; once that is mended, resume with --snapshot %s",
                     err->text, shown);
    else
        mn_client_note(trainer->session, "No snapshot could be written: %s", why.text);
    free(shown);
    free(state_path);
    free(model_path);
    return err->code;
}

static void note_test(struct trainer *trainer, uint64_t iteration, size_t net,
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
    mn_client_note(trainer->session, "%s", line);
    free(line);
}

/* A score of a few values is charted as "name[0]", "name[1]" and so on; a longer one is not. */
static void chart_test(struct trainer *trainer, size_t net,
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

static int run_tests(struct trainer *trainer, uint64_t iteration, struct mn_evaluation *results,
                     struct mn_error *err) {
    const struct mn_net_training *training = trainer->training;
    const Caffe__SolverParameter *settings = training->settings;
    uint64_t interval = (uint64_t)settings->test_interval, earlier = 0;
    if (interval > 0 && iteration > 0)
        earlier = (iteration - 1) / interval + (settings->test_initialization != 0);
    for (size_t i = 0; i < training->test_net_count; i++) {
        /* Each test goes on through the data from where the one before it stopped. */
        uint64_t batches = (uint64_t)settings->test_iter[i];
        MN_TRY(
            mn_evaluate(training->test_nets[i].net, earlier * batches, batches, &results[i], err));
        note_test(trainer, iteration, i, &results[i]);
        chart_test(trainer, i, &results[i]);
    }
    return MN_OK;
}

static bool falls_on(uint64_t iteration, int32_t period) {
    return period > 0 && iteration % (uint64_t)period == 0;
}

static int do_cut(struct trainer *trainer, const struct monsoon_work *work, struct mn_error *err) {
    const struct mn_net_training *training = trainer->training;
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
    if (trainer->local) mn_local_steps_adopt(trainer->local);
    MN_TRY(check_weights(trainer, iteration, err));

    char *model_path = saves ? snapshot_path(training, iteration, "caffemodel") : NULL;
    char *state_path = saves ? snapshot_path(training, iteration, "solverstate") : NULL;
    struct mn_evaluation *results = mn_alloc(training->test_net_count, sizeof *results);
    char *summary_path = mn_net_training_summary_path(training);
    char *shown_model = mn_net_training_show_output(training, model_path);
    char *shown_state = mn_net_training_show_output(training, state_path);
    struct mn_summary summary = {work,        &trainer->job,
                                 was_stopped, training->seed,
                                 results,     tests ? training->test_net_count : 0,
                                 shown_model, shown_state};
    int code = saves ? save_snapshot(trainer, iteration, model_path, state_path, err) : MN_OK;
    if (code == MN_OK && tests && (code = run_tests(trainer, iteration, results, err)) != MN_OK &&
        !saves)
        keep_progress(trainer, iteration, err);
    if (code == MN_OK && work->is_last_cut) code = mn_summary_write(summary_path, &summary, err);
    if (code == MN_OK && work->is_last_cut) code = hand_off(trainer, err);
    if (code == MN_OK && work->is_last_cut) code = mn_net_training_deliver(trainer->training, err);
    if (code == MN_OK && work->is_last_cut) code = mn_task_deliver_last(err);
    if (code == MN_OK)
        code = mn_client_check(trainer->session, monsoon_finish(trainer->session, NULL), err);

    for (size_t i = 0; i < training->test_net_count; i++) mn_evaluation_clear(&results[i]);
    free(results);
    free(model_path);
    free(state_path);
    free(shown_model);
    free(shown_state);
    free(summary_path);
    return code == MN_EWITHDRAWN ? MN_OK : code;
}

/* One ticket: iter_size passes, the last of which pushes each gradient as it is ready. */

struct pusher {
    const struct trainer *trainer;
    struct monsoon_step step;
    int code;
};

static void push_gradient(void *context, size_t param) {
    struct pusher *pusher = context;
    const struct trainer *trainer = pusher->trainer;
    if (pusher->code != MONSOON_OK) return;
    pusher->code = trainer->encoded[param]
                       ? monsoon_push_encoded(trainer->session, param, &pusher->step)
                       : monsoon_push_pull(trainer->session, param, &pusher->step);
}

static float square_decay_of(const struct mn_net_training *training) {
    if (training->method == MONSOON_CAFFE_RMSPROP) return training->settings->rms_decay;
    if (training->method == MONSOON_CAFFE_ADADELTA) return training->settings->momentum;
    return training->settings->momentum2;
}

static struct monsoon_step step_at(const struct mn_net_training *training, uint64_t iteration) {
    const Caffe__SolverParameter *settings = training->settings;
    bool is_l1 = strcmp(settings->regularization_type, "L1") == 0;
    /* Caffe clips a limit of 0 to nothing, where the library reads 0 as no limit and no scale. */
    float scale = settings->clip_gradients == 0 ? FLT_MIN : 1.0f / (float)settings->iter_size;
    return (struct monsoon_step){
        .rate = mn_schedule_rate(settings, training->origin, (int64_t)iteration),
        .momentum = settings->momentum,
        .square_decay = square_decay_of(training),
        .epsilon = settings->delta,
        .l2_decay = is_l1 ? 0 : settings->weight_decay,
        .l1_decay = is_l1 ? settings->weight_decay : 0,
        .clip_norm = settings->clip_gradients,
        .gradient_scale = scale};
}

static void display(struct trainer *trainer, const struct monsoon_work *work, float loss,
                    float rate) {
    trainer->recent_losses[trainer->loss_count++ % trainer->loss_capacity] = loss;
    uint64_t period = (uint64_t)trainer->training->settings->display;
    bool leads_round = !trainer->job.is_sync || work->ticket % trainer->job.workers == 0;
    if (period == 0 || work->iteration % period != 0 || !leads_round) return;
    size_t count = MN_MIN(trainer->loss_count, trainer->loss_capacity);
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += trainer->recent_losses[i];
    mn_client_note(trainer->session, "Iteration %" PRIu64 ": loss %.5g, rate %.4g", work->iteration,
                   sum / (double)count, rate);
}

static int do_ticket(struct trainer *trainer, const struct monsoon_work *work,
                     struct mn_error *err) {
    struct mn_net *net = trainer->training->net;
    uint64_t passes = (uint64_t)trainer->training->settings->iter_size;
    if (trainer->local) MN_TRY(mn_local_steps_exchange(trainer->local, MONSOON_IF_DUE, err));
    struct pusher pusher = {trainer, step_at(trainer->training, work->iteration), MONSOON_OK};
    if (trainer->device_clips) pusher.step.clip_norm = 0;
    mn_tables_add_groups(&trainer->tables, &pusher.step);
    struct monsoon_result result = {.samples = passes * mn_net_batch_size(net)};
    int64_t earlier_wait_us = mn_net_data_wait_us(net);
    for (uint64_t i = 0; i < passes; i++) {
        bool is_last = i + 1 == passes;
        struct mn_pass pass = {.batch = work->ticket * passes + i,
                               .done_ops =
                                   i == 0 && work->confirms_early_start ? trainer->early_ops : 0,
                               .accumulate = i > 0,
                               .is_partial = !is_last,
                               .on_gradient = is_last && !trainer->local ? push_gradient : NULL,
                               .context = &pusher};
        if (!is_last || work->has_upcoming_ticket)
            mn_net_prefetch(net, is_last ? work->upcoming_ticket * passes : pass.batch + 1);
        float loss;
        if (mn_recorder_run(trainer->recorder, net, &pass, &loss, err) != MN_OK)
            return keep_progress(trainer, work->iteration, err);
        if (isfinite(loss)) MN_TRY(mn_tables_push(&trainer->tables, &pusher.step, err));
        result.loss += loss / (float)passes;
    }
    result.data_seconds = (double)(mn_net_data_wait_us(net) - earlier_wait_us) / 1e6;
    MN_TRY(mn_client_check(trainer->session, pusher.code, err));
    if (!isfinite(result.loss))
        return mn_fail(err, MN_EINVAL,
                       "training diverged at iteration %" PRIu64
                       ": the loss is NaN or infinite; try a lower learning rate",
                       work->iteration);
    if (trainer->local)
        MN_TRY(mn_local_steps_take(trainer->local, &pusher.step, work->iteration,
                                   trainer->job.workers, err));
    display(trainer, work, result.loss, pusher.step.rate);
    return mn_client_check(trainer->session, monsoon_finish(trainer->session, &result), err);
}

struct early_start {
    struct monsoon_session *session;
    uint64_t ticket;
    int64_t waited_us;
};

/* An error will show again in monsoon_next. */
static bool await_weights(void *context, size_t param) {
    struct early_start *early = context;
    int64_t start_us = mn_now_us();
    int code = monsoon_await_early(early->session, param, &early->ticket, WAIT_MS);
    early->waited_us += mn_now_us() - start_us;
    return code == MONSOON_OK;
}

/* After a ticket, runs the next one's first layers while the network still carries the last layers.
 * Servers on this host answer too soon for that to pay. */
static void start_early(struct trainer *trainer) {
    const struct mn_net_training *training = trainer->training;
    struct early_start early = {.session = trainer->session};
    trainer->early_ops = 0;
    mn_recorder_wait(trainer->recorder);
    int64_t start_us = mn_now_us() - mn_net_data_wait_us(training->net);
    if (trainer->job.local_servers == trainer->job.servers || mn_device_is_gpu(trainer->device) ||
        mn_recorder_is_tracing(trainer->recorder) || training->params->param_count == 0 ||
        !await_weights(&early, 0))
        return;
    uint64_t batch = early.ticket * (uint64_t)training->settings->iter_size;
    trainer->early_ops = mn_net_run_early(training->net, batch, await_weights, &early);
    int64_t end_us = mn_now_us() - mn_net_data_wait_us(training->net);
    mn_recorder_compute_early(trainer->recorder, (double)(end_us - start_us - early.waited_us));
}

/* They come after the last cut, when the job is done and a failure can no longer be its own. */
static int send_last_events(struct trainer *trainer) {
    struct mn_error err;
    if (mn_recorder_write(trainer->recorder, trainer->device, trainer->training->output_folder,
                          &err) != MN_OK)
        mn_log("This task's record was lost: %s", err.text);
    if (trainer->training->spool && mn_net_training_deliver(trainer->training, &err) != MN_OK)
        mn_log("TensorBoard's last events were not sent: %s", err.text);
    return MN_OK;
}

static int work_until_end(struct trainer *trainer, struct mn_error *err) {
    for (;;) {
        struct monsoon_work work;
        mn_recorder_wait(trainer->recorder);
        int code = monsoon_next(trainer->session, &work, WAIT_MS);
        if (code == MONSOON_ETIMEOUT) continue;
        MN_TRY(mn_client_check(trainer->session, code, err));
        mn_recorder_begin(trainer->recorder, &work);
        if (work.kind == MONSOON_END) return send_last_events(trainer);
        if (trainer->job.workers == 0) {
            MN_TRY(mn_client_check(trainer->session, monsoon_job(trainer->session, &trainer->job),
                                   err));
            if (trainer->local) MN_TRY(join_rounds(trainer, err));
        }
        if (work.kind == MONSOON_EXCHANGE)
            MN_TRY(mn_local_steps_exchange(trainer->local, MONSOON_SEND, err));
        if (work.were_arrays_renewed && mn_device_is_gpu(trainer->device))
            MN_TRY(pin_again(trainer->training, err));
        if (work.kind == MONSOON_LOAD) MN_TRY(load(trainer, err));
        if (work.kind == MONSOON_TICKET) MN_TRY(do_ticket(trainer, &work, err));
        if (work.kind == MONSOON_TICKET && !trainer->local) start_early(trainer);
        if (work.kind == MONSOON_CUT) MN_TRY(do_cut(trainer, &work, err));
    }
}

/* A fault spoils this process's use of the GPU, but not the job: a task that dies is replaced, and
 * its tickets are done again. */
static void die_of_device_fault(struct trainer *trainer, const struct mn_error *err) {
    mn_client_note(trainer->session, "%s; ending this task", err->text);
    monsoon_close(trainer->session);
    raise(SIGKILL);
}

int mn_trainer_run(const struct mn_net_training_options *options, bool *was_reported,
                   struct mn_error *err) {
    struct trainer trainer = {.recorder = mn_recorder_new()};
    int code = monsoon_connect(&trainer.session);
    code = mn_client_check(trainer.session, code, err);
    if (code == MN_OK) code = mn_net_training_open(options, &trainer.training, err);
    if (code == MN_OK) code = declare(&trainer, err);
    if (code == MN_OK) code = prepare(&trainer, err);
    if (code == MN_OK) {
        code = work_until_end(&trainer, err);
        if (code == MN_EDEVICE && trainer.device && mn_device_is_gpu(trainer.device))
            die_of_device_fault(&trainer, err);
    }
    *was_reported = code != MN_OK && monsoon_abort(trainer.session, err->text) == MONSOON_OK;

    release_nets(&trainer);
    monsoon_close(trainer.session);
    return code;
}

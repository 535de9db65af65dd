#include "worker/engine/trainer/trainer.h"

#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/model_file.h"
#include "worker/engine/trainer/tables.h"
#include "worker/engine/trainer/whole_model.h"

int mn_trainer_check(const struct mn_trainer *trainer, int code, struct mn_error *err) {
    if (code != MONSOON_OK) mn_error_set(err, code, "%s", monsoon_error(trainer->session));
    return code;
}

void mn_trainer_note(struct mn_trainer *trainer, const char *format, ...) {
    char line[2000];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    monsoon_note(trainer->session, line);
}

static enum monsoon_rule rule_for(const struct mn_training *training,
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

static int declare(struct mn_trainer *trainer, struct mn_error *err) {
    const struct mn_training *training = trainer->training;
    const Caffe__SolverParameter *settings = training->settings;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        char *name = mn_format("layer \"%s\", blob %zu", param->layer, param->index);
        struct monsoon_tensor tensor = {
            .name = name,
            .count = mn_shape_count(&param->shape),
            .rule = rule_for(training, param),
            .rate_scale = param->lr_mult,
            .decay_scale = param->decay_mult,
            .keep = param->is_statistic ? powf(param->keep, (float)settings->iter_size) : 0,
            .shape = (const uint64_t *)param->shape.dims,
            .dimension_count = (size_t)param->shape.rank};
        /* One value stands in for a table, so that tensors are numbered as parameters. */
        if (param->is_table) tensor.count = 1, tensor.dimension_count = 0;
        int code = monsoon_declare(trainer->session, &tensor, NULL);
        free(name);
        MN_TRY(mn_trainer_check(trainer, code, err));
    }
    MN_TRY(mn_tables_declare(trainer, err));
    uint64_t first = (uint64_t)training->origin.iteration;
    uint64_t test_interval = training->test_net_count ? (uint64_t)settings->test_interval : 0;
    uint64_t periods[] = {test_interval, (uint64_t)settings->snapshot};
    struct monsoon_plan plan = {.method = training->method,
                                .codec = training->options->codec,
                                .first_iteration = first,
                                .end_iteration = (uint64_t)settings->max_iter,
                                .cut_periods = periods,
                                .cut_period_count = MN_COUNT(periods),
                                .cut_at_start = test_interval && first % test_interval == 0 &&
                                                (first > 0 || settings->test_initialization),
                                .events_folder = training->output_folder};
    return mn_trainer_check(trainer, monsoon_start(trainer->session, &plan), err);
}

/* In sync mode it is the round's sum that is clipped, by the servers. */
static void leave_encoding_to_device(struct mn_trainer *trainer) {
    const struct mn_training *training = trainer->training;
    const struct mn_training_options *options = training->options;
    trainer->device_clips = !options->is_sync && training->settings->clip_gradients > 0;
    if (!trainer->device_clips && options->codec == MONSOON_F32) return;
    for (size_t i = 0; i < training->params->param_count; i++)
        if (rule_for(training, &training->params->params[i]) == MONSOON_LEARNED)
            trainer->encoded[i] = monsoon_encoded_gradient(trainer->session, i);
    struct mn_encoding encoding = {
        .codec = (enum mn_codec)options->codec,
        .clip_norm = trainer->device_clips ? training->settings->clip_gradients : 0,
        .carries_error = !options->is_sync && options->codec == MONSOON_INT8};
    mn_net_encode_gradients(training->net, encoding, trainer->encoded);
}

static int prepare(struct mn_trainer *trainer, struct mn_error *err) {
    struct mn_training *training = trainer->training;
    size_t count = training->params->param_count;
    MN_TRY(mn_device_open(&training->options->device, &trainer->device, err));
    /* Every task says this, since the one that introduces the job may have had better luck. */
    if (trainer->device->gpu_would_not_open)
        mn_trainer_note(trainer, "--device auto chose the CPU for a task: %s",
                        mn_device_why_no_gpu(trainer->device));
    trainer->loss_capacity = (size_t)MN_MIN(training->settings->average_loss, 1 << 20);
    trainer->recent_losses = mn_alloc(trainer->loss_capacity, sizeof *trainer->recent_losses);
    trainer->weights = mn_alloc(count, sizeof *trainer->weights);
    float **gradients = mn_alloc(count, sizeof *gradients);
    for (size_t i = 0; i < count; i++) {
        trainer->weights[i] = monsoon_weights(trainer->session, i);
        gradients[i] = monsoon_gradient(trainer->session, i);
    }
    trainer->encoded = mn_alloc(count, sizeof *trainer->encoded);
    if (trainer->device->backend->encodes) leave_encoding_to_device(trainer);
    int code = mn_net_prepare(training->net, trainer->device, trainer->weights, gradients, err);
    free(gradients);
    mn_tables_connect(trainer);
    for (size_t i = 0; code == MN_OK && i < training->test_net_count; i++)
        code = mn_tester_prepare(
            training->test_nets[i], trainer->device, trainer->weights,
            training->options->snapshot_path ? NULL : training->first_weights_paths, err);
    return code;
}

static void release_nets(struct mn_trainer *trainer) {
    mn_recorder_free(trainer->recorder);
    mn_training_free(trainer->training);
    if (trainer->device) mn_device_close(trainer->device);
    free(trainer->weights);
    free(trainer->encoded);
    free(trainer->groups);
    free(trainer->recent_losses);
}

/* A GPU has pinned the arrays' old pages, and keeps to those until the last net has let go. */
static int pin_again(const struct mn_training *training, struct mn_error *err) {
    mn_net_unload(training->net);
    for (size_t i = 0; i < training->test_net_count; i++)
        mn_net_unload(mn_tester_net(training->test_nets[i]));
    MN_TRY(mn_net_load(training->net, err));
    for (size_t i = 0; i < training->test_net_count; i++)
        MN_TRY(mn_net_load(mn_tester_net(training->test_nets[i]), err));
    return MN_OK;
}

static int read_first_model(const struct mn_training *training, const struct mn_whole_model *model,
                            struct mn_error *err) {
    mn_net_fill(training->net, model->weights);
    if (training->first_weights_paths)
        MN_TRY(mn_model_load(training->first_weights_paths, training->params, model->weights, NULL,
                             err));
    if (!model->history) return MN_OK;
    struct mn_solver_state state = {0};
    int code =
        mn_solver_state_load(training->options->snapshot_path, training->params,
                             monsoon_state_count(training->method), model->history, &state, err);
    free(state.model_path);
    return code;
}

static int load(struct mn_trainer *trainer, struct mn_error *err) {
    mn_trainer_introduce(trainer);
    mn_tables_introduce(trainer);
    struct mn_whole_model model;
    bool resumes = trainer->training->options->snapshot_path != NULL;
    int code = mn_whole_model_open(trainer, resumes, &model, err);
    if (code == MN_OK) code = read_first_model(trainer->training, &model, err);
    if (code == MN_OK) code = mn_whole_model_store_tables(trainer, &model, err);
    mn_whole_model_release(trainer, &model);
    if (code != MN_OK && code != MN_EWITHDRAWN) return code;
    return mn_trainer_check(trainer, monsoon_finish(trainer->session, NULL), err);
}

/* They come after the last cut, when the job is done and a failure can no longer be its own. */
static int send_last_events(struct mn_trainer *trainer) {
    struct mn_error err;
    if (mn_recorder_write(trainer->recorder, trainer->device, trainer->training->output_folder,
                          &err) != MN_OK)
        mn_log("This task's record was lost: %s", err.text);
    if (trainer->training->parcel && mn_training_deliver(trainer->training, &err) != MN_OK)
        mn_log("TensorBoard's last events were not sent: %s", err.text);
    return MN_OK;
}

static int work_until_end(struct mn_trainer *trainer, struct mn_error *err) {
    for (;;) {
        struct monsoon_work work;
        mn_recorder_wait(trainer->recorder);
        int code = monsoon_next(trainer->session, &work, MN_TRAINER_WAIT_MS);
        if (code == MONSOON_ETIMEOUT) continue;
        MN_TRY(mn_trainer_check(trainer, code, err));
        mn_recorder_begin(trainer->recorder, &work);
        if (work.kind == MONSOON_END) return send_last_events(trainer);
        if (trainer->job.workers == 0)
            MN_TRY(mn_trainer_check(trainer, monsoon_job(trainer->session, &trainer->job), err));
        if (work.were_arrays_renewed && mn_device_is_gpu(trainer->device))
            MN_TRY(pin_again(trainer->training, err));
        if (work.kind == MONSOON_LOAD) MN_TRY(load(trainer, err));
        if (work.kind == MONSOON_TICKET) MN_TRY(mn_trainer_ticket(trainer, &work, err));
        if (work.kind == MONSOON_CUT) MN_TRY(mn_trainer_cut(trainer, &work, err));
    }
}

/* A fault spoils this process's use of the GPU, but not the job: a task that dies is replaced, and
 * its tickets are done again. */
static void die_of_device_fault(struct mn_trainer *trainer, const struct mn_error *err) {
    mn_trainer_note(trainer, "%s; ending this task", err->text);
    monsoon_close(trainer->session);
    raise(SIGKILL);
}

int mn_trainer_run(const struct mn_training_options *options, bool *was_reported,
                   struct mn_error *err) {
    struct mn_trainer trainer = {.recorder = mn_recorder_new()};
    int code = monsoon_connect(&trainer.session);
    code = mn_trainer_check(&trainer, code, err);
    if (code == MN_OK) code = mn_training_open(options, &trainer.training, err);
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

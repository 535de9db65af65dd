/* One ticket: iter_size passes, the last of which pushes each gradient as it is ready. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/trainer/tables.h"

struct pusher {
    const struct mn_trainer *trainer;
    struct monsoon_step step;
    int code;
};

static void push_gradient(void *context, size_t param) {
    struct pusher *pusher = context;
    const struct mn_trainer *trainer = pusher->trainer;
    if (pusher->code != MONSOON_OK) return;
    pusher->code = trainer->encoded[param]
                       ? monsoon_push_encoded(trainer->session, param, &pusher->step)
                       : monsoon_push_pull(trainer->session, param, &pusher->step);
}

static float square_decay_of(const struct mn_training *training) {
    if (training->method == MONSOON_CAFFE_RMSPROP) return training->settings->rms_decay;
    if (training->method == MONSOON_CAFFE_ADADELTA) return training->settings->momentum;
    return training->settings->momentum2;
}

static struct monsoon_step step_at(const struct mn_training *training, uint64_t iteration) {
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

static void display(struct mn_trainer *trainer, const struct monsoon_work *work, float loss,
                    float rate) {
    trainer->recent_losses[trainer->loss_count++ % trainer->loss_capacity] = loss;
    uint64_t period = (uint64_t)trainer->training->settings->display;
    bool leads_round = !trainer->job.is_sync || work->ticket % trainer->job.workers == 0;
    if (period == 0 || work->iteration % period != 0 || !leads_round) return;
    size_t count = MN_MIN(trainer->loss_count, trainer->loss_capacity);
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += trainer->recent_losses[i];
    mn_trainer_note(trainer, "Iteration %" PRIu64 ": loss %.5g, rate %.4g", work->iteration,
                    sum / (double)count, rate);
}

int mn_trainer_ticket(struct mn_trainer *trainer, const struct monsoon_work *work,
                      struct mn_error *err) {
    struct mn_net *net = trainer->training->net;
    uint64_t passes = (uint64_t)trainer->training->settings->iter_size;
    struct pusher pusher = {trainer, step_at(trainer->training, work->iteration), MONSOON_OK};
    if (trainer->device_clips) pusher.step.clip_norm = 0;
    mn_tables_add_groups(trainer, &pusher.step);
    struct monsoon_result result = {.samples = passes * mn_net_batch_size(net)};
    int64_t earlier_wait_us = mn_net_data_wait_us(net);
    for (uint64_t i = 0; i < passes; i++) {
        bool is_last = i + 1 == passes;
        struct mn_pass pass = {.batch = work->ticket * passes + i,
                               .accumulate = i > 0,
                               .is_partial = !is_last,
                               .on_gradient = is_last ? push_gradient : NULL,
                               .context = &pusher};
        if (!is_last || work->has_upcoming_ticket)
            mn_net_prefetch(net, is_last ? work->upcoming_ticket * passes : pass.batch + 1);
        float loss;
        if (mn_recorder_run(trainer->recorder, net, &pass, &loss, err) != MN_OK)
            return mn_trainer_keep_progress(trainer, work->iteration, err);
        if (isfinite(loss)) MN_TRY(mn_tables_push(trainer, &pusher.step, err));
        result.loss += loss / (float)passes;
    }
    result.data_seconds = (double)(mn_net_data_wait_us(net) - earlier_wait_us) / 1e6;
    MN_TRY(mn_trainer_check(trainer, pusher.code, err));
    if (!isfinite(result.loss))
        return mn_fail(err, MN_EINVAL,
                       "training diverged at iteration %" PRIu64
                       ": the loss is NaN or infinite; try a lower learning rate",
                       work->iteration);
    display(trainer, work, result.loss, pusher.step.rate);
    return mn_trainer_check(trainer, monsoon_finish(trainer->session, &result), err);
}

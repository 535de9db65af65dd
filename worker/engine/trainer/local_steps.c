#include "worker/engine/trainer/local_steps.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/codec.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "worker/engine/trainer/client_calls.h"

enum {
    START_STEPS = 500,
    FINE_TUNING_START_STEPS = 32,
    /* A newcomer's adaptive solver has no history, so its rate rises over these steps. */
    WARM_UP_STEPS = 16,
    FIRST_LEASES = 4, /* more than a task is dealt at the job's start */
};
static const double start_share = 0.4; /* of the schedule, at most */

#define EACH_PARAM(i, local) for (size_t i = 0; (i) < (local)->training->params->param_count; (i)++)

static const struct mn_param *param_at(const struct mn_local_steps *local, size_t index) {
    return &local->training->params->params[index];
}

/* One value stands in for a table. */
static size_t count_of(const struct mn_local_steps *local, size_t index) {
    return param_at(local, index)->is_table ? 1 : mn_shape_count(&param_at(local, index)->shape);
}

static size_t bytes_of(const struct mn_local_steps *local, size_t index) {
    return count_of(local, index) * sizeof(float);
}

/* A parameter's arrays lie in one block, this far apart. */
static size_t stride_of(const struct mn_local_steps *local, size_t index) {
    return mn_round_up(count_of(local, index), MN_CODEC_BLOCK);
}

static size_t block_bytes(const struct mn_local_steps *local, size_t index) {
    size_t arrays = 2 + monsoon_state_count(local->training->method);
    return arrays * stride_of(local, index) * sizeof(float);
}

static enum monsoon_rule rule_at(const struct mn_local_steps *local, size_t index) {
    return mn_net_training_rule(local->training, param_at(local, index));
}

static bool is_adaptive(const struct mn_net_training *training) {
    return training->method != MONSOON_CAFFE_SGD && training->method != MONSOON_CAFFE_NESTEROV;
}

uint64_t mn_local_steps_start(const struct mn_net_training *training, uint32_t workers) {
    if (workers == 1) return 0;
    double most = training->options->weights_paths ? FINE_TUNING_START_STEPS : START_STEPS;
    double steps = fmin(most, start_share * training->settings->max_iter / workers);
    return (uint64_t)fmax(steps - (double)training->origin.iteration / workers, 0);
}

int mn_local_steps_fit(struct mn_local_steps *local, uint32_t workers, struct mn_error *err) {
    struct monsoon_rounds rounds = {.local_steps = local->training->options->local_steps,
                                    .start_steps = mn_local_steps_start(local->training, workers),
                                    .are_steps_normalized = is_adaptive(local->training)};
    return mn_client_check(local->session, monsoon_set_rounds(local->session, &rounds), err);
}

int mn_local_steps_open(const struct mn_net_training *training, struct monsoon_session *session,
                        struct mn_local_steps **out, struct mn_error *err) {
    size_t count = training->params->param_count, arrays = monsoon_state_count(training->method);
    struct mn_local_steps *local = *out = mn_alloc(1, sizeof *local);
    *local = (struct mn_local_steps){training, session, .weights = mn_alloc(count, sizeof(float *)),
                                     .gradients = mn_alloc(count, sizeof(float *)),
                                     .history = mn_alloc(arrays * count, sizeof(float *))};
    EACH_PARAM(i, local) {
        float *block = mn_pages_new(block_bytes(local, i), "a task's own copy of a blob", err);
        if (!block) return MN_ENOMEM;
        local->weights[i] = block;
        local->gradients[i] = block + stride_of(local, i);
        for (size_t j = 0; j < arrays; j++)
            local->history[j * count + i] = block + (2 + j) * stride_of(local, i);
    }
    return mn_local_steps_fit(local, 1, err);
}

void mn_local_steps_close(struct mn_local_steps *local) {
    if (!local) return;
    EACH_PARAM(i, local) mn_pages_free(local->weights[i], block_bytes(local, i));
    free(local->weights);
    free(local->gradients);
    free(local->history);
    free(local);
}

void mn_local_steps_show(struct mn_local_steps *local) {
    EACH_PARAM(i, local) {
        memcpy(monsoon_weights(local->session, i), local->weights[i], bytes_of(local, i));
    }
}

static void replace(struct mn_local_steps *local, size_t index) {
    memcpy(local->weights[index], monsoon_weights(local->session, index), bytes_of(local, index));
}

void mn_local_steps_adopt(struct mn_local_steps *local) {
    EACH_PARAM(i, local) replace(local, i);
    local->is_apart = false;
}

static int do_turn(struct mn_local_steps *local, enum monsoon_turn_kind kind, size_t index) {
    if (kind == MONSOON_REPLACE) replace(local, index);
    if (kind == MONSOON_REPLACE || !local->is_apart || rule_at(local, index) == MONSOON_FROZEN)
        return MONSOON_OK;
    float *shared = monsoon_gradient(local->session, index);
    if (kind == MONSOON_MERGE) {
        mn_blend(count_of(local, index), 1, local->weights[index], 1, shared);
        return MONSOON_OK;
    }
    memcpy(shared, local->weights[index], bytes_of(local, index));
    return monsoon_give(local->session, index);
}

int mn_local_steps_exchange(struct mn_local_steps *local, enum monsoon_urgency urgency,
                            struct mn_error *err) {
    struct monsoon_turn turn;
    do {
        int code = monsoon_exchange(local->session, urgency, &turn, MONSOON_FOREVER);
        bool has_turn = code == MONSOON_OK && turn.kind != MONSOON_TRAIN;
        for (size_t i = turn.first_tensor; has_turn && code == MONSOON_OK && i < turn.end_tensor;
             i++)
            code = do_turn(local, turn.kind, i);
        MN_TRY(mn_client_check(local->session, code, err));
    } while (turn.kind != MONSOON_TRAIN);
    local->is_apart &= urgency == MONSOON_IF_DUE;
    return MN_OK;
}

static float clipping_scale(const struct mn_local_steps *local, float limit) {
    double squares = 0;
    EACH_PARAM(i, local) {
        if (limit > 0 && rule_at(local, i) == MONSOON_LEARNED)
            squares += mn_squared_norm(count_of(local, i), local->gradients[i]);
    }
    return limit > 0 && sqrt(squares) > limit ? (float)(limit / sqrt(squares)) : 1;
}

static void step_param(struct mn_local_steps *local, size_t index,
                       const struct monsoon_step *numbers) {
    const struct mn_net_training *training = local->training;
    const struct mn_optimizer *optimizer = mn_optimizer_of(training->method);
    const struct mn_param *param = param_at(local, index);
    uint64_t earlier = local->steps;
    if (training->options->snapshot_path) earlier += (uint64_t)training->origin.iteration;
    struct mn_tensor_step step = {
        .numbers = {.rate = numbers->rate,
                    .momentum = optimizer->has_momentum ? numbers->momentum : 0,
                    .square_decay = numbers->square_decay,
                    .epsilon = numbers->epsilon,
                    .l2_decay = numbers->l2_decay * param->decay_mult,
                    .l1_decay = numbers->l1_decay * param->decay_mult},
        .rate_scale = param->lr_mult,
        .gradient_scale = numbers->gradient_scale,
        .iteration = earlier,
        .count = count_of(local, index),
        .gradient = local->gradients[index],
        .weights = local->weights[index],
        .steps = &earlier,
        .workers = 1};
    for (size_t j = 0; j < optimizer->state_arrays; j++)
        step.state[j] = local->history[j * training->params->param_count + index];
    optimizer->step(&step);
}

int mn_local_steps_take(struct mn_local_steps *local, const struct monsoon_step *step,
                        uint64_t iteration, uint32_t workers, struct mn_error *err) {
    const struct mn_net_training *training = local->training;
    if (local->steps == 0) {
        mn_flush_subnormals();
        local->is_late =
            iteration > (uint64_t)training->origin.iteration + (uint64_t)FIRST_LEASES * workers;
    }
    struct monsoon_step numbers = *step;
    numbers.gradient_scale *= clipping_scale(local, step->clip_norm);
    if (local->is_late && is_adaptive(training) && local->steps < WARM_UP_STEPS)
        numbers.rate *= (float)(local->steps + 1) / WARM_UP_STEPS;
    EACH_PARAM(i, local) {
        if (rule_at(local, i) == MONSOON_LEARNED) step_param(local, i, &numbers);
        if (rule_at(local, i) != MONSOON_RUNNING) continue;
        float keep = powf(param_at(local, i)->keep, (float)training->settings->iter_size);
        mn_blend(count_of(local, i), keep, local->weights[i], 1, local->gradients[i]);
    }
    local->steps++;
    local->is_apart = true;
    return mn_client_check(local->session, monsoon_stepped(local->session), err);
}

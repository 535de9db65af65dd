/* The check before timing: a sync job's first round must move the weights as it does in here. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "bench/harness/step.h"
#include "bench/harness/train.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/net_files.h"
#include "worker/engine/trainer/recorder.h"

enum { MOST_WORKERS = 2 };

/* The rate is chosen to take this part off the loss, so that a lost update stands out. */
static const double planned_fall = 0.05;

struct expectation {
    int64_t workers;
    float rate;
    float losses[MOST_WORKERS + 1]; /* of the first round's tickets, and of the one after */
};

static bool is_learned(const struct mn_param *param) {
    return !param->is_statistic && param->lr_mult != 0;
}

static float choose_rate(const struct mn_bench_step *step) {
    const struct mn_param_table *table = mn_net_params(step->net);
    double slope = 0;
    for (size_t i = 0; i < table->param_count; i++)
        if (is_learned(&table->params[i]))
            slope +=
                fabsf(table->params[i].lr_mult) *
                mn_squared_norm(mn_learned_count(&table->params[i]), step->gradients.values[i]);
    return slope > 0 ? (float)fmin(planned_fall * fabsf(step->loss) / slope, 1) : 1;
}

static int compute(struct mn_bench_step *step, struct expectation *expected, struct mn_error *err) {
    /* Which worker's state a later batch would start from is not known. */
    if (mn_net_carries_state(step->net)) expected->workers = 1;
    expected->rate = choose_rate(step);
    expected->losses[0] = step->loss;
    uint64_t batch = 1;
    for (; batch < (uint64_t)expected->workers; batch++)
        MN_TRY(mn_net_run(step->net, &(struct mn_pass){batch, .accumulate = true},
                          &expected->losses[batch], err));
    const struct mn_param_table *table = mn_net_params(step->net);
    for (size_t i = 0; i < table->param_count; i++)
        if (is_learned(&table->params[i]))
            mn_blend(mn_learned_count(&table->params[i]), 1, step->weights.values[i],
                     -expected->rate * table->params[i].lr_mult / (float)expected->workers,
                     step->gradients.values[i]);
    return mn_net_run(step->net, &(struct mn_pass){.batch = batch}, &expected->losses[batch], err);
}

static int expect(const struct mn_training_options *options, bool is_local,
                  struct expectation *expected, bool *was_possible, bool *is_old_style,
                  struct mn_error *err) {
    struct mn_solver_spec *solver;
    MN_TRY(mn_solver_spec_read(options->solver_path, options->overrides, options->override_count,
                               &solver, err));
    *is_old_style = mn_solver_spec_settings(solver)->has_solver_type;
    struct mn_bench_step_config config = {mn_solver_spec_train_net(solver), options->weights_paths,
                                          .device.kind = MN_DEVICE_CPU, .backward = true,
                                          .shuffle = options->shuffle};
    struct mn_bench_step step = {0};
    *was_possible = is_local || mn_net_is_at_hand(config.spec);
    int code = *was_possible ? mn_bench_step_open(&step, &config, err) : MN_OK;
    if (code == MN_OK && *was_possible) code = compute(&step, expected, err);
    mn_bench_step_close(&step);
    mn_solver_spec_free(solver);
    return code;
}

static double find_loss(const json_t *records, int64_t number) {
    for (size_t i = 0; i < json_array_size(records); i++) {
        const json_t *tickets = json_object_get(json_array_get(records, i), "tickets");
        for (size_t j = 0; j < json_array_size(tickets); j++) {
            const json_t *ticket = json_array_get(tickets, j);
            if (mn_ticket_field(ticket, MN_TICKET_NUMBER) == (double)number)
                return mn_ticket_field(ticket, MN_TICKET_LOSS);
        }
    }
    return NAN;
}

static int compare(const struct expectation *expected, const struct mn_training_options *options,
                   const json_t *records, struct mn_error *err) {
    static const double tolerances[] = {
        [MN_PRECISION_F32] = 1e-3, [MN_PRECISION_TF32] = 1e-2, [MN_PRECISION_BF16] = 5e-2};
    double tolerance =
        fmax(tolerances[options->device.precision], options->codec == MONSOON_F32 ? 0 : 1e-2);
    for (int64_t i = 0; i <= expected->workers; i++) {
        double loss = find_loss(records, i), right = expected->losses[i];
        if (!(fabs(loss - right) <= tolerance * fmax(fabs(right), fabsf(expected->losses[0]))))
            return mn_fail(err, MN_ECLUSTER,
                           "the job's result is wrong: the loss of batch %" PRId64
                           ", %s the first update, is %.6g there and %.6g here",
                           i, i < expected->workers ? "before" : "after", loss, right);
    }
    return MN_OK;
}

static int perform(const struct mn_train_bench *bench, struct mn_train_run run,
                   const struct expectation *expected, bool is_old_style, struct mn_error *err) {
    char rate[48], seed[32];
    snprintf(rate, sizeof rate, "--set=base_lr=%.9g", expected->rate);
    snprintf(seed, sizeof seed, "--set=random_seed=%d", MN_BENCH_SEED);
    const char *plain_sgd[] = {is_old_style ? "--set=solver_type=SGD" : "--set=type=SGD",
                               rate,
                               seed,
                               "--set=lr_policy=fixed",
                               "--set=momentum=0",
                               "--set=weight_decay=0",
                               "--set=clip_gradients=-1",
                               "--set=iter_size=1",
                               "--consistency=sync",
                               "--max-iter=2",
                               NULL};
    run.workers = expected->workers;
    run.records = json_array();
    struct mn_bench_job job;
    int code = mn_train_bench_parse(bench, &run, plain_sgd, &job, err);
    if (code == MN_OK) code = mn_train_bench_run(bench, &job.flags, false, &run, err);
    if (code == MN_OK) code = compare(expected, &job.flags.training, run.records, err);
    mn_train_flags_release(&job.flags);
    json_decref(run.records);
    return code;
}

int mn_train_bench_rehearse(const struct mn_train_bench *bench, struct mn_train_run run,
                            bool *was_checked, struct mn_error *err) {
    struct expectation expected = {.workers = MN_MIN(run.workers, MOST_WORKERS)};
    struct mn_bench_job job;
    bool is_old_style = false;
    int code = mn_train_bench_parse(bench, &run, (const char *[]){NULL}, &job, err);
    if (code == MN_OK)
        code = expect(&job.flags.training, !bench->cluster_path, &expected, was_checked,
                      &is_old_style, err);
    mn_train_flags_release(&job.flags);
    return code == MN_OK && *was_checked ? perform(bench, run, &expected, is_old_style, err) : code;
}

/* The first lines of a job's log. */
#include <inttypes.h>
#include <stdio.h>

#include "kernels/optimizers/recipe.h"
#include "lib/base/memory.h"
#include "worker/engine/trainer/parts.h"

static const char *plural(uint32_t count) {
    return count == 1 ? "" : "s";
}

static void describe_recipe(struct mn_trainer *trainer) {
    const struct monsoon_job *job = &trainer->job;
    bool is_adadelta = trainer->training->method == MONSOON_CAFFE_ADADELTA;
    float momentum = is_adadelta ? 0 : trainer->training->settings->momentum;
    float rate_scale = is_adadelta ? mn_recipe_adadelta_rate_scale(job->workers) : 1;
    char scaling[48] = "", clipping[80] = "";
    if (rate_scale < 1) snprintf(scaling, sizeof scaling, "rate times %.3g, ", rate_scale);
    if (job->spike_limit > 0)
        snprintf(clipping, sizeof clipping, ", gradients clipped at %.2g times their running mean",
                 job->spike_limit);
    mn_trainer_note(trainer,
                    "Async, staleness up to %" PRIu64 ": momentum %.4g per worker, %srate warm-up "
                    "over %" PRIu64 " iterations%s%s (--plain-async turns these off)",
                    job->staleness_bound, mn_recipe_momentum(job->workers, momentum), scaling,
                    job->warm_up_iterations, clipping,
                    mn_recipe_damps(job->workers, false) ? ", strongest directions damped" : "");
}

static void describe_consistency(struct mn_trainer *trainer) {
    const struct monsoon_job *job = &trainer->job;
    if (job->workers == 1) return;
    if (job->is_sync)
        mn_trainer_note(trainer, "Sync: an iteration averages the gradients of %" PRIu32 " workers",
                        job->workers);
    else if (job->warm_up_iterations == 0)
        mn_trainer_note(trainer,
                        "Plain async: the solver as it stands, with staleness up to %" PRIu64,
                        job->staleness_bound);
    else
        describe_recipe(trainer);
}

static void warn_about_net(struct mn_trainer *trainer) {
    const struct mn_net *net = trainer->training->net;
    if (trainer->job.workers > 1 && mn_net_carries_state(net))
        mn_trainer_note(trainer,
                        "Warning: each worker carries its own recurrent state from batch to "
                        "batch, so a sequence must not span batches: begin each with cont 0, "
                        "or use one worker");
    if (mn_net_blocking_flatten(net))
        mn_trainer_note(
            trainer,
            "Warning: as in Caffe, the gradient from Flatten layer \"%s\" is lost in the "
            "layer that makes its bottom; use a Reshape in its place",
            mn_net_blocking_flatten(net));
}

/* None of these changes the weights, so a note will do. */
static void describe_unheeded_fields(struct mn_trainer *trainer) {
    const Caffe__SolverParameter *settings = trainer->training->settings;
    const Caffe__NetParameter *net =
        mn_net_spec_net(mn_solver_spec_train_net(trainer->training->solver));
    bool wants_cpu = settings->solver_mode == CAFFE__SOLVER_PARAMETER__SOLVER_MODE__CPU;
    bool has_cpu = !mn_device_is_gpu(trainer->device);
    const struct {
        bool is_set;
        const char *field, *instead;
    } fields[] = {
        {settings->has_solver_mode && wants_cpu != has_cpu, "solver_mode",
         "--device chooses where to compute"},
        {settings->device_id != 0, "device_id",
         "tasks take the GPUs in turn; choose those with CUDA_VISIBLE_DEVICES"},
        {settings->snapshot_format == CAFFE__SOLVER_PARAMETER__SNAPSHOT_FORMAT__HDF5,
         "snapshot_format", "snapshots are binary protobuf, which Caffe reads too"},
        {settings->snapshot_diff, "snapshot_diff", "snapshots hold no gradients"},
        {settings->debug_info || net->debug_info, "debug_info",
         "`monsoon features` writes the values of any blob"},
        {!settings->layer_wise_reduce, "layer_wise_reduce",
         "a gradient is sent as soon as it can be"},
    };
    for (size_t i = 0; i < MN_COUNT(fields); i++)
        if (fields[i].is_set)
            mn_trainer_note(trainer, "Ignoring %s: %s", fields[i].field, fields[i].instead);
}

static void explain_device(struct mn_trainer *trainer) {
    const char *why = mn_device_why_no_gpu(trainer->device);
    enum mn_precision precision = trainer->training->options->device.precision;
    if (why && !trainer->device->gpu_would_not_open)
        mn_trainer_note(trainer, "--device auto chose the CPU: %s", why);
    if (precision != MN_PRECISION_F32 && !mn_device_is_gpu(trainer->device))
        mn_trainer_note(trainer, "--precision %s is for a GPU; the CPU computes in f32",
                        mn_precision_names[precision]);
}

void mn_trainer_introduce(struct mn_trainer *trainer) {
    const struct mn_training *training = trainer->training;
    const struct monsoon_job *job = &trainer->job;
    size_t values = 0;
    for (size_t i = 0; i < training->params->param_count; i++)
        values += mn_shape_count(&training->params->params[i].shape);
    const char *name = training->params->net_name;
    mn_trainer_note(trainer,
                    "Training %s (%zu parameters, seed %" PRIu64 ") with %" PRIu32 " worker%s on %s"
                    " and %" PRIu32 " server%s over %s",
                    name && *name ? name : "the net", values, training->seed, job->workers,
                    plural(job->workers), mn_device_description(trainer->device), job->servers,
                    plural(job->servers),
                    job->local_servers == job->servers ? "shared memory" : "TCP");
    explain_device(trainer);
    describe_consistency(trainer);
    describe_unheeded_fields(trainer);
    warn_about_net(trainer);
}

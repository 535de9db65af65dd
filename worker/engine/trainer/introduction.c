#include "worker/engine/trainer/introduction.h"

#include <inttypes.h>
#include <stdio.h>

#include "kernels/optimizers/recipe.h"
#include "lib/base/memory.h"
#include "worker/engine/trainer/client_calls.h"
#include "worker/engine/trainer/local_steps.h"

static const char *plural(uint32_t count) {
    return count == 1 ? "" : "s";
}

static void describe_recipe(const struct mn_introduction *about) {
    const struct monsoon_job *job = &about->job;
    bool is_adadelta = about->training->method == MONSOON_CAFFE_ADADELTA;
    float momentum = is_adadelta ? 0 : about->training->settings->momentum;
    float rate_scale = is_adadelta ? mn_recipe_adadelta_rate_scale(job->workers) : 1;
    char scaling[48] = "", clipping[80] = "";
    if (rate_scale < 1) snprintf(scaling, sizeof scaling, "rate times %.3g, ", rate_scale);
    if (job->spike_limit > 0)
        snprintf(clipping, sizeof clipping, ", gradients clipped at %.2g times their running mean",
                 job->spike_limit);
    mn_client_note(about->session,
                   "Async, staleness up to %" PRIu64 ": momentum %.4g per worker, %srate warm-up "
                   "over %" PRIu64 " iterations%s%s (--plain-async turns these off)",
                   job->staleness_bound, mn_recipe_momentum(job->workers, momentum), scaling,
                   job->warm_up_iterations, clipping,
                   mn_recipe_damps(job->workers, false) ? ", strongest directions damped" : "");
}

static void describe_consistency(const struct mn_introduction *about) {
    const struct monsoon_job *job = &about->job;
    if (job->workers == 1) return;
    if (about->training->options->has_local_steps)
        mn_client_note(about->session,
                       "Local steps: each worker runs the solver by itself, with a mean after each "
                       "of its first %" PRIu64 " steps",
                       mn_local_steps_start(about->training, job->workers));
    else if (job->is_sync)
        mn_client_note(about->session,
                       "Sync: an iteration averages the gradients of %" PRIu32 " workers",
                       job->workers);
    else if (job->warm_up_iterations == 0)
        mn_client_note(about->session,
                       "Plain async: the solver as it stands, with staleness up to %" PRIu64,
                       job->staleness_bound);
    else
        describe_recipe(about);
}

static void warn_about_net(const struct mn_introduction *about) {
    const struct mn_net *net = about->training->net;
    if (about->job.workers > 1 && mn_net_carries_state(net))
        mn_client_note(about->session,
                       "Warning: each worker carries its own recurrent state from batch to "
                       "batch, so a sequence must not span batches: begin each with cont 0, "
                       "or use one worker");
    if (mn_net_blocking_flatten(net))
        mn_client_note(
            about->session,
            "Warning: as in Caffe, the gradient from Flatten layer \"%s\" is lost in the "
            "layer that makes its bottom; use a Reshape in its place",
            mn_net_blocking_flatten(net));
}

/* None of these changes the weights, so a note will do. */
static void describe_unheeded_fields(const struct mn_introduction *about) {
    const Caffe__SolverParameter *settings = about->training->settings;
    const Caffe__NetParameter *net =
        mn_net_spec_net(mn_solver_spec_train_net(about->training->solver));
    bool wants_cpu = settings->solver_mode == CAFFE__SOLVER_PARAMETER__SOLVER_MODE__CPU;
    bool has_cpu = !mn_device_is_gpu(about->device);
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
            mn_client_note(about->session, "Ignoring %s: %s", fields[i].field, fields[i].instead);
}

static void explain_device(const struct mn_introduction *about) {
    const char *why = mn_device_why_no_gpu(about->device);
    enum mn_precision precision = about->training->options->device.precision;
    if (why && !about->device->gpu_would_not_open)
        mn_client_note(about->session, "--device auto chose the CPU: %s", why);
    if (precision != MN_PRECISION_F32 && !mn_device_is_gpu(about->device))
        mn_client_note(about->session, "--precision %s is for a GPU; the CPU computes in f32",
                       mn_precision_names[precision]);
}

void mn_introduce_job(const struct mn_introduction *about) {
    const struct mn_net_training *training = about->training;
    const struct monsoon_job *job = &about->job;
    size_t values = 0;
    for (size_t i = 0; i < training->params->param_count; i++)
        values += mn_shape_count(&training->params->params[i].shape);
    const char *name = training->params->net_name;
    mn_client_note(about->session,
                   "Training %s (%zu parameters, seed %" PRIu64 ") with %" PRIu32 " worker%s on %s"
                   " and %" PRIu32 " server%s over %s",
                   name && *name ? name : "the net", values, training->seed, job->workers,
                   plural(job->workers), mn_device_description(about->device), job->servers,
                   plural(job->servers),
                   job->local_servers == job->servers ? "shared memory" : "TCP");
    explain_device(about);
    describe_consistency(about);
    describe_unheeded_fields(about);
    warn_about_net(about);
}

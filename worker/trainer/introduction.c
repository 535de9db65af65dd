/* The first lines of a job's log. */
#include <inttypes.h>

#include "worker/trainer/parts.h"

static const char *plural(uint32_t count) {
    return count == 1 ? "" : "s";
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
        mn_trainer_note(trainer,
                        "Async, staleness up to %" PRIu64 ": %srate warm-up over %" PRIu64
                        " iterations, gradients clipped at %.2g times their running mean "
                        "(--plain-async turns these off)",
                        job->staleness_bound,
                        job->momentum_per_worker ? "momentum per worker, " : "",
                        job->warm_up_iterations, job->spike_limit);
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
    describe_consistency(trainer);
    warn_about_net(trainer);
}

/* The built-in task: trains a Caffe net through the public client library. */
#pragma once

#include "worker/engine/trainer/training.h"

/* Runs until the job ends. A failure is reported to the job, which then fails; `*was_reported`
 * says so, since whoever watches the job will show it. */
int mn_trainer_run(const struct mn_net_training_options *options, bool *was_reported,
                   struct mn_error *err);

/* The flags of a training job. `train` reads them, and so does each task that it starts. */
#pragma once

#include "cli/flags.h"
#include "proto/message.h"
#include "worker/trainer/training.h"

struct mn_train_flags {
    struct mn_training_options training;
    Mn__JobSpec job; /* all but its name, command and folder */

    struct mn_words overrides;
    char max_iter_override[32];
};

/* Release `*flags` whatever this returns. */
int mn_train_flags_parse(int argc, char **argv, struct mn_train_flags *flags, struct mn_error *err);
void mn_train_flags_release(struct mn_train_flags *flags);

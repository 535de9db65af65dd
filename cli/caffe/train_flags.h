/* The flags of a training job. `train` and `submit` read them, and so does each of the job's tasks.
 */
#pragma once

#include "cli/flags.h"
#include "proto/message.h"
#include "worker/engine/trainer/training.h"

extern const char *const mn_codec_names[];

struct mn_train_flags {
    struct mn_net_training_options training;
    Mn__JobSpec job;       /* all but its name, user, command and folder */
    struct mn_words words; /* that gave these flags */

    int64_t threads; /* as given, or 0 */

    struct mn_words tables, overrides;
};

/* `usage` has the command's own flags. Release `*flags` whatever this returns. */
int mn_train_flags_parse(const struct mn_usage *usage, int argc, char **argv,
                         struct mn_train_flags *flags, struct mn_error *err);
void mn_train_flags_release(struct mn_train_flags *flags);

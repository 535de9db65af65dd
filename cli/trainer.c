/* The command that a worker runs as a training job's task. It is not for people. */
#include "worker/trainer/trainer.h"

#include "cli/commands.h"
#include "cli/train_flags.h"

int mn_command_trainer(int argc, char **argv, struct mn_error *err) {
    struct mn_train_flags flags;
    bool was_reported = false;
    const struct mn_usage usage = {
        "trainer", "FLAGS", "Runs one task of a training job.", "monsoon train --help", NULL, NULL};
    int code = mn_train_flags_parse(&usage, argc, argv, &flags, err);
    if (code == MN_OK) code = mn_trainer_run(&flags.training, &was_reported, err);
    mn_train_flags_release(&flags);
    return was_reported ? MN_FAILURE_SHOWN : code;
}

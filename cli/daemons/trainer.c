/* The command that a worker runs as a training job's task. It is not for people. */
#include "worker/engine/trainer/trainer.h"

#include <stdlib.h>

#include "cli/caffe/follow_ups.h"
#include "cli/caffe/train_flags.h"
#include "cli/commands.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/runner/isolation/view.h"

int mn_command_trainer(int argc, char **argv, struct mn_error *err) {
    struct mn_train_flags flags;
    bool was_reported = false;
    struct mn_follow_ups ups = {0}; /* the job's later steps carry them out */
    const struct mn_flag ignored[] = {MN_FOLLOW_UP_FLAGS(ups), {0}};
    const struct mn_usage usage = {.command = "trainer",
                                   .synopsis = "FLAGS",
                                   .about = "Runs one task of a training job.",
                                   .example = "monsoon train --help",
                                   .flags = ignored};
    /* --cores sets the default, and a --threads after it has the last word. */
    const char *cores = getenv("MONSOON_CORES"), *output_folder = mn_task_enter();
    struct mn_words words = {0};
    int64_t threads;
    if (cores && mn_parse_integer(cores, &threads))
        mn_words_format(&words, "--threads=%d", (int)MN_MIN(threads, 1024));
    for (int i = 0; i < argc; i++) mn_words_add(&words, argv[i]);
    int code = mn_train_flags_parse(&usage, (int)words.count, (char **)words.items, &flags, err);
    if (output_folder) flags.training.output_folder = output_folder;
    if (code == MN_OK) code = mn_trainer_run(&flags.training, &was_reported, err);
    mn_train_flags_release(&flags);
    mn_words_release(&words);
    return was_reported ? MN_FAILURE_SHOWN : code;
}

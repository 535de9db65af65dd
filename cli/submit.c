#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/follow.h"
#include "cli/remote.h"
#include "cli/train_job.h"

struct submission {
    struct mn_remote remote;
    struct mn_words positional;
    const char *name;
    bool waits, follows;
};

static int submit(struct submission *submission, struct mn_train_flags *flags,
                  struct mn_train_job *job, struct mn_error *err) {
    const struct mn_words *words = &submission->positional;
    if (words->count > 1 || (words->count == 1 && strcmp(words->items[0], "train") != 0))
        return mn_fail(err, MN_EUSAGE, "unexpected argument \"%s\"; see `monsoon submit --help`",
                       words->items[words->count - 1]);
    struct mn_remote *remote = &submission->remote;
    MN_TRY(mn_remote_open(remote, err));
    MN_TRY(mn_train_job_prepare(flags, job, err));
    if (submission->name) job->spec.name = (char *)submission->name;

    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(SUBMIT, submit, &job->spec), &response, err));
    printf("%" PRIu64 "\n", response->job->id);
    fflush(stdout);
    struct mn_follow_config follow = {remote->control, response->job->id, remote->deadline_ms,
                                      .log = submission->follows ? MN_LOG_WITH_PROGRESS
                                                                 : MN_LOG_NOWHERE,
                                      .cluster_path = remote->cluster_path};
    return submission->waits || submission->follows ? mn_follow_job(&follow, err) : MN_OK;
}

int mn_command_submit(int argc, char **argv, struct mn_error *err) {
    struct submission submission = {0};
    const struct mn_flag own[] = {
        MN_REMOTE_FLAGS(submission.remote),
        {"name", "NAME", "For lists of jobs (default: the solver's file name)",
         .text = &submission.name},
        {"wait", NULL, "Exit when the job ends, with 0 only if it succeeded",
         .present = &submission.waits},
        {"follow", NULL, "Likewise, showing its log and progress", .present = &submission.follows},
        {0},
    };
    const struct mn_usage usage = {
        "submit",
        "[train] --solver FILE [FLAGS]",
        "Queues a training job on a standing cluster, and prints its id. Its tasks run in this "
        "working directory,\nwhich the workers must share. --workers and --servers also take "
        "MIN:MAX.",
        "monsoon submit --cluster cluster.json --solver solver.prototxt --workers 2:8 --servers 2 "
        "--replicas 2",
        own,
        &submission.positional};
    struct mn_train_flags flags;
    struct mn_train_job job = {0};
    int code = mn_train_flags_parse(&usage, argc, argv, &flags, err);
    if (code == MN_OK) code = submit(&submission, &flags, &job, err);
    mn_train_job_release(&job);
    mn_train_flags_release(&flags);
    mn_control_close(submission.remote.control);
    free(submission.positional.items);
    return code;
}

#include "cli/commands.h"
#include "cli/follow.h"
#include "cli/remote.h"

static int print_log(struct mn_remote *remote, uint64_t job, struct mn_error *err) {
    Mn__Watch watch = {MN_MESSAGE(watch), job, 0};
    for (;;) {
        const Mn__Response *response;
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(WATCH, watch, &watch), &response, err));
        if (response->job->n_notes == 0) return MN_OK;
        for (size_t i = 0; i < response->job->n_notes; i++)
            mn_print_line("%s", response->job->notes[i]);
        watch.notes_seen = response->job->note_count;
    }
}

int mn_command_logs(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    bool follows = false;
    const struct mn_flag flags[] = {
        MN_REMOTE_FLAGS(remote),
        {"follow", NULL, "Go on until the job ends, and exit as `wait` does", .present = &follows},
        {0}};
    const struct mn_usage usage = {"logs",
                                   "ID [FLAGS]",
                                   "Prints the latest lines of a job's log.",
                                   "monsoon logs 7 --follow --cluster cluster.json",
                                   flags,
                                   NULL};
    struct mn_follow_config follow = {.log = MN_LOG_TO_OUTPUT};
    int code = mn_remote_start_with_job(&remote, usage, argc, argv, &follow.job, err);
    follow.control = remote.control;
    follow.deadline_ms = remote.deadline_ms;
    if (code == MN_OK)
        code = follows ? mn_follow_job(&follow, err) : print_log(&remote, follow.job, err);
    mn_control_close(remote.control);
    return code;
}

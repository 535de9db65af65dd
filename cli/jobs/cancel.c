#include <inttypes.h>

#include "cli/commands.h"
#include "cli/jobs/job_status.h"
#include "cli/jobs/remote.h"

static int cancel(struct mn_remote *remote, uint64_t job, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(CANCEL, cancel, job), &response, err));
    MN_TRY(
        mn_remote_await(remote, job, mn_job_has_ended, "write its last weights", &response, err));
    if (response->job->state != MN__JOB_STATUS__STATE__CANCELLED)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has already %s", job,
                       mn_job_state_name(response->job->state));
    mn_job_status_print(response->job, remote->as_json);
    return MN_OK;
}

int mn_command_cancel(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    const struct mn_usage usage = {
        .command = "cancel",
        .synopsis = "ID [FLAGS]",
        .about =
            "Stops a job's tasks, and keeps its last weights for `export` and `resubmit --resume`.",
        .example = "monsoon cancel 7 --cluster cluster.json",
        .flags = flags};
    uint64_t job;
    int code = mn_remote_start_with_job(&remote, usage, argc, argv, &job, err);
    if (code == MN_OK) code = cancel(&remote, job, err);
    mn_control_close(remote.control);
    return code;
}

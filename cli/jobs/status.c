#include "cli/commands.h"
#include "cli/jobs/job_status.h"
#include "cli/jobs/remote.h"

int mn_command_status(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    const struct mn_usage usage = {.command = "status",
                                   .synopsis = "ID [FLAGS]",
                                   .about =
                                       "Shows how a job stands, and why if it waits or has failed.",
                                   .example = "monsoon status 7 --cluster cluster.json",
                                   .flags = flags};
    Mn__Watch watch = {MN_MESSAGE(watch), .notes_seen = UINT64_MAX, .has_wants_details = true,
                       .wants_details = true};
    const Mn__Response *response;
    int code = mn_remote_start_with_job(&remote, usage, argc, argv, &watch.job, err);
    if (code == MN_OK)
        code = mn_remote_ask(&remote, MN_REQUEST(WATCH, watch, &watch), &response, err);
    if (code == MN_OK) mn_job_status_print(response->job, remote.as_json);
    mn_control_close(remote.control);
    return code;
}

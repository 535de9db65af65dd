#include <inttypes.h>

#include "cli/commands.h"
#include "cli/jobs/follow.h"
#include "cli/jobs/remote.h"
#include "lib/base/log.h"

int mn_command_wait(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    const struct mn_usage usage = {.command = "wait",
                                   .synopsis = "ID [FLAGS]",
                                   .about = "Waits for a job to end, and exits with 0 only if it "
                                            "succeeded. Ctrl-C leaves it running.",
                                   .example = "monsoon wait 7 --cluster cluster.json",
                                   .flags = flags};
    struct mn_follow_config follow = {.log = MN_LOG_NOWHERE};
    int code = mn_remote_start_with_job(&remote, usage, argc, argv, &follow.job, err);
    follow.control = remote.control;
    follow.cluster_path = remote.cluster_path;
    follow.deadline_ms = remote.deadline_ms;
    follow.prints_json = remote.as_json;
    if (code == MN_OK) code = mn_follow_job(&follow, err);
    if (code == MN_OK && !remote.as_json)
        mn_log("Job %" PRIu64 " succeeded; `monsoon fetch %" PRIu64 "` brings any outputs",
               follow.job, follow.job);
    mn_control_close(remote.control);
    return code;
}

#include <inttypes.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/job_status.h"
#include "cli/jobs/remote.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"

enum { LOOK_US = 20000, COMPLAINT_MS = 5000 };

static int save(struct mn_remote *remote, uint64_t id, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(SAVE, save, id), &response, err));
    uint32_t ours = response->job->saves_asked;
    Mn__Watch watch = {MN_MESSAGE(watch), .job = id, .notes_seen = UINT64_MAX};
    int64_t complaint_ms = mn_now_ms() + COMPLAINT_MS;
    while (response->job->saves_done < ours && !mn_job_has_ended(response->job)) {
        if (mn_now_ms() + 2 * LOOK_US / 1000 >= remote->deadline_ms)
            return mn_fail(err, MN_ETIMEOUT,
                           "timed out waiting for job %" PRIu64 ", which will still save", id);
        if (mn_now_ms() >= complaint_ms) {
            mn_log("Still waiting for job %" PRIu64 " to save%s%s", id,
                   *response->job->reason ? ": " : "", response->job->reason);
            complaint_ms += COMPLAINT_MS;
        }
        usleep(LOOK_US);
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(WATCH, watch, &watch), &response, err));
    }
    const Mn__JobStatus *job = response->job;
    bool is_saved = job->saves_done >= ours;
    if (!is_saved && job->state != MN__JOB_STATUS__STATE__SUCCEEDED)
        return mn_fail(err, MN_ECLUSTER, "job %" PRIu64 " ended before it could save: %s", id,
                       job->reason);
    if (is_saved && job->save_failure)
        return mn_fail(err, MN_ECLUSTER, "job %" PRIu64 " could not save: %s", id,
                       job->save_failure);
    if (is_saved && job->checkpoint_failure)
        mn_log("The snapshot is saved, but the servers wrote no checkpoint: %s",
               job->checkpoint_failure);
    if (remote->as_json)
        mn_job_status_print(job, true);
    else if (!is_saved)
        mn_print_line("Job %" PRIu64 " has succeeded meanwhile, so its outputs are complete", id);
    else if (job->has_saved_iteration)
        mn_print_line("Job %" PRIu64 " has saved iteration %" PRIu64, id, job->saved_iteration);
    else
        mn_print_line("Job %" PRIu64 " has saved its outputs", id);
    return MN_OK;
}

int mn_command_save(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    const struct mn_usage usage = {
        .command = "save",
        .synopsis = "ID [FLAGS]",
        .about =
            "Has a running job take a snapshot now, or a command deliver the outputs that it has "
            "so far,\nand waits for that. The job goes on.",
        .example = "monsoon save 7 --cluster cluster.json",
        .flags = flags};
    uint64_t job;
    int code = mn_remote_start_with_job(&remote, usage, argc, argv, &job, err);
    if (code == MN_OK) code = save(&remote, job, err);
    mn_control_close(remote.control);
    return code;
}

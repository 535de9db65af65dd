/* The commands that take a job's id and nothing else: status, wait, cancel and save. */
#include <inttypes.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/follow.h"
#include "cli/jobs/job_status.h"
#include "cli/jobs/remote.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"

enum { LOOK_US = 20000, COMPLAINT_MS = 5000 };

static int show_status(struct mn_remote *remote, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask_details(remote, &response, err));
    mn_job_status_print(response->job, remote->as_json);
    return MN_OK;
}

int mn_command_status(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {.command = "status",
                                   .synopsis = "ID [FLAGS]",
                                   .about =
                                       "Shows how a job stands, and why if it waits or has failed.",
                                   .example = "monsoon status 7 --cluster cluster.json"};
    return mn_remote_run(usage, MN_TAKES_JOB, show_status, argc, argv, err);
}

static int await_end(struct mn_remote *remote, struct mn_error *err) {
    MN_TRY(mn_follow_job(&(struct mn_follow_config){remote, .prints_json = remote->as_json}, err));
    if (!remote->as_json)
        mn_log("Job %" PRIu64 " succeeded; `monsoon fetch %" PRIu64 "` brings any outputs",
               remote->job, remote->job);
    return MN_OK;
}

int mn_command_wait(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {.command = "wait",
                                   .synopsis = "ID [FLAGS]",
                                   .about = "Waits for a job to end, and exits with 0 only if it "
                                            "succeeded. Ctrl-C leaves it running.",
                                   .example = "monsoon wait 7 --cluster cluster.json"};
    return mn_remote_run(usage, MN_TAKES_JOB, await_end, argc, argv, err);
}

static bool has_delivered(const Mn__JobStatus *status) {
    return !status->is_delivering;
}

static int cancel(struct mn_remote *remote, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(CANCEL, cancel, remote->job), &response, err));
    MN_TRY(mn_remote_await(remote, mn_job_has_ended, "write its last weights", &response, err));
    if (response->job->state != MN__JOB_STATUS__STATE__CANCELLED)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has already %s", remote->job,
                       mn_job_state_name(response->job->state));
    bool delivers = response->job->is_delivering;
    MN_TRY(mn_remote_await(remote, has_delivered, "deliver its stopped tasks' outputs", &response,
                           err));
    if (delivers) mn_warn_of_strayed_outputs(remote);
    mn_job_status_print(response->job, remote->as_json);
    return MN_OK;
}

int mn_command_cancel(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "cancel",
        .synopsis = "ID [FLAGS]",
        .about =
            "Stops a job's tasks, and keeps its last weights for `export` and `resubmit --resume`.",
        .example = "monsoon cancel 7 --cluster cluster.json"};
    return mn_remote_run(usage, MN_TAKES_JOB, cancel, argc, argv, err);
}

static int save(struct mn_remote *remote, struct mn_error *err) {
    uint64_t id = remote->job;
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
    const struct mn_usage usage = {
        .command = "save",
        .synopsis = "ID [FLAGS]",
        .about =
            "Has a running job take a snapshot now, or a command deliver the outputs that it has "
            "so far,\nand waits for that. The job goes on.",
        .example = "monsoon save 7 --cluster cluster.json"};
    return mn_remote_run(usage, MN_TAKES_JOB, save, argc, argv, err);
}

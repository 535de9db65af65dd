#include "cli/jobs/follow.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cli/jobs/fetch.h"
#include "cli/jobs/job_status.h"
#include "cli/progress.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"

enum {
    COMPLAINT_MS = 3000,
    /* Asking often at first lets a short job end without delay. */
    FIRST_PAUSE_MS = 5,
    LONGEST_PAUSE_MS = 100,
    /* `timeout` and some terminals send one signal twice, to the process and to its group. */
    REPEAT_MS = 200,
};

struct follower {
    const struct mn_follow_config *config;
    struct pollfd signals;
    struct mn_progress *progress; /* from the first iteration on */
    Mn__Request submission;
    Mn__Watch watch;
    struct mn_artifact_client *artifacts; /* has the log, unless the job's notes are all of it */
    struct mn_log_reader log;
    int64_t stop_requested_ms, complaint_ms;
    int stop_signal;
    bool has_sent_stop;
};

static int handle_signals(struct follower *follower, struct mn_error *err) {
    for (int number; follower->config->local && (number = mn_signals_next(follower->signals.fd));) {
        if (number == SIGCHLD) {
            MN_TRY(mn_local_cluster_tend(follower->config->local, follower->progress, err));
        } else if (follower->stop_requested_ms == MN_NEVER) {
            follower->stop_requested_ms = mn_now_ms();
            follower->stop_signal = number;
            mn_progress_log(follower->progress,
                            "Stopping with a snapshot; Ctrl-C again to quit without one");
        } else if (number != SIGHUP && mn_now_ms() > follower->stop_requested_ms + REPEAT_MS) {
            return mn_fail(err, MN_ECLUSTER, "interrupted twice; no last snapshot was awaited");
        }
    }
    return MN_OK;
}

static void show_line(void *context, const struct mn_log_line *line) {
    char *text = mn_log_line_text(line);
    for (char *tab = text; (tab = strchr(tab, '\t'));) *tab = ' ';
    mn_progress_log(((struct follower *)context)->progress, "%s", text);
    free(text);
}

void mn_follow_show_training(struct mn_progress **progress, const Mn__JobStatus *status,
                             uint64_t first) {
    if (status->totals->elapsed_ms == 0) return;
    uint64_t end = status->end_iteration ? status->end_iteration : MN_NO_TOTAL;
    if (!*progress) *progress = mn_progress_new("iteration", first, end);
    mn_progress_status(*progress, "loss %.4g  %.0f samples/s", status->loss,
                       mn_job_samples_per_second(status));
    mn_progress_update(*progress, status->iteration);
}

static void show_progress(struct follower *follower, const Mn__JobStatus *status) {
    if (status->end_iteration == 0 && status->progress > 0) {
        if (!follower->progress) follower->progress = mn_progress_new("percent", 0, 100);
        mn_progress_update(follower->progress, (uint64_t)(100 * status->progress + 0.5f));
    }
    mn_follow_show_training(&follower->progress, status, status->first_iteration);
}

static void show(struct follower *follower, const Mn__JobStatus *status) {
    for (size_t i = 0; i < status->n_notes; i++)
        mn_progress_log(follower->progress, "%s", status->notes[i]);
    if (follower->watch.notes_seen != UINT64_MAX) follower->watch.notes_seen = status->note_count;
    if (mn_job_is_held_up(status, &follower->complaint_ms, COMPLAINT_MS))
        mn_progress_log(follower->progress, "Job %" PRIu64 ": %s", status->id, status->reason);
    if (follower->config->shows_log) show_progress(follower, status);
}

static int ask(struct follower *follower, Mn__Request *request, const Mn__JobStatus **status,
               struct mn_error *err) {
    const struct mn_remote *remote = follower->config->remote;
    const Mn__Response *response;
    MN_TRY(mn_control_ask(remote->control, request,
                          MN_MIN(mn_now_ms() + COMPLAINT_MS, remote->deadline_ms),
                          follower->signals.fd, &response, err));
    *status = response->job;
    return MN_OK;
}

static int conclude(const struct mn_follow_config *config, const Mn__JobStatus *status,
                    struct mn_error *err) {
    if (config->prints_json) mn_job_status_print(status, true);
    if (status->state == MN__JOB_STATUS__STATE__SUCCEEDED) return MN_OK;
    if (config->local) return mn_fail(err, MN_ECLUSTER, "%s", status->reason);
    if (status->state == MN__JOB_STATUS__STATE__CANCELLED)
        return mn_fail(err, MN_ECLUSTER, "job %" PRIu64 " was cancelled", status->id);
    return mn_fail(err, MN_ECLUSTER, "job %" PRIu64 " failed: %s", status->id, status->reason);
}

/* One exchange with the scheduler. */
static int look(struct follower *follower, bool *has_ended, struct mn_error *err) {
    const Mn__JobStatus *status;
    if (!follower->watch.job) {
        MN_TRY(ask(follower, &follower->submission, &status, err));
        follower->watch.job = status->id;
    }
    MN_TRY(ask(follower, MN_REQUEST(WATCH, watch, &follower->watch), &status, err));
    if (follower->artifacts)
        MN_TRY(
            mn_artifacts_read_log(follower->artifacts, &follower->log, show_line, follower, err));
    show(follower, status);
    *has_ended = mn_job_has_ended(status) && status->n_notes == 0 && !status->is_delivering &&
                 (!follower->artifacts || follower->log.is_complete);
    if (*has_ended && follower->config->stop_signal && status->iteration < status->end_iteration)
        *follower->config->stop_signal = follower->stop_signal;
    if (*has_ended) return conclude(follower->config, status, err);

    bool is_running = status->state == MN__JOB_STATUS__STATE__RUNNING;
    if (is_running && follower->stop_requested_ms != MN_NEVER && !follower->has_sent_stop) {
        MN_TRY(ask(follower, MN_REQUEST(STOP, stop, follower->watch.job), &status, err));
        follower->has_sent_stop = true;
    }
    return MN_OK;
}

static int follow(struct follower *follower, struct mn_error *err) {
    int64_t start_ms = mn_now_ms();
    for (;;) {
        bool has_ended = false;
        MN_TRY(handle_signals(follower, err));
        int code = look(follower, &has_ended, err);
        if (has_ended || (code != MN_OK && code != MN_ETIMEOUT)) return code;
        if (mn_now_ms() >= follower->config->remote->deadline_ms)
            return mn_fail(err, MN_ETIMEOUT, "timed out waiting for job %" PRIu64 ", which goes on",
                           follower->watch.job);
        if (code == MN_ETIMEOUT && poll(&follower->signals, 1, 0) == 0)
            mn_progress_log(follower->progress, "Still waiting: %s", err->text);
        int64_t pause_ms = FIRST_PAUSE_MS + (mn_now_ms() - start_ms) / 20;
        if (follower->artifacts && !follower->log.is_at_end) continue;
        poll(&follower->signals, 1, (int)MN_MIN(pause_ms, LONGEST_PAUSE_MS));
    }
}

void mn_warn_of_strayed_outputs(const struct mn_remote *remote) {
    struct mn_artifact_client *line;
    struct mn_artifact_listing listing;
    struct mn_error ignored;
    if (mn_dial_artifacts(remote->cluster_path, COMPLAINT_MS, &line, &ignored) != MN_OK) return;
    mn_artifacts_list(line, (struct mn_artifact_place){remote->job, MN__SHELF__OUTPUTS}, &listing,
                      &ignored);
    size_t count = 0;
    for (size_t i = 0; listing.has_destination && i < listing.count; i++)
        count += !listing.files[i]->location;
    if (count)
        mn_progress_log(NULL,
                        "%zu file%s could not be written to --output, as the job's log says; use "
                        "`monsoon fetch %" PRIu64 "`",
                        count, count == 1 ? "" : "s", remote->job);
    mn_artifact_listing_release(&listing);
    mn_artifacts_hang_up(line);
}

int mn_follow_job(const struct mn_follow_config *config, struct mn_error *err) {
    const struct mn_remote *remote = config->remote;
    struct follower follower = {
        config,
        {config->local ? config->signals : -1, POLLIN, 0},
        .submission = *MN_REQUEST(SUBMIT, submit, config->spec),
        .watch = {MN_MESSAGE(watch), .job = remote->job,
                  .notes_seen = config->shows_log && config->local ? 0 : UINT64_MAX},
        .log = {.job = remote->job},
        .stop_requested_ms = MN_NEVER,
        .complaint_ms = mn_now_ms() + COMPLAINT_MS};
    if (config->shows_log && !config->local)
        MN_TRY(mn_dial_artifacts(remote->cluster_path, COMPLAINT_MS, &follower.artifacts, err));
    int code = follow(&follower, err);
    mn_progress_free(follower.progress);
    mn_artifacts_hang_up(follower.artifacts);
    if (code == MN_OK && !config->local && !config->fetch_folder)
        mn_warn_of_strayed_outputs(remote);
    if (code != MN_OK || !config->fetch_folder) return code;
    if (mn_fetch_quietly(remote->cluster_path, remote->job, config->fetch_folder, err) == MN_OK)
        return MN_OK;
    return mn_error_prefix(
        err, "job %" PRIu64 " succeeded, but its outputs still need `monsoon fetch`", remote->job);
}

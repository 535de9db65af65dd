#include "cli/follow.h"

#include <poll.h>
#include <signal.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/process.h"
#include "cli/progress.h"
#include "client/control.h"

enum {
    ANSWER_MS = 30000,
    /* Asking often at first lets a short job end without delay. */
    FIRST_PAUSE_MS = 5,
    LONGEST_PAUSE_MS = 100,
    /* `timeout` and some terminals send one signal twice, to the process and to its group. */
    REPEAT_MS = 200,
};

struct follower {
    const struct mn_follow_config *config;
    struct mn_control *control;
    struct mn_progress *progress; /* from the first iteration on */
    uint64_t job, notes_seen;
    int64_t stop_requested_ms;
    bool has_sent_stop;
};

static int handle_signals(struct follower *follower, struct mn_error *err) {
    for (int number; (number = mn_signals_next(follower->config->signals));) {
        if (number == SIGCHLD) {
            MN_TRY(mn_local_cluster_check(follower->config->local, err));
        } else if (follower->stop_requested_ms == MN_NEVER) {
            follower->stop_requested_ms = mn_now_ms();
            mn_progress_log(follower->progress,
                            "Stopping with a snapshot; Ctrl-C again to quit without one");
        } else if (number != SIGHUP && mn_now_ms() > follower->stop_requested_ms + REPEAT_MS) {
            return mn_fail(err, MN_ECLUSTER, "interrupted twice; no last snapshot was awaited");
        }
    }
    return MN_OK;
}

static void show(struct follower *follower, const Mn__JobStatus *status) {
    const struct mn_follow_config *config = follower->config;
    for (size_t i = 0; i < status->n_notes; i++)
        mn_progress_log(follower->progress, "%s", status->notes[i]);
    follower->notes_seen = status->note_count;
    if (!status->totals || status->totals->elapsed_ms == 0) return;
    if (!follower->progress)
        follower->progress =
            mn_progress_new("iteration", config->first_iteration, config->end_iteration);
    mn_progress_status(follower->progress, "loss %.4g  %.0f samples/s", status->loss,
                       1000.0 * (double)status->totals->samples /
                           (double)status->totals->elapsed_ms);
    mn_progress_update(follower->progress, status->iteration);
}

/* One exchange with the scheduler. */
static int look(struct follower *follower, bool *has_ended, struct mn_error *err) {
    struct mn_control_wait wait = {mn_now_ms() + ANSWER_MS, follower->config->signals};
    const Mn__JobStatus *status;
    if (!follower->job) {
        MN_TRY(mn_control_submit(follower->control, follower->config->spec, wait, &status, err));
        follower->job = status->id;
    }
    MN_TRY(mn_control_watch(follower->control, follower->job, follower->notes_seen, wait, &status,
                            err));
    show(follower, status);
    *has_ended = status->state > MN__JOB_STATUS__STATE__RUNNING && status->n_notes == 0;
    if (*has_ended && status->state == MN__JOB_STATUS__STATE__FAILED)
        return mn_fail(err, MN_ECLUSTER, "%s", status->reason);

    bool is_running = status->state == MN__JOB_STATUS__STATE__RUNNING;
    if (is_running && follower->stop_requested_ms != MN_NEVER && !follower->has_sent_stop) {
        MN_TRY(mn_control_stop(follower->control, follower->job, wait, &status, err));
        follower->has_sent_stop = true;
    }
    return MN_OK;
}

static int follow(struct follower *follower, struct mn_error *err) {
    int64_t start_ms = mn_now_ms();
    struct pollfd signals = {follower->config->signals, POLLIN, 0};
    for (bool has_ended = false; !has_ended;) {
        MN_TRY(handle_signals(follower, err));
        int code = look(follower, &has_ended, err);
        bool was_interrupted = code == MN_ETIMEOUT && poll(&signals, 1, 0) > 0;
        if (code != MN_OK && !was_interrupted) return code;
        int64_t pause_ms = FIRST_PAUSE_MS + (mn_now_ms() - start_ms) / 20;
        if (!has_ended) poll(&signals, 1, (int)MN_MIN(pause_ms, LONGEST_PAUSE_MS));
    }
    return MN_OK;
}

int mn_follow_job(const struct mn_follow_config *config, struct mn_error *err) {
    struct follower follower = {config, .stop_requested_ms = MN_NEVER};
    MN_TRY(mn_control_open(mn_local_cluster_file(config->local), &follower.control, err));
    int code = follow(&follower, err);
    if (follower.progress) mn_progress_free(follower.progress);
    mn_control_close(follower.control);
    return code;
}

/* One job's life, from the queue to its end. It is made of parts, each of which has a module of its
 * own and knows only those listed before it. sessions.h and supervisor.h drive it.
 *
 *     QUEUED <-> RUNNING -> SUCCEEDED, FAILED or CANCELLED        QUEUED -> CANCELLED
 *
 * At the end its tasks go first, and its servers only when they have written its last weights
 * (MN_FLUSHING). Until then it shows as running, so whoever waits for it finds those weights. */
#pragma once

#include "scheduler/cluster/pacer.h"
#include "scheduler/training/stopping.h"

struct mn_job {
    struct mn_job_info info;
    struct mn_attempt attempt;
    struct mn_training training;
    struct mn_checkpoints checkpoints;
    struct mn_recovery recovery;
    struct mn_stopping stopping;
    struct mn_pacer informing; /* of its tasks */

    Mn__JobStatus__State state;
    Mn__JobStatus__State outcome; /* that follows MN_FLUSHING; RUNNING stands for its next step */
    bool is_cancelled;            /* even while it waits for its tasks to pause */
    char *model_loss;             /* why its last weights were not kept, or NULL */
    uint64_t submitted_ms, started_ms, ended_ms; /* since 1970; 0 until then */

    /* For its record. */
    uint64_t submitter, request_serial, loaded_note_count;
    bool were_secrets_sought;
    Mn__JobSpec *redacted_spec; /* while it is open, if it has any */
    bool is_active;             /* in the scheduler's list of those */
};

static inline bool mn_job_is_queued(const struct mn_job *job) {
    return job->state == MN__JOB_STATUS__STATE__QUEUED;
}

/* Whether it should have tasks. */
static inline bool mn_job_is_running(const struct mn_job *job) {
    return job->state == MN__JOB_STATUS__STATE__RUNNING && job->training.stage != MN_FLUSHING;
}

static inline bool mn_job_has_ended(const struct mn_job *job) {
    return job->state > MN__JOB_STATUS__STATE__RUNNING;
}

/* Whether tasks can come and go: its work is leased in tickets. */
static inline bool mn_job_is_elastic(const struct mn_job *job) {
    return job->training.layout && !job->info.current.framework;
}

/* Copies the spec, which must have been checked. */
struct mn_job *mn_job_new(uint64_t id, const Mn__JobSpec *spec, uint64_t time_ms);
void mn_job_free(struct mn_job *job);

/* For a job that has just been made: it is to go on from the last checkpoint of `earlier`. */
int mn_job_inherit(struct mn_job *job, const struct mn_job *earlier, struct mn_error *err);

/* Likewise, it is to begin with that checkpoint's tables alone. */
int mn_job_inherit_tables(struct mn_job *job, const struct mn_job *earlier, struct mn_error *err);

/* Begins an attempt, with a task on each of `workers`: first the job's workers, of which there are
 * `worker_count`, and then its other roles. */
void mn_job_start(struct mn_job *job, struct mn_node **workers, uint32_t worker_count,
                  const struct mn_job_context *context);

/* Whether a healthy task can be stopped now while the job goes on. If not, ask again soon. */
bool mn_job_can_spare_task(struct mn_job *job, const struct mn_job_context *context);

/* Stops all its tasks, and fails the job unless it has attempts left. */
void mn_job_fail_attempt(struct mn_job *job, const struct mn_job_context *context,
                         const char *format, ...) MN_PRINTF(3, 4);
void mn_job_fail(struct mn_job *job, const struct mn_job_context *context, const char *format, ...)
    MN_PRINTF(3, 4);

/* Does what the setback calls for, and frees its cause. */
void mn_job_take_setback(struct mn_job *job, struct mn_setback setback,
                         const struct mn_job_context *context);

/* Goes on to its next step, or to success. */
void mn_job_advance(struct mn_job *job, const struct mn_job_context *context);

/* In MN_FLUSHING: ends it once its last weights are written, or lost. */
void mn_job_supervise_flush(struct mn_job *job, const struct mn_job_context *context);

/* What people ask for. Each may be repeated; a save with the sender and serial of the one before
 * is a repeat. */
int mn_job_save(struct mn_job *job, uint64_t sender, uint64_t serial, struct mn_error *err);
void mn_job_want_checkpoint(struct mn_job *job);
void mn_job_stop(struct mn_job *job, const struct mn_job_context *context);
void mn_job_cancel(struct mn_job *job, const struct mn_job_context *context);

/* How to read its newest checkpoint. Free the manifest with mn_message_free. */
int mn_job_locate_checkpoint(const struct mn_job *job, const struct mn_roster *roster,
                             Mn__Manifest **out, struct mn_error *err);

uint64_t mn_job_shown_iteration(const struct mn_job *job);

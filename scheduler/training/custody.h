/* Which of a job's steps exist where. A task with its own data cannot compute a step again, so each
 * must be in a checkpoint or else be held by a live task. When one leaves, it waits for a
 * checkpoint; when one is lost, a checkpoint is taken at once. */
#pragma once

#include "proto/message.h"

struct mn_job;
struct mn_seat;

/* Steps that only the servers have, because their task has gone. This is stored. */
enum mn_unsaved_steps {
    MN_ALL_SAVED,
    MN_OF_LOST_TASK,   /* which is started again */
    MN_OF_EXITED_TASK, /* which is not */
};

struct mn_custody {
    enum mn_unsaved_steps unsaved;
    uint64_t unsaved_below; /* in sync mode, they reach into the rounds before this */
    bool is_in_snapshot;    /* no task has gone since the one under way was taken */
};

/* One seat's. Starts zeroed. */
struct mn_seat_custody {
    Mn__Custody report;
    uint64_t marked_changes; /* as of the snapshot under way */
    uint64_t finished_below; /* in sync mode, the rounds that it has pushed to */
    bool is_marked;          /* it had left by then */
    bool is_saved;           /* it has left, and a checkpoint has all its steps */
    bool may_exit;           /* that, or no checkpoint is worth waiting for */
};

void mn_custody_hear(struct mn_job *job, struct mn_seat *seat, const Mn__Custody *report);

/* Before the seat is emptied. */
void mn_custody_part(struct mn_job *job, const struct mn_seat *seat, bool has_succeeded);

/* Whether the task has a session, and steps that may be in no checkpoint. */
bool mn_custody_involves(const struct mn_seat *seat);

/* Whether every such task has answered the job's pause, and whether one waits for its end. */
bool mn_custody_is_paused(const struct mn_job *job);
bool mn_custody_is_held_up(const struct mn_job *job);

/* A snapshot is taken now; and later, its checkpoint stands, or with NULL, has failed. */
void mn_custody_mark(struct mn_job *job);
void mn_custody_settle(struct mn_job *job, const Mn__Checkpoint *checkpoint);

/* Asks for the checkpoints that all this calls for. */
void mn_custody_supervise(struct mn_job *job);

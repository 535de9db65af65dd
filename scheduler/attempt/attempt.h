/* A job's attempt: one slot for each rank, the task that fills it, and what its tasks share. The
 * next attempt uses the same struct, so the list of tasks and the counts of saves run on.
 *
 * A filled slot is counted in its worker's and its queue's reservations. A task's id is never used
 * again, so whatever a task says after it has lost its slot finds no slot, and changes nothing. */
#pragma once

#include "scheduler/attempt/job_info.h"
#include "scheduler/attempt/losses.h"
#include "scheduler/cluster/packing.h"

enum { MN_NO_RANK = -1 };

/* One rank, and the task that fills it now. All zero while it is empty, but for `has_exited`. */
struct mn_slot {
    struct mn_node *worker;
    Mn__TaskOrder order;
    Mn__TaskStatus *status; /* in the attempt's list */
    bool has_exited, knows_addresses;
    uint32_t saves; /* that its worker has carried out */

    /* Until the other tasks have completed their pushes; see task_failure.h. */
    struct mn_task_failure {
        char *how, *cause; /* for the task's status, and for the job's */
        uint32_t exit_status;
        bool was_over_memory;
        int64_t at_ms;
    } failure;

    /* From the task's own reports. */
    uint64_t peer; /* 0 until the first */
    int64_t heard_ms;
    uint64_t session, report_sequence, latest_fact, known_generation, reached_barriers;
    bool is_ready, has_left, awaits_offers;
    bool awaits_orders, has_declared;
    bool is_newly_heard; /* and the job's record may not say so yet */

    /* The steps that it holds; see unsaved_steps.h. */
    struct mn_slot_steps {
        Mn__Custody report;
        uint64_t marked_changes; /* as of the snapshot under way */
        uint64_t finished_below; /* in sync mode, the rounds that it has pushed to */
        bool is_marked;          /* it had left by then */
        bool is_saved;           /* it has left, and a checkpoint has all its steps */
        bool may_exit;           /* that, or no checkpoint is worth waiting for */
    } steps;

    /* Its calls of monsoon_checkpoint, and the number of the job's request for the latest. */
    uint64_t asked_checkpoints, checkpoint_request;

    /* Its stores of the model; see stored_model.h. */
    struct mn_slot_store {
        uint64_t wanted, permitted, done, steps;
    } store;
};

static inline bool mn_slot_has_failed(const struct mn_slot *slot) {
    return slot->failure.cause != NULL;
}

/* Requests to deliver the outputs now. They are counts, so an order may be lost or repeated. */
struct mn_saves {
    uint32_t asked, ordered, done;
    uint64_t sender, serial; /* of the latest request */
    bool has_iteration;
    uint64_t iteration;
    char *failure, *pending_failure; /* of the latest that is done, and of the next */
};

struct mn_attempt {
    struct mn_job_info *info;
    struct mn_queue *queue;
    uint32_t number;
    Mn__Resources *needs; /* by kind: 0 for a worker, and 1 + i for role i */
    Mn__TaskStatus **tasks;
    size_t task_count;
    bool has_progress, has_new_progress;
    float progress; /* as its tasks report it */
    struct mn_saves saves;

    /* What decides whether to go on after a task has failed. */
    uint32_t deaths_since_progress, restarts;
    struct mn_losses losses; /* of workers */
    uint32_t exit_status;    /* of the latest task that failed */
    int64_t finished_ms;     /* when our own tasks had done all the work; or MN_NEVER */

    /* From mn_attempt_open to mn_attempt_close. There are no slots while it waits for room. */
    struct mn_slot *slots; /* the workers', then the other roles' */
    uint32_t worker_ranks, slot_count;
    struct mn_task_rank {
        uint64_t task;
        uint32_t rank;
    } * filled; /* by task */
    size_t filled_count;
    char **addresses; /* a framework's, by rank */
    uint32_t address_count;
    bool has_yielded; /* some slots to another job, in the plan under way */
    uint64_t passed_barriers;
    uint32_t main_rank; /* the lowest that was at the latest of those */
    Mn__Offer **offers; /* for the latest barrier that was passed, and for later ones */
    size_t offer_count;
    /* How its tasks' models differ, while they have a moment to say so themselves. */
    char *mismatch;
    int64_t mismatch_ms;
};

/* Declares `slot`, and runs it over the workers' slots, or over all. */
#define MN_EACH_WORKER_SLOT(slot, attempt) MN_EACH_SLOT_BELOW(slot, attempt, worker_ranks)
#define MN_EACH_SLOT(slot, attempt) MN_EACH_SLOT_BELOW(slot, attempt, slot_count)
#define MN_EACH_SLOT_BELOW(slot, attempt, end)                                                     \
    for (struct mn_slot * (slot) = (attempt)->slots;                                               \
         (slot) && (slot) < (attempt)->slots + (attempt)->end; (slot)++)

void mn_attempt_init(struct mn_attempt *attempt, struct mn_job_info *info);
void mn_attempt_release(struct mn_attempt *attempt); /* once it is closed */

size_t mn_attempt_kind(const struct mn_attempt *attempt, uint32_t rank);
struct mn_amount mn_attempt_size(const struct mn_attempt *attempt, size_t kind);
struct mn_demands mn_attempt_minimum(const struct mn_attempt *attempt);
uint32_t mn_attempt_role_slots(const struct mn_attempt *attempt);
uint32_t mn_attempt_workers(const struct mn_attempt *attempt); /* whose slots are filled */
int mn_attempt_find(const struct mn_attempt *attempt, uint64_t task);

/* For a job that has just got its model, and `workers` tasks for now. It gets slots to grow into,
 * unless its inputs are divided among those. */
void mn_attempt_settle(struct mn_attempt *attempt, uint32_t workers);

void mn_attempt_open(struct mn_attempt *attempt, uint32_t worker_ranks);
void mn_attempt_fill(struct mn_attempt *attempt, uint32_t rank, struct mn_node *worker,
                     uint64_t task, const struct mn_job_context *context);

/* These know nothing of the training, which must hear of each task that goes: others call
 * mn_recovery_drop_task and mn_recovery_drop_tasks. Only an empty attempt can be closed. */
void mn_attempt_vacate(struct mn_attempt *attempt, uint32_t rank, Mn__TaskStatus__State state,
                       const char *reason, uint64_t time_ms);
void mn_attempt_close(struct mn_attempt *attempt);

/* The reason of a task that was stopped to make room. */
#define MN_GAVE_WAY "it gave way to another job"

/* If a command has started again with fewer tasks, the first of those that succeeded; or 0. */
uint64_t mn_attempt_first_after_shrinking(const struct mn_attempt *attempt);

/* Notes all that a worker says of a task, but for its end. */
void mn_attempt_hear_worker(struct mn_attempt *attempt, uint32_t rank, const Mn__TaskState *state);

/* Averages what the tasks have reported of their progress since the call before. */
void mn_attempt_update_progress(struct mn_attempt *attempt);

/* The orders for a task that a worker should have. They are borrowed from its attempt. */
Mn__TaskOrder *mn_attempt_order(struct mn_placed_task task);

void mn_attempt_order_saves(struct mn_attempt *attempt, uint32_t saves);
void mn_attempt_fail_save(struct mn_attempt *attempt, char *cause); /* takes it over */

/* What a task brings to a barrier, or NULL; and whether a barrier has been passed just now. */
int mn_attempt_hear_offer(struct mn_attempt *attempt, uint32_t rank, const Mn__Offer *offer,
                          struct mn_error *err);
bool mn_attempt_pass_barrier(struct mn_attempt *attempt);

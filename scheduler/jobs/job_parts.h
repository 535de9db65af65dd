/* What the files behind job.h share. */
#pragma once

#include "lib/model/layout.h"
#include "scheduler/jobs/job.h"
#include "scheduler/jobs/losses.h"
#include "scheduler/jobs/notes.h"
#include "scheduler/queue/packing.h"
#include "scheduler/training/checkpoints.h"
#include "scheduler/training/custody.h"
#include "scheduler/training/ledger.h"
#include "scheduler/training/recovery.h"
#include "scheduler/training/server_memory.h"
#include "scheduler/training/shard_map.h"
#include "scheduler/training/stored_model.h"

enum { MN_REASON_BYTES = 1200 };

/* One rank, and the task that fills it now. */
struct mn_seat {
    struct mn_node *worker; /* NULL while it is empty */
    Mn__TaskOrder order;
    Mn__TaskStatus *status; /* in the job's list */
    bool has_exited, knows_addresses;
    uint32_t saves; /* that its worker has carried out */
    struct mn_seat_custody custody;
    struct mn_seat_store store;
    uint64_t peer; /* 0 until the task reports */
    int64_t heard_ms;
    uint64_t report_sequence, latest_fact, known_generation;
    uint64_t session, reached_barriers;
    bool is_ready, has_left, awaits_offers;
};

struct mn_job {
    uint64_t id, submitter, request_serial;
    Mn__JobSpec *spec;
    Mn__JobStatus__State state;
    char reason[MN_REASON_BYTES]; /* why it failed, or what it waits for */
    struct mn_notes notes;
    uint64_t recalled_note_count;
    uint64_t iteration, first_iteration, end_iteration, redone_iterations;
    Mn__Totals totals;
    char *model_loss; /* why its last weights were not kept, or NULL */
    bool has_loss, was_stopped;
    float loss;
    bool is_dirty; /* its record must be stored before anything more is sent */

    uint64_t submitted_ms, started_ms, ended_ms; /* since 1970; 0 until then */
    uint32_t attempt, step;
    Mn__JobSpec current;  /* what its tasks run in this step; borrowed from `spec` */
    Mn__Resources *needs; /* in this attempt: of a worker, then of each role */
    bool has_progress, has_saved_iteration;
    float progress; /* as its tasks report it */
    uint32_t saves_asked, saves_ordered, saves_done;
    uint64_t saved_iteration, saver, save_serial;
    char *save_failure, *pending_save_failure; /* of the latest that is done, and of the next */
    struct mn_checkpoints checkpoints;
    Mn__TaskStatus **tasks;
    size_t task_count;

    /* Until it ends. */
    struct mn_queue *queue;
    size_t spec_bytes;
    bool were_secrets_sought;
    Mn__JobSpec *redacted_spec; /* while it is open, if it has any */
    bool is_active;             /* in the scheduler's list of those */
    bool can_fit;               /* as judged when the roster's supply was this: */
    uint64_t judged_supply;
    uint64_t behind; /* the job that its reason names, while it is far down the queue */

    /* While it runs. It has no seats while a new attempt or step waits for room. */
    struct mn_seat *seats; /* the workers', then the other roles' */
    uint32_t worker_ranks, seat_count;
    char **addresses; /* a framework's, by rank */
    uint32_t address_count;
    bool has_yielded;
    uint32_t deaths_since_progress, restarts;
    struct mn_losses losses; /* of workers */
    int64_t finished_ms;
    uint32_t exit_status; /* of the latest task that failed */
    uint64_t passed_barriers;
    Mn__Offer **offers; /* for the latest barrier that was passed, and for later ones */
    size_t offer_count;
    char
        *mismatch; /* how its tasks' models differ, while they have a moment to say so themselves */
    int64_t mismatch_ms;

    /* Once a task has declared the model. */
    struct mn_layout *layout;
    Mn__Policy policy;
    struct mn_job_size size;
    Mn__Milestones milestones;
    struct mn_custody custody;
    struct mn_stored_model stored_model;

    /* Once there are servers for it. */
    struct mn_shard_map *map;
    Mn__ShardSpec shard_spec;  /* with a `restore` until the era's servers are ready */
    bool must_roll_back;       /* though the map's servers live */
    int64_t lost_since_ms;     /* MN_NEVER unless some chunk has no live copy */
    uint64_t balanced_version; /* of the roster, when no move was called for */
    int64_t move_again_ms;     /* after a server has refused one */
    struct mn_recovery recovery;
    struct mn_ledger *ledger; /* NULL while the job is recovering, or ending */
    uint64_t pause;           /* see TaskOrders; or 0 */
    bool has_news_for_tasks;
    bool is_ending; /* it has no tasks, and its servers are writing its last weights */
    Mn__JobStatus__State outcome; /* that follows; RUNNING stands for its next step */
    uint64_t earlier_elapsed_ms;  /* under earlier ledgers */
};

/* Whether it should have tasks. */
static inline bool mn_job_is_running(const struct mn_job *job) {
    return job->state == MN__JOB_STATUS__STATE__RUNNING && !job->is_ending;
}

/* Whether its tasks keep what it takes to rebuild a shard. Our own have only benchmarks to lose. */
static inline bool mn_job_is_rebuildable(const struct mn_job *job) {
    return job->layout && job->layout->model->has_own_data && !job->spec->is_builtin;
}

/* Async tasks with their own data hold tickets far ahead, so those say little of the progress. */
static inline bool mn_job_counts_pushes(const struct mn_job *job) {
    return job->layout && job->layout->model->has_own_data && !job->policy.is_sync &&
           !job->end_iteration;
}

static inline uint64_t mn_job_shown_iteration(const struct mn_job *job) {
    if (job->stored_model.is_used) return job->stored_model.steps;
    return mn_job_counts_pushes(job) ? job->first_iteration + job->totals.tickets : job->iteration;
}

static inline bool mn_job_has_final_checkpoint(const struct mn_job *job) {
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    return newest && newest->iteration == job->milestones.end_iteration;
}

/* Whether tasks can come and go: its work is dealt out in tickets. */
static inline bool mn_job_is_elastic(const struct mn_job *job) {
    return job->layout && !job->current.framework;
}

static inline uint64_t mn_job_time_ms(const struct mn_job_context *context) {
    return (uint64_t)(context->epoch_ms + context->now_ms);
}

/* job.c */
void mn_job_start(struct mn_job *job, const struct mn_job_context *context);
void mn_job_enter_step(struct mn_job *job, uint32_t step);

/* Gives up its tasks and its servers, and all checkpoints but the newest. `context` is NULL for a
 * job that is being freed. */
void mn_job_release_run(struct mn_job *job, const struct mn_job_context *context);
void mn_job_note(struct mn_job *job, const struct mn_job_context *context, const char *format, ...)
    MN_PRINTF(3, 4);
bool mn_job_is_model_lost(const struct mn_job *job); /* after the end of its training */

/* Whether it is worth supervising now, and not at the next tick. */
bool mn_job_is_pressing(const struct mn_job *job);
int mn_job_adapt_inheritance(struct mn_job *job, struct mn_error *err);
int mn_job_accept_model(struct mn_job *job, const Mn__Model *model, struct mn_error *err);

/* ending.c. The first goes to its next step, or to success. */
void mn_job_advance(struct mn_job *job, const struct mn_job_context *context);
void mn_job_fail(struct mn_job *job, const struct mn_job_context *context, const char *format, ...)
    MN_PRINTF(3, 4);
void mn_job_supervise_ending(struct mn_job *job, const struct mn_job_context *context);

/* job_spec.c */
void mn_job_redact_spec(Mn__JobSpec *spec);

/* job_status.c */
void mn_job_update_progress(struct mn_job *job);

/* seats.c. A kind is 0 for a worker, and 1 + i for role i. */
enum { MN_NO_RANK = -1, MN_EVERY_RANK = -2 };
size_t mn_seats_kind(const struct mn_job *job, uint32_t rank);
struct mn_amount mn_seats_size(const struct mn_job *job, size_t kind);
struct mn_demands mn_seats_minimum(const struct mn_job *job);
uint32_t mn_seats_of_roles(const Mn__JobSpec *spec);
int mn_seats_find(const struct mn_job *job, uint64_t task);

/* Of the workers' seats: those that are filled, that could be, that must be, and that need not be.
 */
uint32_t mn_seats_taken(const struct mn_job *job);
uint32_t mn_seats_vacancies(const struct mn_job *job);
uint32_t mn_seats_shortfall(const struct mn_job *job);
uint32_t mn_seats_surplus(const struct mn_job *job);

/* For a job that has just got its model, and `workers` tasks for now. It gets seats to grow into,
 * unless its inputs are divided among those. */
void mn_seats_settle(struct mn_job *job, uint32_t workers);

void mn_seats_open(struct mn_job *job, uint32_t worker_ranks);
void mn_seats_fill(struct mn_job *job, uint32_t rank, struct mn_node *worker, uint64_t task,
                   const struct mn_job_context *context);
void mn_seats_fill_vacancy(struct mn_job *job, struct mn_node *worker,
                           const struct mn_job_context *context);

/* Opens and fills them. `minimum` is in the order of mn_seats_minimum; `more` are workers. */
void mn_seats_grant(struct mn_job *job, struct mn_node **minimum, struct mn_node **more,
                    uint32_t more_count, const struct mn_job_context *context);

/* `context` is NULL for a job that is being freed. */
void mn_seats_vacate(struct mn_job *job, uint32_t rank, Mn__TaskStatus__State state,
                     const char *reason, const struct mn_job_context *context);
void mn_seats_release(struct mn_job *job, const struct mn_job_context *context);

/* To shrink a job, yield some seats and then close ranks. */
void mn_seats_yield(struct mn_job *job, uint32_t rank, const struct mn_job_context *context);
void mn_seats_close_ranks(struct mn_job *job, uint64_t claimant,
                          const struct mn_job_context *context);

/* If a command has started again with fewer tasks, the first of those that succeeded; or 0. */
uint64_t mn_seats_first_after_shrinking(const struct mn_job *job);

/* attempt.c */
void mn_attempt_supervise(struct mn_job *job, int64_t heard_since_ms,
                          const struct mn_job_context *context);

/* Stops all its tasks, and fails the job unless it has attempts left. */
void mn_attempt_fail(struct mn_job *job, const char *cause, const struct mn_job_context *context);
void mn_job_order_saves(struct mn_job *job, uint32_t saves);

/* crew.c */
/* Deals the work, and writes to the tasks whose leases changed and to `also`. */
void mn_crew_inform(struct mn_job *job, int also, const struct mn_job_context *context);

/* 0 ends the pause. */
void mn_crew_pause(struct mn_job *job, uint64_t pause);

/* shards.c */
void mn_shards_supervise(struct mn_job *job, const struct mn_job_context *context);

/* Whether the map only adds copies to a model that is whole without them. */
bool mn_shards_are_moving(const struct mn_job *job);

/* Makes the next generation. An `era` or `term` of 0 means that this generation begins one. */
void mn_shards_publish(struct mn_job *job, struct mn_holder *holders, uint64_t generation,
                       uint64_t era, uint64_t term);

/* The same with the same holders, so that servers stop serving the tasks that have the old one. */
void mn_shards_renew(struct mn_job *job);

/* What the files behind job.h share. */
#pragma once

#include "client/layout.h"
#include "scheduler/job.h"
#include "scheduler/ledger.h"
#include "scheduler/notes.h"
#include "scheduler/shard_map.h"

enum { MN_REASON_BYTES = 1200 };

/* One rank, and the task that fills it now. */
struct mn_seat {
    struct mn_node *worker; /* NULL while it is empty */
    Mn__TaskOrder order;
    bool has_exited;
    uint64_t peer; /* 0 until the task reports */
    int64_t heard_ms;
    uint64_t report_sequence, latest_fact, known_generation;
};

struct mn_checkpoints {
    Mn__Checkpoint **kept; /* oldest first */
    size_t kept_count;
    struct mn_checkpoint_draft *draft; /* the one being written */
    int64_t due_ms;
    uint64_t damaged_digest;  /* of the latest restore that failed */
    uint64_t checked_version; /* of the roster, when the latest one's copies were counted */
};

struct mn_job {
    uint64_t id, submitter, request_serial;
    Mn__JobSpec *spec;
    Mn__JobStatus__State state;
    char reason[MN_REASON_BYTES]; /* why it failed, or what it waits for */
    struct mn_notes notes;
    uint64_t iteration, first_iteration, end_iteration, redone_iterations;
    Mn__Totals totals;
    bool has_loss, was_stopped;
    float loss;
    bool is_dirty; /* its record must be stored before anything more is sent */

    /* While it runs. */
    struct mn_seat *seats;
    uint32_t deaths_since_progress;
    int64_t finished_ms;

    /* Once a task has declared the model. */
    struct mn_layout *layout;
    Mn__Policy policy;
    Mn__Milestones milestones;
    struct mn_checkpoints checkpoints;

    /* Once there are servers for it. */
    struct mn_shard_map *map;
    Mn__ShardSpec shard_spec;    /* with a `restore` until the era's servers are ready */
    bool must_roll_back;         /* though the map's servers live */
    int64_t lost_since_ms;       /* MN_NEVER unless some chunk has no live copy */
    uint64_t balanced_version;   /* of the roster, when no move was called for */
    int64_t move_again_ms;       /* after a server has refused one */
    struct mn_ledger *ledger;    /* NULL while the job is recovering */
    uint64_t earlier_elapsed_ms; /* under earlier ledgers */
};

static inline bool mn_job_is_running(const struct mn_job *job) {
    return job->state == MN__JOB_STATUS__STATE__RUNNING;
}

/* job.c */
void mn_job_end(struct mn_job *job, Mn__JobStatus__State state,
                const struct mn_job_context *context);
void mn_job_fail(struct mn_job *job, const struct mn_job_context *context, const char *format, ...)
    MN_PRINTF(3, 4);
void mn_job_note(struct mn_job *job, const struct mn_job_context *context, const char *format, ...)
    MN_PRINTF(3, 4);
int mn_job_accept_model(struct mn_job *job, const Mn__Model *model, struct mn_error *err);

/* Replaces the ledger with one that has these tickets done and leased. */
void mn_job_open_ledger(struct mn_job *job, const Mn__TicketRange *tickets);

/* crew.c */
enum { MN_NO_RANK = -1, MN_EVERY_RANK = -2 };
void mn_crew_seat(struct mn_job *job, uint32_t rank, struct mn_node *worker, uint64_t task);
void mn_crew_release(struct mn_job *job);
uint32_t mn_crew_size(const struct mn_job *job);
void mn_crew_supervise(struct mn_job *job, int64_t heard_since_ms,
                       const struct mn_job_context *context);

/* Deals the work, and writes to the tasks whose leases changed and to `also`. */
void mn_crew_inform(struct mn_job *job, int also, const struct mn_job_context *context);

/* shards.c */
void mn_shards_supervise(struct mn_job *job, const struct mn_job_context *context);

/* Makes the next generation. An `era` or `term` of 0 means that this generation begins one. */
void mn_shards_publish(struct mn_job *job, struct mn_holder *holders, uint64_t generation,
                       uint64_t era, uint64_t term);

/* checkpoints.c */
void mn_checkpoints_supervise(struct mn_job *job, const struct mn_job_context *context);
void mn_checkpoints_order_server(struct mn_job *job, const struct mn_node *server,
                                 Mn__ServerOrders *orders);
void mn_checkpoints_abandon_draft(struct mn_job *job);
void mn_checkpoints_forget(struct mn_job *job, uint64_t id);
void mn_checkpoints_release(struct mn_job *job);

/* How to restore it, to be freed with mn_message_free; or NULL if a part is on no live server. */
Mn__Restore *mn_checkpoint_locate(const struct mn_job *job, Mn__Checkpoint *checkpoint,
                                  const struct mn_roster *roster);

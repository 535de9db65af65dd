/* One job's life: its tasks on workers, its shards and checkpoints on servers, and what it tells
 * each of them. */
#pragma once

#include "scheduler/jobs/news.h"
#include "scheduler/queue/registry.h"
#include "scheduler/roster.h"
#include "scheduler/web/charts.h"

struct mn_job;

/* What a job needs of the scheduler for the length of one step. */
struct mn_job_context {
    int64_t now_ms;
    int64_t timeout_ms;
    struct mn_roster *roster;
    uint64_t *serial; /* only rises; numbers tasks, checkpoints and orders */
    struct mn_outbox *outbox;
    struct mn_bulletin *bulletin;
    struct mn_registry *registry;
    int64_t epoch_ms; /* added to `now_ms`, gives the time since 1970 */
    struct mn_charts *charts;
};

int mn_job_check_spec(const Mn__JobSpec *spec, struct mn_error *err);

/* Copies the spec, which must have been checked. */
struct mn_job *mn_job_new(uint64_t id, const Mn__JobSpec *spec,
                          const struct mn_job_context *context);
void mn_job_free(struct mn_job *job);

/* Brings a job back from its record. A running one gets a new term, and learns its progress from
 * its servers. */
int mn_job_recall(const Mn__JobRecord *record, const struct mn_job_context *context,
                  struct mn_job **out, struct mn_error *err);

/* The packed record, for the caller to free; or NULL if nothing that must last has changed. */
uint8_t *mn_job_take_record(struct mn_job *job, size_t *bytes);

/* Call it before that. Once, for an open job with credentials, it gives the packed spec. */
uint8_t *mn_job_take_secrets(struct mn_job *job, size_t *bytes);

Mn__JobStatus__State mn_job_state(const struct mn_job *job);

/* Whether its progress is still being learnt after a restart. */
bool mn_job_is_recovering(const struct mn_job *job);

/* The strings are borrowed. Without notes; mn_job_read_notes adds those from `seen` on. */
Mn__JobStatus mn_job_status(const struct mn_job *job);
void mn_job_read_notes(const struct mn_job *job, uint64_t seen, char **lines, size_t capacity,
                       Mn__JobStatus *status);

/* For someone else's job: cuts off what a task has said, which belongs to the owner's log. `status`
 * is a copy that owns its strings. */
void mn_job_hide_last_words(Mn__JobStatus *status);

/* A copy of the status with its details, to be freed with mn_message_free. */
Mn__JobStatus *mn_job_add_details(const struct mn_job *job, Mn__JobStatus status, bool is_owners);

/* Acts on dead and draining nodes, tasks not heard since `heard_since_ms`, and timers. */
void mn_job_supervise(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context);

/* A request with the sender and serial of the one before is a repeat. */
int mn_job_save(struct mn_job *job, uint64_t sender, uint64_t serial, struct mn_error *err);
void mn_job_stop(struct mn_job *job, const struct mn_job_context *context);
void mn_job_cancel(struct mn_job *job, const struct mn_job_context *context);

void mn_job_hear_task(struct mn_job *job, uint64_t peer, const Mn__TaskReport *report,
                      const struct mn_job_context *context);
void mn_job_hear_worker(struct mn_job *job, const struct mn_node *worker,
                        const Mn__WorkerReport *report, const struct mn_job_context *context);
void mn_job_hear_server(struct mn_job *job, const struct mn_node *server,
                        const struct mn_job_context *context);

/* Append what the job wants of this node; the arrays grow by realloc. The orders are borrowed from
 * the job. */
void mn_job_order_worker(struct mn_job *job, const struct mn_node *worker,
                         Mn__WorkerOrders *orders);
void mn_job_order_server(struct mn_job *job, const struct mn_node *server,
                         Mn__ServerOrders *orders);

/* For a job that has just been made: it is to go on from the last checkpoint of `earlier`. */
int mn_job_inherit(struct mn_job *job, const struct mn_job *earlier, struct mn_error *err);

/* Has a running job write a checkpoint of its model as it stands. */
void mn_job_want_checkpoint(struct mn_job *job);

/* How to read its newest checkpoint. Free the manifest with mn_message_free. */
int mn_job_locate_checkpoint(const struct mn_job *job, const struct mn_roster *roster,
                             Mn__Manifest **out, struct mn_error *err);

/* Whether the job may still need parts of that checkpoint. */
bool mn_job_keeps_checkpoint(const struct mn_job *job, uint64_t checkpoint);

/* Tells a task that it is part of no running job. */
void mn_job_dismiss(uint64_t peer, const char *reason, const struct mn_job_context *context);

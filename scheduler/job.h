/* One job's life: its tasks on workers, its shards on servers, and what it tells each of them. */
#pragma once

#include "scheduler/roster.h"

struct mn_job;

/* What a job needs of the scheduler for the length of one step. */
struct mn_job_context {
    int64_t now_ms;
    struct mn_roster *roster;
    uint64_t *serial; /* only rises; numbers tasks, generations and orders */
    struct mn_outbox *outbox;
};

int mn_job_new(uint64_t id, const Mn__JobSpec *spec, struct mn_job **out, struct mn_error *err);
void mn_job_free(struct mn_job *job);

Mn__JobStatus__State mn_job_state(const struct mn_job *job);

/* Gives a queued job all that it asks for, or nothing. */
void mn_job_try_start(struct mn_job *job, const struct mn_job_context *context);

/* Acts on dead nodes, tasks not heard since `heard_since_ms`, empty seats and stragglers. */
void mn_job_supervise(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context);

void mn_job_stop(struct mn_job *job, const struct mn_job_context *context);

void mn_job_hear_task(struct mn_job *job, uint64_t peer, const Mn__TaskReport *report,
                      const struct mn_job_context *context);
void mn_job_hear_worker(struct mn_job *job, const struct mn_node *worker,
                        const Mn__WorkerReport *report, const struct mn_job_context *context);
void mn_job_hear_server(struct mn_job *job, const struct mn_node *server,
                        const Mn__ServerReport *report, const struct mn_job_context *context);

/* Append what the job wants of this node; the arrays grow by realloc. The orders are borrowed from
 * the job. */
void mn_job_order_worker(struct mn_job *job, const struct mn_node *worker,
                         Mn__WorkerOrders *orders);
void mn_job_order_server(struct mn_job *job, const struct mn_node *server,
                         Mn__ServerOrders *orders);

/* Answers a request with the job's status. */
void mn_job_send_status(const struct mn_job *job, uint64_t peer, uint64_t request_serial,
                        uint64_t notes_seen, struct mn_outbox *outbox);

/* Tells a task that it is part of no running job. */
void mn_job_dismiss(uint64_t peer, const char *reason, const struct mn_job_context *context);

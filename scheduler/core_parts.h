/* What the files behind core.h share. */
#pragma once

#include "scheduler/core.h"
#include "scheduler/jobs/history.h"
#include "scheduler/queue/planner.h"

struct mn_scheduler {
    struct mn_scheduler_config config;
    uint64_t serial;
    struct mn_roster roster;
    struct mn_bulletin bulletin;
    struct mn_registry registry;
    struct mn_history history;
    struct mn_planner planner;
    struct mn_job **active; /* those that run, or have yet to be stored */
    size_t active_count;
    size_t open_spec_bytes; /* of the jobs that have not ended */
    struct mn_job *visitor; /* the ended job that was last read back */
    int64_t next_tick_ms, next_probe_ms;
    int64_t listening_since_ms;
    struct mn_disk_fault fault; /* with a cause of its own */
};

/* An ended job lasts only until the next call. */
struct mn_job *mn_scheduler_find_job(struct mn_scheduler *scheduler, uint64_t id);

/* Takes over a new job. */
void mn_scheduler_enrol(struct mn_scheduler *scheduler, struct mn_job *job);

/* For a job that has changed, so that it is stored. */
void mn_scheduler_activate(struct mn_scheduler *scheduler, struct mn_job *job);
void mn_scheduler_supervise(struct mn_scheduler *scheduler, const struct mn_job_context *context);

/* listings.c. These send their answer. `person` is NULL for the operator. */
void mn_scheduler_list_jobs(struct mn_scheduler *scheduler, const struct mn_event *event,
                            const char *person, struct mn_outbox *outbox);
void mn_scheduler_list_nodes(const struct mn_scheduler *scheduler, const struct mn_event *event,
                             struct mn_outbox *outbox);
void mn_scheduler_list_queues(const struct mn_scheduler *scheduler, const struct mn_event *event,
                              struct mn_outbox *outbox);

/* requests.c */
void mn_scheduler_respond(const struct mn_event *event, Mn__Response response,
                          struct mn_outbox *outbox);
#define MN_RESPONSE(CASE, field, body)                                                             \
    ((Mn__Response){MN_MESSAGE(response), .body_case = MN__RESPONSE__BODY_##CASE, .field = (body)})

/* After a restart, an answer waits for the servers' account of the job (the request is repeated
 * meanwhile), so that an iteration never seems to go back. */
bool mn_scheduler_is_unsure(const struct mn_scheduler *scheduler, const struct mn_job *job,
                            int64_t now_ms);

/* NULL, or what holds up this job; for job 0, what holds up all. */
const char *mn_scheduler_fault(const struct mn_scheduler *scheduler, uint64_t job);

/* The job's status, with what the scheduler's own fault means for it. */
Mn__JobStatus mn_scheduler_job_status(const struct mn_scheduler *scheduler,
                                      const struct mn_job *job);

/* Passes a server's Fetched on to the person who asked for that plane. */
void mn_scheduler_relay_plane(const struct mn_event *event, struct mn_outbox *outbox);

/* Answers a person's request. */
void mn_scheduler_answer(struct mn_scheduler *scheduler, const struct mn_event *event,
                         const struct mn_job_context *context);

/* Which jobs get the workers. In each plan:
 *
 * 1. Running jobs that lack tasks of their minimum get them back.
 * 2. Queued jobs get their whole minimum, or nothing. The queue that is furthest below its share
 *    goes first, and within a queue the highest priority, then the oldest.
 * 3. Elastic jobs grow into what is left.
 *
 * Nothing starves. Whatever a job that has to wait could use is kept for it as it comes free, so
 * those behind it get only the rest; and once the oldest job has waited for `patience_ms`, it goes
 * first at every second start, whatever its priority.
 *
 * Jobs that keep losing their workers get none in common, which shows whose fault it is. */
#pragma once

#include "scheduler/jobs/job.h"

/* A job's place in the queue, from its submission to its end. */
struct mn_queue_entry {
    struct mn_job *job;
    size_t spec_bytes;
    bool can_fit; /* as judged when the roster's supply was this: */
    uint64_t judged_supply;
    uint64_t behind; /* the job that its reason names, while it is far down the queue */
};

/* Starts zeroed, but for `patience_ms`. */
struct mn_planner {
    int64_t patience_ms;
    struct mn_queue_entry *entries; /* by priority, then by id */
    size_t job_count, spec_bytes;
    bool was_last_start_overdue;
    int64_t planned_ms;
};

void mn_planner_add(struct mn_planner *planner, struct mn_job *job);
void mn_planner_remove(struct mn_planner *planner, const struct mn_job *job);

/* Starts and stops tasks, and gives each job that waits its reason. */
void mn_planner_plan(struct mn_planner *planner, const struct mn_job_context *context);

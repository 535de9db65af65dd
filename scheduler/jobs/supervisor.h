/* Watches a running job, and decides what follows when a task ends: a replacement, another attempt,
 * the next step, or the end of the job. */
#pragma once

#include "scheduler/jobs/job.h"

void mn_supervisor_hear_worker(struct mn_job *job, const struct mn_node *worker,
                               const Mn__WorkerReport *report,
                               const struct mn_job_context *context);

/* Acts on dead and draining nodes, tasks not heard since `heard_since_ms`, and timers. */
void mn_supervise_job(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context);

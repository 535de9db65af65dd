/* A task's own failure, which ends the attempt. The other tasks first complete their pushes, and
 * the failed one keeps its slot meanwhile, so it or its worker would tell a new scheduler again. */
#pragma once

#include "scheduler/jobs/job.h"

/* Copies the texts. */
void mn_job_fail_task(struct mn_job *job, uint32_t rank, struct mn_task_failure failure,
                      const struct mn_job_context *context);

/* Ends the attempt with its earliest failure, if there is one and the other tasks may be stopped.
 */
void mn_job_supervise_failures(struct mn_job *job, const struct mn_job_context *context);

/* The memory that each task of that kind may use. */
struct mn_amount_text mn_memory_limit_text(const struct mn_attempt *attempt, size_t kind);

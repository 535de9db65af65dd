/* The scheduler's side of its sessions with a job's tasks: results come in, and leases go out.
 *
 * Orders hold all that a task should have, and reports all of its state, so the newest of each
 * makes up for any that was lost. Only facts are events: a task numbers them, and repeats each
 * until it is acknowledged. */
#pragma once

#include "scheduler/jobs/job.h"

/* `job` is NULL if the report names none that is known. Returns whether the report is to be
 * answered by mn_sessions_inform. Its cost does not depend on the number of tasks. */
bool mn_sessions_hear(struct mn_job *job, uint64_t peer, const Mn__TaskReport *report,
                      const struct mn_job_context *context);

/* Leases the work, and writes to the tasks whose leases changed or who await an answer. */
void mn_sessions_inform(struct mn_job *job, const struct mn_job_context *context);

/* A job as people see it. */
#pragma once

#include "scheduler/jobs/job.h"

/* The strings are borrowed. Without notes. */
Mn__JobStatus mn_job_status(const struct mn_job *job);

/* For someone else's job: cuts off what a task has said, which belongs to the owner's log. `status`
 * is a copy that owns its strings. */
void mn_job_hide_last_words(Mn__JobStatus *status);

/* A copy of the status with its details, to be freed with mn_message_free. */
Mn__JobStatus *mn_job_add_details(const struct mn_job *job, Mn__JobStatus status, bool is_owners);

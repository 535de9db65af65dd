/* A job as the scheduler stores it, and back again. */
#pragma once

#include "scheduler/jobs/job.h"

/* The packed record, for the caller to free; or NULL if nothing that must last has changed. */
uint8_t *mn_job_take_record(struct mn_job *job, size_t *bytes);

/* Call it before that. Once, for an open job with credentials, it gives the packed spec. */
uint8_t *mn_job_take_secrets(struct mn_job *job, size_t *bytes);

/* A running job gets a new generation, and learns its progress from its servers. */
int mn_job_load(const Mn__JobRecord *record, const struct mn_job_context *context,
                struct mn_job **out, struct mn_error *err);

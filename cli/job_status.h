/* A job's status, for programs and for people. */
#pragma once

#include <jansson.h>

#include "proto/message.h"

static inline bool mn_job_has_ended(const Mn__JobStatus *status) {
    return status->state > MN__JOB_STATUS__STATE__RUNNING;
}

const char *mn_job_state_name(const Mn__JobStatus *status);
double mn_job_samples_per_second(const Mn__JobStatus *status);
json_t *mn_job_status_json(const Mn__JobStatus *status);
void mn_job_status_print(const Mn__JobStatus *status, bool as_json);

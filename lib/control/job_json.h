/* Jobs and queues as JSON, the same for the commands and for the dashboard's API. */
#pragma once

#include <jansson.h>

#include "proto/message.h"

static inline bool mn_job_has_ended(const Mn__JobStatus *status) {
    return status->state > MN__JOB_STATUS__STATE__RUNNING;
}

const char *mn_job_state_name(Mn__JobStatus__State state);
const char *mn_task_state_name(Mn__TaskStatus__State state);
double mn_job_samples_per_second(const Mn__JobStatus *status);

/* A JSON string, with anything that is not UTF-8 replaced; null for NULL. */
json_t *mn_json_text(const char *text);

/* Both give null for an unknown value, and the second also for one that is not finite. */
json_t *mn_json_whole(bool is_known, uint64_t value);
json_t *mn_json_real(bool is_known, double value);

/* Takes over `value`. `name` is ASCII. */
void mn_json_set(json_t *object, const char *name, json_t *value);

/* A time since 1970; null for 0. */
json_t *mn_json_time_ms(uint64_t time_ms);

/* With `tasks`, `shards` and `command` if it has the details. */
json_t *mn_job_json(const Mn__JobStatus *status);
json_t *mn_queue_json(const Mn__QueueStatus *status);

/* What the files behind core.h share. */
#pragma once

#include "scheduler/core.h"
#include "scheduler/job.h"

struct mn_scheduler {
    struct mn_scheduler_config config;
    uint64_t serial;
    struct mn_roster roster;
    struct mn_bulletin bulletin;
    struct mn_job **jobs; /* job i + 1 is at i */
    size_t job_count;
    size_t first_open;     /* all before it have ended */
    size_t first_unstored; /* all before it are stored as they stand */
    int64_t next_tick_ms, next_probe_ms;
    int64_t listening_since_ms;
};

struct mn_job *mn_scheduler_find_job(const struct mn_scheduler *scheduler, uint64_t id);

/* Answers a person's request. */
void mn_scheduler_answer(struct mn_scheduler *scheduler, const struct mn_event *event,
                         const struct mn_job_context *context);

/* Keeps jobs' shipped files, outputs and logs under the scheduler's state folder. It is part of the
 * scheduler's shell. These calls only queue work for a thread of its own, so a slow disk never
 * delays a heartbeat. That work is done in order. A request that finds the queue full is dropped,
 * and its sender repeats it. */
#pragma once

#include "scheduler/core.h"

enum { MN_LOG_LIMIT_BYTES = 16 << 20 /* by default */ };

struct mn_artifacts;

struct mn_artifacts_config {
    const char *state_folder;
    bool is_durable;
    uint64_t log_limit_bytes; /* for each job; 0 for the default */
    int also_fd;              /* see mn_artifacts_descriptor */
};

/* `scheduler` has loaded its jobs, and outlives the artifact store. */
int mn_artifacts_open(const struct mn_artifacts_config *config, struct mn_scheduler *scheduler,
                      struct mn_artifacts **out, struct mn_error *err);

/* Finishes the work that is queued. */
void mn_artifacts_close(struct mn_artifacts *artifacts);

/* Returns whether the event was a request for the artifact store. A refusal goes to `outbox` at
 * once. */
bool mn_artifacts_take(struct mn_artifacts *artifacts, const struct mn_event *event,
                       struct mn_outbox *outbox);

/* Fails while the disk is nearly full, or while one job's outputs wait for room on it; only then
 * is `*job` set. */
int mn_artifacts_check(struct mn_artifacts *artifacts, uint64_t *job, struct mn_error *err);

/* For each piece of news, once it is stored. */
void mn_artifacts_hear(struct mn_artifacts *artifacts, const struct mn_news *news);

/* Readable while there are answers to collect, and while `also_fd` is. */
int mn_artifacts_descriptor(const struct mn_artifacts *artifacts);
void mn_artifacts_collect(struct mn_artifacts *artifacts, struct mn_outbox *outbox);

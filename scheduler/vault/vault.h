/* Keeps jobs' shipped files, outputs and logs under the scheduler's state folder. It is part of the
 * scheduler's shell. These calls only queue work for a thread of its own, so a slow disk never
 * delays a heartbeat. That work is done in order. A request that finds the queue full is dropped,
 * and its sender repeats it. */
#pragma once

#include "scheduler/core.h"

enum { MN_LOG_LIMIT_BYTES = 16 << 20 /* by default */ };

struct mn_vault;

struct mn_vault_config {
    const char *state_folder;
    bool is_durable;
    uint64_t log_limit_bytes; /* for each job; 0 for the default */
    int also_fd;              /* see mn_vault_descriptor */
};

/* `scheduler` has recalled its jobs, and outlives the vault. */
int mn_vault_open(const struct mn_vault_config *config, struct mn_scheduler *scheduler,
                  struct mn_vault **out, struct mn_error *err);

/* Finishes the work that is queued. */
void mn_vault_close(struct mn_vault *vault);

/* Returns whether the event was a request for the vault. A refusal goes to `outbox` at once. */
bool mn_vault_take(struct mn_vault *vault, const struct mn_event *event, struct mn_outbox *outbox);

/* Fails while the disk is nearly full, or while one job's outputs wait for room on it; only then
 * is `*job` set. */
int mn_vault_check(struct mn_vault *vault, uint64_t *job, struct mn_error *err);

/* For each piece of news, once it is stored. */
void mn_vault_hear(struct mn_vault *vault, const struct mn_news *news);

/* Readable while there are answers to collect, and while `also_fd` is. */
int mn_vault_descriptor(const struct mn_vault *vault);
void mn_vault_collect(struct mn_vault *vault, struct mn_outbox *outbox);

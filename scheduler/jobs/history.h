/* An index of all the jobs that the scheduler remembers. Of one that has ended, nothing else stays
 * in memory: about 150 bytes. */
#pragma once

#include "scheduler/jobs/job.h"

struct mn_entry {
    uint64_t id, submitter, request_serial;
    struct mn_job *job; /* until it has ended and is stored */
    char *labels;       /* its user, queue and name, one string after another */
    uint64_t ended_ms;
    struct mn_kept_link {
        uint64_t id, bytes;
        uint32_t files; /* that were written, and have those bytes */
    } * chain;          /* its last checkpoint's, ending with an id of 0; or NULL */
    uint64_t checkpoint_bytes, file_bytes;
    Mn__JobStatus__State last_state;
};

/* Starts zeroed. */
struct mn_history {
    struct mn_entry *entries; /* by id */
    size_t count, retired_count;
    uint64_t kept_bytes; /* of the retired */
};

void mn_history_release(struct mn_history *history);

/* The newest job is never forgotten, so no id is used twice. */
static inline uint64_t mn_history_last_id(const struct mn_history *history) {
    return history->count ? history->entries[history->count - 1].id : 0;
}

/* Takes over the job, whose id is above all others. */
void mn_history_add(struct mn_history *history, struct mn_job *job);
struct mn_entry *mn_history_find(const struct mn_history *history, uint64_t id);

/* The job that this request has made before, or 0. */
uint64_t mn_history_find_request(const struct mn_history *history, uint64_t submitter,
                                 uint64_t serial);

/* Frees a job that has ended. */
void mn_history_retire(struct mn_history *history, struct mn_job *job);

/* Drops the job that ended first, and returns its id; or 0 if there is none to drop. With
 * `spares_latest`, neither the last to end nor the last that has a checkpoint is dropped. */
uint64_t mn_history_forget_one(struct mn_history *history, bool spares_latest);

/* Only for a job that has been retired. */
void mn_history_count_files(struct mn_history *history, uint64_t id, uint64_t bytes);

/* Copies that were made after a checkpoint was written count too. `count_files` says how many files
 * the checkpoint with that id now has. */
void mn_history_count_copies(struct mn_history *history,
                             size_t (*count_files)(const void *context, uint64_t checkpoint),
                             const void *context);

/* Whether its own job, or one that went on from that, may still need the part. */
bool mn_history_keeps_part(const struct mn_history *history, const Mn__PartKey *key);

Mn__JobStatus__State mn_entry_state(const struct mn_entry *entry);

/* By the query's user, queue and name. */
bool mn_entry_matches(const struct mn_entry *entry, const Mn__JobQuery *query);

/* The tickets that a task has sent to the row chunks since the job's latest checkpoint. Between
 * them, the tasks' logs take restored tables to where they stood. */
#pragma once

#include "proto/message.h"

enum { MN_ROW_LOG_BYTES = 256 << 20 /* by default */ };

struct mn_logged_push {
    uint64_t ticket;
    /* What tells whether a checkpoint has it: its round, or in async mode, the number of the latest
     * orders that the task had when it began the push. */
    uint64_t age;
    Mn__Step *step;
    void *rows; /* from mn_rows_pack; NULL for a void */
    size_t row_bytes;
};

/* Starts zeroed. Entries keep their numbers, from `first` up to `end`, when earlier ones go. */
struct mn_row_log {
    struct mn_logged_push *entries;
    uint64_t base, first, end; /* `base` is the number of entries[0] */
    size_t bytes;
    uint64_t dropped_below; /* every entry that has gone had a lower age */
};

void mn_row_log_release(struct mn_row_log *log);

/* Takes over the step and the rows. An entry counts as no older than the one before. */
void mn_row_log_add(struct mn_row_log *log, struct mn_logged_push push);

const struct mn_logged_push *mn_row_log_at(const struct mn_row_log *log, uint64_t number);

/* A checkpoint has every push with a lower age than this. */
uint64_t mn_row_log_age_of(const Mn__CheckpointMark *checkpoint, bool is_sync);

/* Drops the entries below that age, and then the oldest until `most_bytes` are left. */
void mn_row_log_trim(struct mn_row_log *log, uint64_t age, size_t most_bytes);

#include "client/task/row_log.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum { ENTRY_BYTES = 512 /* about, with its step and without its rows */ };

static void drop_first(struct mn_row_log *log) {
    struct mn_logged_push *push = &log->entries[log->first++ - log->base];
    log->dropped_below = push->age + 1;
    log->bytes -= ENTRY_BYTES + push->row_bytes;
    mn_message_free(push->step);
    free(push->rows);
}

void mn_row_log_release(struct mn_row_log *log) {
    while (log->first < log->end) drop_first(log);
    free(log->entries);
}

void mn_row_log_add(struct mn_row_log *log, struct mn_logged_push push) {
    size_t count = log->end - log->base;
    if (log->first < log->end) push.age = MN_MAX(push.age, log->entries[count - 1].age);
    MN_APPEND(log->entries, count, push);
    log->end++;
    log->bytes += ENTRY_BYTES + push.row_bytes;
}

const struct mn_logged_push *mn_row_log_at(const struct mn_row_log *log, uint64_t number) {
    assert(number >= log->first && number < log->end);
    return &log->entries[number - log->base];
}

/* A snapshot has the closed rounds. In async mode its id is that of the pause before it, and the
 * scheduler waits for every push that a task began before it heard of that pause. */
uint64_t mn_row_log_age_of(const Mn__CheckpointMark *checkpoint, bool is_sync) {
    if (!checkpoint) return 0;
    return is_sync ? checkpoint->iteration : checkpoint->id;
}

void mn_row_log_trim(struct mn_row_log *log, uint64_t age, size_t most_bytes) {
    while (log->first < log->end &&
           (mn_row_log_at(log, log->first)->age < age || log->bytes > most_bytes))
        drop_first(log);
    if (log->first - log->base <= log->end - log->first) return;
    memmove(log->entries, log->entries + (log->first - log->base),
            (log->end - log->first) * sizeof *log->entries);
    log->base = log->first;
}

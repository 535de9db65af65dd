#include "scheduler/history.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"
#include "scheduler/job_parts.h"

void mn_history_release(struct mn_history *history) {
    for (size_t i = 0; i < history->count; i++) {
        mn_job_free(history->entries[i].job);
        free(history->entries[i].labels);
    }
    free(history->entries);
}

void mn_history_add(struct mn_history *history, struct mn_job *job) {
    const Mn__JobSpec *spec = job->spec;
    char *labels = mn_format("%s%c%s%c%s", spec->user, '\0',
                             spec->queue ? spec->queue : MN_DEFAULT_QUEUE, '\0', spec->name);
    MN_APPEND(
        history->entries, history->count,
        (struct mn_entry){job->id, job->submitter, job->request_serial, job, .labels = labels});
}

static int compare_id(const void *key, const void *entry) {
    uint64_t a = *(const uint64_t *)key, b = ((const struct mn_entry *)entry)->id;
    return (a > b) - (a < b);
}

struct mn_entry *mn_history_find(const struct mn_history *history, uint64_t id) {
    if (history->count == 0) return NULL;
    return bsearch(&id, history->entries, history->count, sizeof *history->entries, compare_id);
}

uint64_t mn_history_find_request(const struct mn_history *history, uint64_t submitter,
                                 uint64_t serial) {
    for (size_t i = history->count; i-- > 0;) {
        const struct mn_entry *entry = &history->entries[i];
        if (entry->submitter == submitter && entry->request_serial == serial) return entry->id;
    }
    return 0;
}

void mn_history_retire(struct mn_history *history, struct mn_job *job) {
    struct mn_entry *entry = mn_history_find(history, job->id);
    entry->last_state = job->state;
    entry->ended_ms = job->ended_ms;
    entry->job = NULL;
    history->retired_count++;
    mn_job_free(job);
}

uint64_t mn_history_forget_one(struct mn_history *history) {
    struct mn_entry *oldest = NULL;
    for (size_t i = 0; i + 1 < history->count; i++) {
        struct mn_entry *entry = &history->entries[i];
        if (!entry->job && (!oldest || entry->ended_ms < oldest->ended_ms)) oldest = entry;
    }
    if (!oldest) return 0;
    uint64_t id = oldest->id;
    free(oldest->labels);
    history->retired_count--;
    history->count--;
    memmove(oldest, oldest + 1,
            (size_t)(history->entries + history->count - oldest) * sizeof *oldest);
    return id;
}

Mn__JobStatus__State mn_entry_state(const struct mn_entry *entry) {
    return entry->job ? entry->job->state : entry->last_state;
}

bool mn_entry_matches(const struct mn_entry *entry, const Mn__JobQuery *query) {
    const char *user = entry->labels, *queue = user + strlen(user) + 1,
               *name = queue + strlen(queue) + 1;
    return (!query->user || strcmp(query->user, user) == 0) &&
           (!query->queue || strcmp(query->queue, queue) == 0) &&
           (!query->name || strcasestr(name, query->name));
}

#include "scheduler/jobs/history.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

void mn_history_release(struct mn_history *history) {
    for (size_t i = 0; i < history->count; i++) {
        mn_job_free(history->entries[i].job);
        free(history->entries[i].labels);
        free(history->entries[i].chain);
    }
    free(history->entries);
}

void mn_history_add(struct mn_history *history, struct mn_job *job) {
    assert(job->info.id > mn_history_last_id(history) || history->count == 0);
    const Mn__JobSpec *spec = job->info.spec;
    struct mn_entry entry = {job->info.id, job->submitter, job->request_serial, .job = job};
    entry.labels = mn_format("%s%c%s%c%s", spec->user, '\0',
                             spec->queue ? spec->queue : MN_DEFAULT_QUEUE, '\0', spec->name);
    MN_APPEND(history->entries, history->count, entry);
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
    struct mn_entry *entry = mn_history_find(history, job->info.id);
    assert(entry->job == job && mn_job_has_ended(job));
    entry->last_state = job->state;
    entry->ended_ms = job->ended_ms;
    entry->job = NULL;
    const Mn__Checkpoint *checkpoint = mn_checkpoints_newest(&job->checkpoints);
    if (checkpoint) {
        entry->chain = mn_alloc(checkpoint->n_bases + 2, sizeof *entry->chain);
        for (size_t i = 0; i <= checkpoint->n_bases; i++) {
            const Mn__Checkpoint *link = mn_checkpoint_link(checkpoint, i);
            entry->chain[i] = (struct mn_kept_link){link->id, link->bytes, link->files};
        }
        history->kept_bytes += entry->checkpoint_bytes = mn_manifest_bytes(checkpoint);
    }
    history->retired_count++;
    mn_job_free(job);
}

static const struct mn_entry *latest_ended(const struct mn_history *history, bool has_checkpoint) {
    const struct mn_entry *latest = NULL;
    for (const struct mn_entry *entry = history->entries; entry < history->entries + history->count;
         entry++)
        if (!entry->job && (entry->chain || !has_checkpoint) &&
            (!latest || entry->ended_ms >= latest->ended_ms))
            latest = entry;
    return latest;
}

uint64_t mn_history_forget_one(struct mn_history *history, bool spares_latest) {
    const struct mn_entry *latest = spares_latest ? latest_ended(history, false) : NULL,
                          *latest_model = spares_latest ? latest_ended(history, true) : NULL;
    struct mn_entry *oldest = NULL;
    for (size_t i = 0; i + 1 < history->count; i++) {
        struct mn_entry *entry = &history->entries[i];
        if (entry->job || entry == latest || entry == latest_model) continue;
        if (!oldest || entry->ended_ms < oldest->ended_ms) oldest = entry;
    }
    if (!oldest) return 0;
    history->kept_bytes -= oldest->checkpoint_bytes + oldest->file_bytes;
    free(oldest->chain);
    uint64_t id = oldest->id;
    free(oldest->labels);
    history->retired_count--;
    history->count--;
    memmove(oldest, oldest + 1,
            (size_t)(history->entries + history->count - oldest) * sizeof *oldest);
    return id;
}

void mn_history_count_files(struct mn_history *history, uint64_t id, uint64_t bytes) {
    struct mn_entry *entry = mn_history_find(history, id);
    assert(entry && !entry->job);
    history->kept_bytes += bytes - entry->file_bytes;
    entry->file_bytes = bytes;
}

void mn_history_count_copies(struct mn_history *history,
                             size_t (*count_files)(const void *context, uint64_t checkpoint),
                             const void *context) {
    for (struct mn_entry *entry = history->entries; entry < history->entries + history->count;
         entry++) {
        uint64_t bytes = 0;
        for (const struct mn_kept_link *link = entry->chain; link && link->id; link++) {
            size_t files = MN_MAX(count_files(context, link->id), link->files);
            bytes += link->files ? link->bytes * files / link->files : link->bytes;
        }
        history->kept_bytes += bytes - entry->checkpoint_bytes;
        entry->checkpoint_bytes = bytes;
    }
}

static bool keeps_checkpoint(const struct mn_entry *entry, uint64_t id) {
    for (const struct mn_kept_link *link = entry->chain; link && link->id; link++)
        if (link->id == id) return true;
    return entry->job && mn_checkpoints_need(&entry->job->checkpoints, id);
}

/* No two checkpoints have one id, and a job goes on only from an earlier one. */
bool mn_history_keeps_part(const struct mn_history *history, const Mn__PartKey *key) {
    const struct mn_entry *owner = mn_history_find(history, key->job);
    if (owner && keeps_checkpoint(owner, key->checkpoint)) return true;
    for (size_t i = history->count; i-- > 0 && history->entries[i].id > key->job;)
        if (keeps_checkpoint(&history->entries[i], key->checkpoint)) return true;
    return false;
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

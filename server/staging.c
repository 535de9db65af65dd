#include "server/staging.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/memory.h"

/* A step can list thousands of skipped tensors, so the chunks of a push share one copy. */
struct shared_step {
    size_t users;
    Mn__Step *step;
};

struct mn_staging_area {
    uint32_t workers;
    struct mn_backlog *backlog;
    struct shared_step **latest_steps; /* each rank's, or NULL */
};

struct entry {
    struct mn_staged push;
    struct shared_step *step;
    struct mn_backlog_entry *copy; /* or else the values are in the region, if there are any */
    struct mn_region *region;
    const void *values;
};

struct mn_staging {
    struct mn_staging_area *area;
    struct entry *entries; /* for each rank */
};

struct mn_staging_area *mn_staging_area_new(uint32_t workers, struct mn_backlog *backlog) {
    struct mn_staging_area area = {workers, backlog,
                                   mn_alloc(workers, sizeof(struct shared_step *))};
    return mn_copy_bytes(&area, sizeof area);
}

static void release_step(struct shared_step *shared) {
    if (!shared || --shared->users > 0) return;
    mn_message_free(shared->step);
    free(shared);
}

void mn_staging_area_free(struct mn_staging_area *area) {
    if (!area) return;
    for (uint32_t rank = 0; rank < area->workers; rank++) release_step(area->latest_steps[rank]);
    free(area->latest_steps);
    free(area);
}

struct mn_staging *mn_staging_new(struct mn_staging_area *area) {
    struct mn_staging staging = {area, mn_alloc(area->workers, sizeof(struct entry))};
    return mn_copy_bytes(&staging, sizeof staging);
}

void mn_staging_free(struct mn_staging *staging) {
    if (!staging) return;
    mn_staging_empty(staging);
    free(staging->entries);
    free(staging);
}

const struct mn_staged *mn_staging_entry(const struct mn_staging *staging, uint32_t rank) {
    assert(rank < staging->area->workers);
    return &staging->entries[rank].push;
}

const struct mn_staged *mn_staging_find(const struct mn_staging *staging, uint32_t rank,
                                        uint64_t name) {
    const struct mn_staged *push = mn_staging_entry(staging, rank);
    return push->step && push->name == name ? push : NULL;
}

/* The steps of one push differ only in that later ones may skip more tensors. */
static struct shared_step *share_step(struct mn_staging_area *area, uint32_t rank,
                                      const Mn__Step *step) {
    struct shared_step **latest = &area->latest_steps[rank];
    if (!*latest || (*latest)->step->whole != step->whole ||
        (*latest)->step->n_skipped < step->n_skipped) {
        release_step(*latest);
        *latest = mn_copy_bytes(&(struct shared_step){1, mn_message_copy(step)}, sizeof **latest);
    }
    (*latest)->users++;
    return *latest;
}

void mn_staging_put(struct mn_staging *staging, uint32_t rank, struct mn_staged push,
                    const void *values, struct mn_region *region) {
    assert(push.name != 0 && push.name == push.step->whole);
    mn_staging_close(staging, rank, 0);
    struct entry *entry = &staging->entries[rank];
    *entry = (struct entry){push, share_step(staging->area, rank, push.step), .values = ""};
    entry->push.step = entry->step->step;
    if (push.bytes == 0) return;
    if (region) {
        entry->region = mn_region_share(region);
        entry->values = values;
    } else {
        entry->copy = mn_backlog_put(staging->area->backlog, values, push.bytes);
    }
}

const void *mn_staging_values(const struct mn_staging *staging, uint32_t rank, void **buffer) {
    const struct entry *entry = &staging->entries[rank];
    assert(entry->push.step);
    *buffer = NULL;
    return entry->copy ? mn_backlog_read(staging->area->backlog, entry->copy, buffer)
                       : entry->values;
}

void mn_staging_close(struct mn_staging *staging, uint32_t rank, uint64_t committed_name) {
    assert(rank < staging->area->workers);
    struct entry *entry = &staging->entries[rank];
    release_step(entry->step);
    mn_backlog_drop(staging->area->backlog, entry->copy);
    mn_region_free(entry->region);
    *entry = (struct entry){.push.name = committed_name};
}

void mn_staging_empty(struct mn_staging *staging) {
    for (uint32_t rank = 0; rank < staging->area->workers; rank++)
        mn_staging_close(staging, rank, 0);
}

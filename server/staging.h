/* Pushes that have come and are not to be applied yet.
 *
 * A task with its own data may die in the middle of a push, and nobody can send the rest. So it
 * pushes in two phases. It first has every chunk, dense or of rows, **stage** its part. Only when
 * all have acknowledged that does it have any of them **commit**, which is to apply the part.
 *
 * So if one chunk has committed a push, all the others have it staged or committed, and so do their
 * followers. If none has, it has changed nothing. After a task's loss the scheduler finds out which
 * of the two holds, and the servers commit or drop what is left: see settlement.h.
 *
 * A chunk keeps one entry for each rank. A task begins no push before its last is over everywhere,
 * and a replacement none before the settlement. */
#pragma once

#include "lib/transport/region.h"
#include "proto/message.h"
#include "server/backlog.h"

/* What the chunks of a shard share. The backlog outlives it, and it outlives their stagings. */
struct mn_staging_area;
struct mn_staging_area *mn_staging_area_new(uint32_t workers, struct mn_backlog *backlog);
void mn_staging_area_free(struct mn_staging_area *area);

/* One chunk's entries. */
struct mn_staging;
struct mn_staging *mn_staging_new(struct mn_staging_area *area);
void mn_staging_free(struct mn_staging *staging);

struct mn_staged {
    uint64_t name; /* the step's `whole`; 0 if the rank has no entry */
    uint64_t ticket;
    Mn__Step *step; /* NULL once it has been committed */
    size_t bytes;
};

const struct mn_staged *mn_staging_entry(const struct mn_staging *staging, uint32_t rank);

/* The entry, if it is of that push and not committed; or else NULL. */
const struct mn_staged *mn_staging_find(const struct mn_staging *staging, uint32_t rank,
                                        uint64_t name);

/* Replaces the rank's entry. The step is copied. So are the values, unless they lie in `region`,
 * which then stays mapped for them, even after its task has died. */
void mn_staging_put(struct mn_staging *staging, uint32_t rank, struct mn_staged push,
                    const void *values, struct mn_region *region);

/* Of an entry that is not committed, as from mn_backlog_read. Any thread may call this. */
const void *mn_staging_values(const struct mn_staging *staging, uint32_t rank, void **buffer);

/* Leaves of the rank's entry only that this push was committed, or with 0 nothing. */
void mn_staging_close(struct mn_staging *staging, uint32_t rank, uint64_t committed_name);
void mn_staging_empty(struct mn_staging *staging);

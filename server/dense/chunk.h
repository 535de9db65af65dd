/* One chunk of a job's weights, and the rules of consistency that it keeps by itself:
 *
 * - It takes each ticket exactly once, and never one that is not finite.
 * - Async: a ticket is applied on arrival, unless it is staler than the bound. An addition to the
 *   weights takes no ticket, and is applied once too.
 * - Sync: a round's tickets are summed in ticket order, into one array. One that comes before its
 *   turn waits in the backlog. The weights of the round before are kept for a replacement that
 * still has to compute one of its tickets. The sum is divided by the tickets that are not no-ops; a
 *   tensor that they all skip is left alone.
 * - To clip a sync round, it returns its sum's norm. Any task adds the norms in chunk order, and
 *   sends the total. */
#pragma once

#include "server/backlog.h"
#include "server/dense/update.h"
#include "server/tickets.h"

struct mn_chunk;

/* `rules` and `backlog` outlive the chunk. It starts at `iteration`, with zeros. */
int mn_chunk_new(const struct mn_job_rules *rules, struct mn_backlog *backlog, uint32_t index,
                 uint64_t iteration, struct mn_chunk **out, struct mn_error *err);
void mn_chunk_free(struct mn_chunk *chunk);

/* Sets a plane (see Pull in transfer.proto). Once a ticket has arrived it is too late, and this is
 * a repeat from a task that was given up. */
void mn_chunk_store(struct mn_chunk *chunk, uint32_t plane, const float *values,
                    Mn__ChunkReply *reply);

/* Sets it even so. */
void mn_chunk_overwrite(struct mn_chunk *chunk, uint32_t plane, const float *values,
                        Mn__ChunkReply *reply);

struct mn_push {
    uint64_t ticket;
    uint64_t pulled_version;
    uint32_t rank;
    const Mn__Step *step;
    const float *gradient; /* NULL for a frozen chunk or a no-op */
    bool is_committed;     /* it was judged when it was staged, and can no longer be too stale */
};

const struct mn_tickets *mn_chunk_tickets(const struct mn_chunk *chunk);

/* The ticket must have passed mn_tickets_check, and the step mn_hyperparameters_are_sound. */
void mn_chunk_push(struct mn_chunk *chunk, const struct mn_push *push, Mn__ChunkReply *reply);

/* Gives the reply the outcome that it would have, and changes nothing. */
void mn_chunk_judge(struct mn_chunk *chunk, const struct mn_push *push, Mn__ChunkReply *reply);

/* Whether it would be a repeat. The gradient is not read. */
bool mn_chunk_has_push(const struct mn_chunk *chunk, const struct mn_push *push);

/* Closes the round before `iteration`, if that waits for the norm of the whole model's gradient. */
bool mn_chunk_clip(struct mn_chunk *chunk, uint64_t iteration, double total_squared_norm);

/* Copies every plane, if the chunk stands at that iteration and has not yet. Both of these return
 * whether they did anything. */
bool mn_chunk_copy(struct mn_chunk *chunk, uint64_t iteration);

/* Copies every plane as it stands, for a checkpoint. From then on it is too late for a store, which
 * a rollback would lose. */
void mn_chunk_snapshot(struct mn_chunk *chunk);

/* NULL unless the copy is of that iteration; or for MN_ANY_COPY, unless it is still a snapshot's. A
 * plane that only shows a count is put in `scratch`. */
const float *mn_chunk_copied_plane(const struct mn_chunk *chunk, uint64_t iteration, uint32_t plane,
                                   float *scratch);

/* Returns the values asked for, valid until the chunk next changes; or NULL with the reply's
 * delivery saying whether they are still to come. State may be put in `scratch`. */
const float *mn_chunk_pull(const struct mn_chunk *chunk, const Mn__Pull *pull, float *scratch,
                           Mn__ChunkReply *reply);

/* Changes whenever a pull that had to wait might get a different answer. */
uint64_t mn_chunk_progress(const struct mn_chunk *chunk);

/* Leaves the generation at 0. */
void mn_chunk_describe(const struct mn_chunk *chunk, enum mn_ticket_set set,
                       struct mn_chunk_version *version);

/* Whether the weights that answer this pull are those that the chunk has now. */
bool mn_chunk_gives_latest(const struct mn_chunk *chunk, const Mn__Pull *pull);

/* Whether its weights may have been set since the chunk stood at that iteration. */
bool mn_chunk_was_stored_since(const struct mn_chunk *chunk, uint64_t iteration);

/* Once a checkpoint's planes are in place. `version` is NULL if that was written from a cut.
 * Returns false if it does not fit the job. */
bool mn_chunk_end_restore(struct mn_chunk *chunk, const Mn__ChunkVersion *version);

/* Takes the weights that a task holds, if they are newer than its own. The optimizer's state stays.
 * Only before the era's first ticket. */
void mn_chunk_offer(struct mn_chunk *chunk, const Mn__ChunkVersion *version, const float *weights,
                    Mn__ChunkReply *reply);

/* An image, the arrays (mn_chunk_storage_values of them) and the early gradients are the whole
 * chunk: one that is given these in that order, and then the same changes, stays the same to the
 * bit. The image borrows from the chunk. */
Mn__ChunkImage mn_chunk_image(struct mn_chunk *chunk);
bool mn_chunk_set_image(struct mn_chunk *chunk, const Mn__ChunkImage *image);
float *mn_chunk_storage(struct mn_chunk *chunk);

/* The gradient that waits at a place of the open round, as from mn_backlog_read; or NULL. Setting
 * one returns false if none can wait there. */
const float *mn_chunk_early_gradient(const struct mn_chunk *chunk, uint32_t place, void **buffer);
bool mn_chunk_set_early_gradient(struct mn_chunk *chunk, uint64_t place, const float *gradient);

/* For rounds/round.c, which changes the chunk of a job with local steps in place of pushes. */
struct mn_chunk_parts {
    struct mn_chunk_values *values;
    struct mn_tickets *tickets;
    uint64_t *stores;
};
struct mn_chunk_parts mn_chunk_parts(struct mn_chunk *chunk);

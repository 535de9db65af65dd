/* The bookkeeping of every chunk, dense or of rows: which tickets it has taken, so that it takes
 * each exactly once, and the round that they fill.
 *
 * A round is the tickets of one iteration: one for each worker in sync mode, and any one ticket in
 * async mode. So between calls a chunk has taken `iteration` whole rounds and, in sync mode, up to
 * all of the next. Chunks read the fields, and change them only through these calls. */
#pragma once

#include "lib/model/chunk_version.h"
#include "lib/model/footprint.h"

struct mn_tickets {
    const struct mn_job_rules *rules;
    uint32_t round_size;
    uint64_t iteration; /* the job's first, plus the rounds closed since */
    bool has_begun;     /* false until the first is taken, or the chunk is in a checkpoint */
    uint64_t pushes;    /* those that were not no-ops */
    uint64_t digest, applied_digest; /* as in a version: with the open round, and without */
    uint64_t taken_below;
    uint64_t taken[MN_TICKET_SPAN / 64]; /* a ring over the tickets from taken_below up */

    /* Sync only. A contributor is a ticket that is not a no-op. A round of no-ops alone leaves the
     * step as it was, and so clips if the other chunks do. */
    uint32_t contributors, last_contributors; /* of the open round, and of the one before */
    Mn__Step *step;                           /* of the lowest contributor */
    uint32_t step_place;                      /* which has this place in its round */
};

/* `rules` outlive the tickets. */
struct mn_tickets mn_tickets_from(const struct mn_job_rules *rules, uint64_t iteration);
void mn_tickets_release(struct mn_tickets *tickets);

/* Fails unless a task that follows the protocol could send this ticket now. The next two take only
 * such tickets. */
int mn_tickets_check(const struct mn_tickets *tickets, uint64_t ticket, struct mn_error *err);
bool mn_tickets_have(const struct mn_tickets *tickets, uint64_t ticket);
void mn_tickets_take(struct mn_tickets *tickets, uint64_t ticket, const Mn__Step *step);

/* Sync only: whether the open round has all its tickets. */
bool mn_tickets_fill_round(const struct mn_tickets *tickets);

/* Once the chunk has applied a full round; in async mode, each ticket. */
void mn_tickets_close_round(struct mn_tickets *tickets);

/* Whether it is early enough to set the job's first values. */
bool mn_tickets_allow_store(const struct mn_tickets *tickets);

/* From now on it is too late for that: the chunk is in a checkpoint, or comes from one. */
void mn_tickets_begin(struct mn_tickets *tickets);

/* As the iteration of a copy that a checkpoint reads: whichever the chunk's snapshot left. */
#define MN_ANY_COPY UINT64_MAX

/* Which of a chunk's tickets a version lists. In sync mode, those of the open round are taken, but
 * are not in the values yet. */
enum mn_ticket_set { MN_TICKETS_TAKEN, MN_TICKETS_APPLIED };

/* Leaves the generation and the stores at 0. */
void mn_tickets_to_version(const struct mn_tickets *tickets, enum mn_ticket_set set,
                           struct mn_chunk_version *version);

/* From the applied tickets, so the open round is empty afterwards. Returns false, having changed
 * nothing, unless they fit the job. */
bool mn_tickets_from_version(struct mn_tickets *tickets, const Mn__ChunkVersion *version);

/* The tickets' fields of a chunk's image, which borrow from them. Reading returns false, having
 * changed nothing, if no chunk of this job could have written it. */
Mn__ChunkImage mn_tickets_image(struct mn_tickets *tickets);
bool mn_tickets_from_image(struct mn_tickets *tickets, const Mn__ChunkImage *image);

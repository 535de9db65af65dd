/* Which tickets a chunk has taken, so that it takes each exactly once. */
#pragma once

#include "lib/model/chunk_version.h"
#include "lib/model/footprint.h"

struct mn_tickets {
    bool has_begun;  /* false until the first is taken, or the chunk is in a checkpoint */
    uint64_t pushes; /* those that were not void */
    uint64_t taken_below;
    uint64_t taken[MN_TICKET_WINDOW / 64]; /* a ring over the tickets from taken_below up */
};

static inline uint64_t mn_tickets_per_iteration(const struct mn_job_rules *rules) {
    return rules->policy->is_sync ? rules->policy->workers : 1;
}

struct mn_tickets mn_tickets_from(const struct mn_job_rules *rules, uint64_t iteration);

/* Whether a task that follows the protocol could send this ticket to a chunk at `version`. The next
 * two take only such tickets. */
bool mn_tickets_expect(const struct mn_tickets *tickets, const struct mn_job_rules *rules,
                       uint64_t version, uint64_t ticket);
bool mn_tickets_have(const struct mn_tickets *tickets, uint64_t ticket);
void mn_tickets_take(struct mn_tickets *tickets, uint64_t ticket, const Mn__Step *step);

/* As the iteration of a copy that a checkpoint reads: whichever the chunk's snapshot left. */
#define MN_ANY_COPY UINT64_MAX

/* Which of a chunk's tickets a version lists. In sync mode, those of the open round are taken, but
 * are not in the values yet. */
enum mn_ticket_set { MN_TICKETS_TAKEN, MN_TICKETS_APPLIED };

/* For a chunk that stands at `iteration`. Leaves the generation and the stores at 0. */
void mn_tickets_to_version(const struct mn_tickets *tickets, const struct mn_job_rules *rules,
                           uint64_t iteration, enum mn_ticket_set set,
                           struct mn_chunk_version *version);

/* From the applied tickets. Returns false, having changed nothing, unless they fit the job. */
bool mn_tickets_from_version(struct mn_tickets *tickets, const struct mn_job_rules *rules,
                             const Mn__ChunkVersion *version);

/* The image borrows from the tickets. Reading fails if it cannot belong to this job. */
void mn_tickets_write_image(struct mn_tickets *tickets, Mn__ChunkImage *image);
bool mn_tickets_read_image(struct mn_tickets *tickets, const struct mn_job_rules *rules,
                           const Mn__ChunkImage *image);

/* Which tickets a chunk has taken, so that it takes each exactly once. */
#pragma once

#include "client/footprint.h"

struct mn_tickets {
    bool has_begun; /* false until the first is taken */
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
void mn_tickets_take(struct mn_tickets *tickets, uint64_t ticket);

/* Widens `range` to hold for these too. */
void mn_tickets_survey(const struct mn_tickets *tickets, Mn__TicketRange *range);

/* The image borrows from the tickets. Reading fails if it cannot belong to this job. */
void mn_tickets_write_image(struct mn_tickets *tickets, Mn__ChunkImage *image);
bool mn_tickets_read_image(struct mn_tickets *tickets, const struct mn_job_rules *rules,
                           const Mn__ChunkImage *image);

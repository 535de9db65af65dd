#include "server/tickets.h"

#include <string.h>

#include "base/memory.h"

struct mn_tickets mn_tickets_from(const struct mn_job_rules *rules, uint64_t iteration) {
    return (struct mn_tickets){.taken_below = iteration * mn_tickets_per_iteration(rules)};
}

bool mn_tickets_expect(const struct mn_tickets *tickets, const struct mn_job_rules *rules,
                       uint64_t version, uint64_t ticket) {
    uint64_t iteration = ticket / mn_tickets_per_iteration(rules);
    if (iteration >= rules->layout->model->end_iteration) return false;
    if (rules->policy->is_sync) return iteration <= version;
    return ticket < tickets->taken_below + MN_TICKET_WINDOW;
}

bool mn_tickets_have(const struct mn_tickets *tickets, uint64_t ticket) {
    return ticket < tickets->taken_below ||
           tickets->taken[ticket % MN_TICKET_WINDOW / 64] >> (ticket % 64) & 1;
}

static void flip(struct mn_tickets *tickets, uint64_t ticket) {
    tickets->taken[ticket % MN_TICKET_WINDOW / 64] ^= UINT64_C(1) << (ticket % 64);
}

void mn_tickets_take(struct mn_tickets *tickets, uint64_t ticket) {
    tickets->has_begun = true;
    flip(tickets, ticket);
    while (mn_tickets_have(tickets, tickets->taken_below)) flip(tickets, tickets->taken_below++);
}

void mn_tickets_survey(const struct mn_tickets *tickets, Mn__TicketRange *range) {
    uint64_t end = tickets->taken_below + MN_TICKET_WINDOW;
    while (end > tickets->taken_below && !mn_tickets_have(tickets, end - 1)) end--;
    range->all_taken_below = MN_MIN(range->all_taken_below, tickets->taken_below);
    range->none_taken_from = MN_MAX(range->none_taken_from, end);
}

void mn_tickets_write_image(struct mn_tickets *tickets, Mn__ChunkImage *image) {
    image->has_begun = tickets->has_begun;
    image->taken_below = tickets->taken_below;
    image->n_taken = MN_COUNT(tickets->taken);
    image->taken = tickets->taken;
}

bool mn_tickets_read_image(struct mn_tickets *tickets, const struct mn_job_rules *rules,
                           const Mn__ChunkImage *image) {
    uint64_t end_ticket = rules->layout->model->end_iteration * mn_tickets_per_iteration(rules);
    if (image->n_taken != MN_COUNT(tickets->taken) || image->taken_below > end_ticket) return false;
    tickets->has_begun = image->has_begun;
    tickets->taken_below = image->taken_below;
    memcpy(tickets->taken, image->taken, sizeof tickets->taken);
    return true;
}

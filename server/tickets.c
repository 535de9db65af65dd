#include "server/tickets.h"

#include <assert.h>
#include <string.h>

#include "lib/base/memory.h"

struct mn_tickets mn_tickets_from(const struct mn_job_rules *rules, uint64_t iteration) {
    uint64_t each = mn_tickets_per_iteration(rules);
    return (struct mn_tickets){.pushes = (iteration - rules->layout->model->first_iteration) * each,
                               .taken_below = iteration * each};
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

void mn_tickets_take(struct mn_tickets *tickets, uint64_t ticket, const Mn__Step *step) {
    assert(!mn_tickets_have(tickets, ticket));
    tickets->has_begun = true;
    tickets->pushes += !step->is_void || step->is_counted;
    flip(tickets, ticket);
    while (mn_tickets_have(tickets, tickets->taken_below)) flip(tickets, tickets->taken_below++);
}

void mn_tickets_to_version(const struct mn_tickets *tickets, const struct mn_job_rules *rules,
                           uint64_t iteration, enum mn_ticket_set set,
                           struct mn_chunk_version *version) {
    version->generation = version->stores = version->word_count = 0;
    version->iteration = iteration;
    version->pushes = tickets->pushes;
    version->taken_below = tickets->taken_below;
    if (rules->policy->is_sync && set == MN_TICKETS_APPLIED) {
        version->taken_below = iteration * rules->policy->workers;
        return;
    }
    /* The ring's word at the mark holds both ends of the window. */
    uint64_t far_end = (UINT64_C(1) << tickets->taken_below % 64) - 1;
    for (size_t i = 0; i < MN_TAKEN_WORDS; i++) {
        uint64_t word = tickets->taken[(tickets->taken_below / 64 + i) % MN_COUNT(tickets->taken)];
        version->taken[i] = i == 0                    ? word & ~far_end
                            : i + 1 == MN_TAKEN_WORDS ? word & far_end
                                                      : word;
        if (version->taken[i]) version->word_count = i + 1;
    }
}

bool mn_tickets_from_version(struct mn_tickets *tickets, const struct mn_job_rules *rules,
                             const Mn__ChunkVersion *version) {
    const Mn__Model *model = rules->layout->model;
    struct mn_tickets read = {
        .has_begun = true, .pushes = version->pushes, .taken_below = version->taken_below};
    uint64_t end = version->n_taken <= MN_TAKEN_WORDS ? mn_chunk_version_end(version) : UINT64_MAX;
    if (end - read.taken_below > MN_TICKET_WINDOW ||
        mn_chunk_version_has(version, read.taken_below))
        return false;
    uint64_t count = read.taken_below;
    for (uint64_t ticket = read.taken_below; ticket < end; ticket++) {
        if (!mn_chunk_version_has(version, ticket)) continue;
        flip(&read, ticket);
        count++;
    }
    if (version->iteration < model->first_iteration || version->iteration > model->end_iteration ||
        count != version->iteration * mn_tickets_per_iteration(rules))
        return false;
    *tickets = read;
    return true;
}

void mn_tickets_write_image(struct mn_tickets *tickets, Mn__ChunkImage *image) {
    image->has_begun = tickets->has_begun;
    image->has_pushes = true;
    image->pushes = tickets->pushes;
    image->taken_below = tickets->taken_below;
    image->n_taken = MN_COUNT(tickets->taken);
    image->taken = tickets->taken;
}

bool mn_tickets_read_image(struct mn_tickets *tickets, const struct mn_job_rules *rules,
                           const Mn__ChunkImage *image) {
    uint64_t end_ticket = rules->layout->model->end_iteration * mn_tickets_per_iteration(rules);
    if (image->n_taken != MN_COUNT(tickets->taken) || image->taken_below > end_ticket) return false;
    tickets->has_begun = image->has_begun;
    tickets->pushes = image->pushes;
    tickets->taken_below = image->taken_below;
    memcpy(tickets->taken, image->taken, sizeof tickets->taken);
    return true;
}

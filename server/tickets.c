#include "server/tickets.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "server/hyperparameters.h"

struct mn_tickets mn_tickets_from(const struct mn_job_rules *rules, uint64_t iteration) {
    uint32_t size = rules->policy->is_sync ? rules->policy->workers : 1;
    return (struct mn_tickets){.rules = rules,
                               .round_size = size,
                               .iteration = iteration,
                               .pushes = (iteration - rules->layout->model->first_iteration) * size,
                               .taken_below = iteration * size,
                               .step = mn_message_copy(&(Mn__Step){MN_MESSAGE(step)})};
}

void mn_tickets_release(struct mn_tickets *tickets) {
    mn_message_free(tickets->step);
}

/* A sync ticket needs its round's weights, and the scheduler leases no async one past the ring. So
 * a late or repeated ticket passes, and an early one cannot come. */
static bool is_expected(const struct mn_tickets *tickets, uint64_t ticket) {
    uint64_t iteration = ticket / tickets->round_size;
    if (iteration >= tickets->rules->layout->model->end_iteration) return false;
    if (tickets->rules->policy->is_sync) return iteration <= tickets->iteration;
    return ticket < tickets->taken_below + MN_TICKET_SPAN;
}

int mn_tickets_check(const struct mn_tickets *tickets, uint64_t ticket, struct mn_error *err) {
    if (is_expected(tickets, ticket)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "ticket %" PRIu64 " is too early", ticket);
}

bool mn_tickets_have(const struct mn_tickets *tickets, uint64_t ticket) {
    return ticket < tickets->taken_below ||
           tickets->taken[ticket % MN_TICKET_SPAN / 64] >> (ticket % 64) & 1;
}

static void flip(struct mn_tickets *tickets, uint64_t ticket) {
    tickets->taken[ticket % MN_TICKET_SPAN / 64] ^= UINT64_C(1) << (ticket % 64);
}

/* Each table has a group, and each chunk keeps each round's step. So the groups, which hold only
 * numbers, go into the memory of the last ones. */
static void keep_step(struct mn_tickets *tickets, const Mn__Step *step, uint32_t place) {
    Mn__Step *earlier = tickets->step, rest = *step;
    bool reuses_groups = earlier->n_groups == step->n_groups;
    if (reuses_groups) rest.n_groups = 0;
    tickets->step = mn_message_copy(&rest);
    if (reuses_groups) {
        for (size_t i = 0; i < earlier->n_groups; i++) {
            ProtobufCMessage base = earlier->groups[i]->base;
            *earlier->groups[i] = *step->groups[i];
            earlier->groups[i]->base = base;
        }
        tickets->step->groups = earlier->groups;
        tickets->step->n_groups = earlier->n_groups;
        earlier->groups = NULL;
        earlier->n_groups = 0;
    }
    mn_message_free(earlier);
    tickets->step_place = place;
}

void mn_tickets_take(struct mn_tickets *tickets, uint64_t ticket, const Mn__Step *step) {
    assert(is_expected(tickets, ticket) && !mn_tickets_have(tickets, ticket));
    tickets->has_begun = true;
    tickets->pushes += !step->is_noop || step->is_counted;
    if (step->has_whole && !step->is_noop) tickets->digest += mn_random_bits(0, step->whole);
    flip(tickets, ticket);
    while (mn_tickets_have(tickets, tickets->taken_below)) flip(tickets, tickets->taken_below++);
    if (!tickets->rules->policy->is_sync || step->is_noop) return;

    /* The lowest ticket's numbers count, so the order of arrival changes no result. */
    uint32_t place = (uint32_t)(ticket % tickets->round_size);
    if (tickets->contributors++ == 0 || place < tickets->step_place)
        keep_step(tickets, step, place);
    assert(tickets->contributors <= tickets->round_size);
}

bool mn_tickets_fill_round(const struct mn_tickets *tickets) {
    return tickets->taken_below == (tickets->iteration + 1) * tickets->round_size;
}

void mn_tickets_close_round(struct mn_tickets *tickets) {
    assert(tickets->rules->policy->is_sync ? mn_tickets_fill_round(tickets)
                                           : tickets->taken_below <= tickets->iteration + 1);
    tickets->iteration++;
    tickets->applied_digest = tickets->digest;
    tickets->last_contributors = tickets->contributors;
    tickets->contributors = 0;
}

/* A later store is a repeat, or comes from a task that was given up. It would undo training. */
bool mn_tickets_allow_store(const struct mn_tickets *tickets) {
    return !tickets->has_begun &&
           tickets->iteration <= tickets->rules->layout->model->first_iteration;
}

void mn_tickets_begin(struct mn_tickets *tickets) {
    tickets->has_begun = true;
}

void mn_tickets_to_version(const struct mn_tickets *tickets, enum mn_ticket_set set,
                           struct mn_chunk_version *version) {
    version->generation = version->stores = version->word_count = 0;
    version->iteration = tickets->iteration;
    version->pushes = tickets->pushes;
    version->digest = set == MN_TICKETS_APPLIED ? tickets->applied_digest : tickets->digest;
    version->taken_below = tickets->taken_below;
    if (tickets->rules->policy->is_sync && set == MN_TICKETS_APPLIED) {
        version->taken_below = tickets->iteration * tickets->round_size;
        return;
    }
    /* The ring's word at the mark holds both ends of the span. */
    uint64_t far_end = (UINT64_C(1) << tickets->taken_below % 64) - 1;
    for (size_t i = 0; i < MN_TAKEN_WORDS; i++) {
        uint64_t word = tickets->taken[(tickets->taken_below / 64 + i) % MN_COUNT(tickets->taken)];
        version->taken[i] = i == 0                    ? word & ~far_end
                            : i + 1 == MN_TAKEN_WORDS ? word & far_end
                                                      : word;
        if (version->taken[i]) version->word_count = i + 1;
    }
}

/* Whether they make whole rounds up to the iteration. In sync mode those have no gaps, and there
 * may be up to `most_open` tickets more, among which are the contributors. */
static bool are_possible(const struct mn_tickets *tickets, uint64_t most_open) {
    const Mn__Model *model = tickets->rules->layout->model;
    if (tickets->iteration < model->first_iteration || tickets->iteration > model->end_iteration)
        return false;
    uint64_t count = tickets->taken_below, closed = tickets->iteration * tickets->round_size;
    for (size_t i = 0; i < MN_COUNT(tickets->taken); i++)
        count += (uint64_t)__builtin_popcountll(tickets->taken[i]);
    if (count < tickets->taken_below || count < closed + tickets->contributors) return false;
    if (!tickets->rules->policy->is_sync) return count == closed;
    return tickets->taken_below >= closed && count <= closed + most_open;
}

bool mn_tickets_from_version(struct mn_tickets *tickets, const Mn__ChunkVersion *version) {
    struct mn_tickets read = *tickets;
    read.iteration = version->iteration;
    read.has_begun = true;
    read.pushes = version->pushes;
    read.digest = read.applied_digest = version->digest;
    read.taken_below = version->taken_below;
    read.contributors = 0;
    memset(read.taken, 0, sizeof read.taken);
    uint64_t end = version->n_taken <= MN_TAKEN_WORDS ? mn_chunk_version_end(version) : UINT64_MAX;
    if (end - read.taken_below > MN_TICKET_SPAN || mn_chunk_version_has(version, read.taken_below))
        return false;
    for (uint64_t ticket = read.taken_below; ticket < end; ticket++)
        if (mn_chunk_version_has(version, ticket)) flip(&read, ticket);
    if (!are_possible(&read, 0)) return false;
    *tickets = read;
    return true;
}

Mn__ChunkImage mn_tickets_image(struct mn_tickets *tickets) {
    assert(are_possible(tickets, tickets->round_size));
    return (Mn__ChunkImage){MN_MESSAGE(chunk_image),
                            .iteration = tickets->iteration,
                            .has_begun = tickets->has_begun,
                            .pushes = tickets->pushes,
                            .has_digest = true,
                            .digest = tickets->digest,
                            .has_applied_digest = true,
                            .applied_digest = tickets->applied_digest,
                            .taken_below = tickets->taken_below,
                            .n_taken = MN_COUNT(tickets->taken),
                            .taken = tickets->taken,
                            .contributors = tickets->contributors,
                            .last_contributors = tickets->last_contributors,
                            .round_step = tickets->step,
                            .step_place = tickets->step_place};
}

bool mn_tickets_from_image(struct mn_tickets *tickets, const Mn__ChunkImage *image) {
    const Mn__Step *step = image->round_step;
    struct mn_tickets read = *tickets;
    read.iteration = image->iteration;
    read.has_begun = image->has_begun;
    read.pushes = image->pushes;
    read.digest = image->digest;
    read.applied_digest = image->applied_digest;
    read.taken_below = image->taken_below;
    read.contributors = image->contributors;
    read.last_contributors = image->last_contributors;
    if (image->n_taken != MN_COUNT(read.taken)) return false;
    memcpy(read.taken, image->taken, sizeof read.taken);
    if (!are_possible(&read, read.round_size) ||
        (read.contributors && (step->is_noop || !mn_hyperparameters_are_sound(read.rules, step))))
        return false;
    *tickets = read;
    keep_step(tickets, step, image->step_place);
    return true;
}

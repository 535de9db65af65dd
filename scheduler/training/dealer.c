/* Who is leased what, and who has to give it up. */
#include "lib/base/clock.h"
#include "scheduler/training/ledger_parts.h"

enum {
    ASSEMBLY_MS = 5000, /* how long the first ticket waits for all ranks to be ready */
    STRAGGLER_STEPS = 4,
    STRAGGLER_MIN_MS = 1000,
};

static bool can_take_work(const struct mn_ledger *ledger, uint32_t rank) {
    const struct seat *seat = &ledger->seats[rank];
    return seat->is_ready && seat->presence == MN_PRESENT && !seat->is_benched &&
           ledger->chore_holder != (int)rank;
}

/* A rank that is waiting for work, and has been given none. */
static int find_hungry(const struct mn_ledger *ledger) {
    for (uint32_t rank = 0; rank < ledger->workers; rank++)
        if (ledger->seats[rank].is_idle && ledger->seats[rank].ticket_count == 0 &&
            can_take_work(ledger, rank))
            return (int)rank;
    return NOBODY;
}

/* The rank with the least to do; in sync mode, first the least dealt in this round. */
static int least_loaded(const struct mn_ledger *ledger, uint64_t round, size_t *load) {
    int best = NOBODY;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        const struct seat *seat = &ledger->seats[rank];
        size_t dealt = ledger->is_sync && seat->latest_round == round ? seat->dealt_in_round : 0;
        size_t weight = dealt * MN_TICKET_SPAN + seat->ticket_count;
        if (!can_take_work(ledger, rank) || (best != NOBODY && weight >= *load)) continue;
        best = (int)rank;
        *load = weight;
    }
    return best;
}

static void lease_to(struct mn_ledger *ledger, int rank, uint64_t ticket, int64_t now_ms) {
    uint64_t round = ticket / ledger->round_tickets;
    struct seat *seat = &ledger->seats[rank];
    seat->tickets = mn_resize(seat->tickets, seat->ticket_count + 1, sizeof *seat->tickets);
    size_t at = seat->ticket_count++;
    for (; at > 0 && seat->tickets[at - 1] > ticket; at--)
        seat->tickets[at] = seat->tickets[at - 1];
    seat->tickets[at] = ticket;
    if (at == 0) seat->busy_since_ms = now_ms;
    seat->dealt_in_round = seat->latest_round == round ? seat->dealt_in_round + 1 : 1;
    seat->latest_round = round;
    seat->has_news = true;
    *holder_of(ledger, ticket) = (int16_t)rank;
    ledger->first_lease_ms = MN_MIN(ledger->first_lease_ms, now_ms);
}

static bool lease_ticket(struct mn_ledger *ledger, uint64_t ticket, size_t load_limit,
                         int64_t now_ms) {
    size_t load = 0;
    int rank = least_loaded(ledger, ticket / ledger->round_tickets, &load);
    if (rank == NOBODY || load >= load_limit) return false;
    lease_to(ledger, rank, ticket, now_ms);
    return true;
}

/* No ticket from this one up may be leased yet. */
static uint64_t barrier(const struct mn_ledger *ledger) {
    return MN_MIN(ledger->next_cut, ledger->extra_cut) * ledger->round_tickets;
}

static bool is_loading(const struct mn_ledger *ledger) {
    return ledger->has_chore && ledger->chore.kind == MN__WORK__KIND__LOAD;
}

static bool awaits_first_rank(const struct mn_ledger *ledger) {
    return is_loading(ledger) && ledger->loads_on_first_rank &&
           ledger->seats[0].presence == MN_PRESENT;
}

static int choose_for_chore(const struct mn_ledger *ledger) {
    if (awaits_first_rank(ledger)) return can_take_work(ledger, 0) ? 0 : NOBODY;
    int rank = find_hungry(ledger);
    size_t load = 0;
    if (rank != NOBODY || ledger->model->has_own_data) return rank;
    return least_loaded(ledger, UINT64_MAX, &load);
}

static void deal_chore(struct mn_ledger *ledger) {
    bool saves = ledger->wanted_save > ledger->dealt_save;
    if (saves) mn_ledger_hasten_cut(ledger);
    if (!ledger->has_chore && ledger->held_copy == NO_ITERATION &&
        ledger->done_below >= barrier(ledger)) {
        bool is_last = ledger->next_cut == ledger->milestones->end_iteration;
        ledger->chore.kind = is_last ? MN__WORK__KIND__LAST_CUT : MN__WORK__KIND__CUT;
        if (ledger->extra_cut < ledger->next_cut) ledger->chore.kind = MN__WORK__KIND__COPY;
        ledger->chore.number = MN_MIN(ledger->next_cut, ledger->extra_cut);
        ledger->chore.has_save = saves;
        ledger->chore.save = saves ? ledger->wanted_save : 0;
        ledger->dealt_save = ledger->wanted_save;
        ledger->has_chore = true;
    }
    if (!ledger->has_chore || ledger->chore_holder != NOBODY) return;
    if (ledger->model->has_own_data && ledger->held_copy != NO_ITERATION) return;
    int rank = choose_for_chore(ledger);
    if (rank == NOBODY) return;
    /* Its tickets should not wait behind a long test. */
    mn_ledger_take_back(ledger, &ledger->seats[rank], true);
    ledger->chore_holder = rank;
}

/* Whoever has sat on the lowest ticket for too long loses its leases, if another rank is waiting,
 * or (in async mode) has gone on meanwhile. */
static void bench_straggler(struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->done_below == ledger->never_leased_from || ledger->step_ms < 0) return;
    int holder = *holder_of(ledger, ledger->done_below);
    int64_t limit_ms = MN_MAX(STRAGGLER_MIN_MS, (int64_t)(STRAGGLER_STEPS * ledger->step_ms));
    if (holder == NOBODY || busy_ms(ledger, &ledger->seats[holder], now_ms) < limit_ms) return;
    uint64_t round = ledger->done_below / ledger->round_tickets;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        const struct seat *seat = &ledger->seats[rank];
        bool is_waiting = seat->ticket_count == 0 ||
                          (ledger->is_sync ? seat->tickets[0] / ledger->round_tickets > round
                                           : busy_ms(ledger, seat, now_ms) < limit_ms / 2);
        if (!is_waiting || !can_take_work(ledger, rank)) continue;
        mn_ledger_take_back(ledger, &ledger->seats[holder], true);
        ledger->seats[holder].is_benched = true;
        return;
    }
}

static bool has_assembled(const struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->first_lease_ms != MN_NEVER || ledger->first_ready_ms < now_ms - ASSEMBLY_MS)
        return true;
    uint32_t ready = 0, present = 0;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        ready += ledger->seats[rank].is_ready;
        present += ledger->seats[rank].presence == MN_PRESENT;
    }
    return ready >= MN_MIN(ledger->awaited_ranks, present);
}

static uint64_t horizon(const struct mn_ledger *ledger) {
    uint64_t end = ledger->is_sync ? (mn_ledger_iteration(ledger) + ledger->depth) * ledger->workers
                                   : ledger->done_below + MN_TICKET_SPAN;
    return MN_MIN(end, barrier(ledger));
}

/* Tickets are then mere numbers: no data waits for one. */
static bool any_will_do(const struct mn_ledger *ledger) {
    return ledger->model->has_own_data && !ledger->is_sync;
}

static void deal_tickets(struct mn_ledger *ledger, int64_t now_ms) {
    for (uint64_t ticket = ledger->done_below; ledger->orphan_count > 0; ticket++) {
        if (*holder_of(ledger, ticket) != NOBODY) continue;
        /* Or the first rank back from a barrier would hoard them, and the others draw new ones. */
        bool can_wait = any_will_do(ledger) && !ledger->is_spoiled[ticket % MN_TICKET_SPAN];
        if (!lease_ticket(ledger, ticket, can_wait ? ledger->depth : SIZE_MAX, now_ms)) return;
        ledger->seats[*holder_of(ledger, ticket)].adopted_at = ledger->never_leased_from;
        ledger->orphan_count--;
    }
    uint64_t end = horizon(ledger);
    while (ledger->never_leased_from < end &&
           lease_ticket(ledger, ledger->never_leased_from,
                        ledger->is_sync ? SIZE_MAX : ledger->depth, now_ms))
        ledger->never_leased_from++;
}

/* Who should pass a void ticket: a rank with its own in the round, as it is held there anyway. */
static int choose_for_void(struct mn_ledger *ledger, uint64_t ticket) {
    uint64_t first = ticket - ticket % ledger->workers;
    int chosen = NOBODY;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        const struct seat *seat = &ledger->seats[rank];
        if (!seat->is_ready || seat->presence != MN_PRESENT) continue;
        bool has_own = first + rank < ledger->done_below ||
                       *holder_of(ledger, first + rank) == DONE ||
                       *holder_of(ledger, first + rank) == (int)rank;
        if (has_own) return (int)rank;
        if (chosen == NOBODY) chosen = (int)rank;
    }
    return chosen;
}

/* Rounds of ranks with their own data. */
static void deal_places(struct mn_ledger *ledger, int64_t now_ms) {
    for (uint64_t end = horizon(ledger); ledger->never_leased_from < end; ledger->orphan_count++)
        *holder_of(ledger, ledger->never_leased_from++) = NOBODY;
    for (int deals_voids = 0; deals_voids <= 1; deals_voids++) {
        for (uint64_t ticket = ledger->done_below;
             ledger->orphan_count > 0 && ticket < ledger->never_leased_from; ticket++) {
            int rank = (int)(ticket % ledger->workers);
            bool is_void = ledger->is_spoiled[ticket % MN_TICKET_SPAN] ||
                           ledger->seats[rank].presence != MN_PRESENT;
            if (*holder_of(ledger, ticket) != NOBODY || is_void != deals_voids) continue;
            if (is_void) rank = choose_for_void(ledger, ticket);
            if (rank == NOBODY || !ledger->seats[rank].is_ready) continue;
            lease_to(ledger, rank, ticket, now_ms);
            ledger->orphan_count--;
        }
    }
}

/* A rank that is busy with something else must hold up neither a cut nor, where any ticket will
 * do, the other ranks or the count of iterations. */
static void recall(struct mn_ledger *ledger, int64_t now_ms) {
    bool is_any_hungry = find_hungry(ledger) != NOBODY && !awaits_first_rank(ledger);
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        struct seat *seat = &ledger->seats[rank];
        bool is_recalled = is_any_hungry && ledger->chore_holder == (int)rank;
        if (any_will_do(ledger) && seat->ticket_count > 0)
            is_recalled = is_any_hungry ||
                          ledger->never_leased_from - MN_MAX(seat->tickets[0], seat->adopted_at) >
                              MN_TICKET_SPAN / 2 ||
                          (ledger->last_ticket_ms > seat->busy_since_ms &&
                           busy_ms(ledger, seat, now_ms) > STRAGGLER_MIN_MS);
        seat->has_news |= is_recalled && !seat->is_recalled;
        seat->is_recalled = is_recalled;
    }
}

void mn_ledger_deal(struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->milestones->is_finished || ledger->has_done_last_cut) return;
    deal_chore(ledger);
    bool has_own_data = ledger->model->has_own_data;
    if (!is_loading(ledger) && has_own_data && ledger->is_sync) {
        deal_places(ledger, now_ms);
    } else if (!is_loading(ledger)) {
        if (!has_assembled(ledger, now_ms)) return;
        if (!has_own_data) bench_straggler(ledger, now_ms);
        deal_tickets(ledger, now_ms);
    }
    recall(ledger, now_ms);
}

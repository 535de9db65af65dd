#include "scheduler/ledger.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

enum {
    /* One ticket to run, one to read ahead for, and one to cover the trip to the scheduler. In sync
     * mode, as many rounds. */
    LEASE_DEPTH = 3,
    ASSEMBLY_MS = 5000, /* how long the first ticket waits for all ranks to be ready */
    STRAGGLER_STEPS = 4,
    STRAGGLER_MIN_MS = 1000,
    NOBODY = -1,
    DONE = -2,
};

_Static_assert(LEASE_DEPTH *MN_MAX_WORKERS <= MN_TICKET_WINDOW, "the window must cover the leases");

struct seat {
    bool is_ready, is_benched, has_news;
    uint64_t *tickets; /* ascending */
    size_t ticket_count;
    int64_t busy_since_ms;
    uint64_t latest_round, dealt_in_round;
};

#define NO_ITERATION UINT64_MAX

struct mn_ledger {
    const Mn__Model *model;
    Mn__Milestones *milestones;
    bool is_sync;
    uint32_t workers, round_tickets, awaited_ranks;
    struct seat *seats;

    uint64_t next_cut; /* the first of the model's that has not been copied */
    uint64_t done_below, never_leased_from;
    size_t orphan_count;
    int16_t holders[MN_TICKET_WINDOW]; /* a ring over the tickets between those two marks */

    /* The load or a cut. There is one at a time. */
    Mn__Work chore;
    bool has_chore;
    int chore_holder;

    uint32_t wanted_save, dealt_save;
    bool wants_copy;
    uint64_t extra_cut, held_copy; /* iterations, or NO_ITERATION */

    int64_t first_ready_ms, first_lease_ms, last_ticket_ms, round_opened_ms;
    double step_ms; /* a running mean; negative until a ticket is done */
};

static uint64_t cut_after(const Mn__Model *model, const Mn__Milestones *milestones,
                          uint64_t iteration) {
    uint64_t next = milestones->end_iteration;
    for (size_t i = 0; i < model->n_cut_periods; i++) {
        uint64_t period = model->cut_periods[i];
        if (period > 0 && period < next) next = MN_MIN(next, (iteration / period + 1) * period);
    }
    return next;
}

void mn_milestones_rewind(Mn__Milestones *milestones, const Mn__Model *model, uint64_t iteration,
                          bool is_loaded) {
    milestones->is_loaded = is_loaded;
    /* A cut at a checkpoint's own iteration may not have been finished, so it is done again. */
    if (iteration > model->first_iteration)
        milestones->next_cut = cut_after(model, milestones, iteration - 1);
    else
        milestones->next_cut =
            model->cut_at_start ? iteration : cut_after(model, milestones, iteration);
}

static int16_t *holder_of(struct mn_ledger *ledger, uint64_t ticket) {
    return &ledger->holders[ticket % MN_TICKET_WINDOW];
}

struct mn_ledger *mn_ledger_new(const struct mn_ledger_config *config) {
    const Mn__Policy *policy = config->policy;
    const Mn__TicketRange *tickets = &config->tickets;
    struct mn_ledger *ledger = mn_alloc(1, sizeof *ledger);
    ledger->model = config->model;
    ledger->milestones = config->milestones;
    ledger->is_sync = policy->is_sync;
    ledger->workers = policy->workers;
    ledger->round_tickets = policy->is_sync ? policy->workers : 1;
    ledger->awaited_ranks = config->awaited_ranks;
    ledger->seats = mn_alloc(policy->workers, sizeof *ledger->seats);
    ledger->next_cut = config->milestones->next_cut;
    ledger->done_below = tickets->all_taken_below;
    ledger->orphan_count =
        MN_MIN(tickets->none_taken_from - MN_MIN(tickets->none_taken_from, ledger->done_below),
               MN_TICKET_WINDOW);
    ledger->never_leased_from = ledger->done_below + ledger->orphan_count;
    for (size_t i = 0; i < ledger->orphan_count; i++)
        *holder_of(ledger, ledger->done_below + i) = NOBODY;
    ledger->chore =
        (Mn__Work){MN_MESSAGE(work), MN__WORK__KIND__LOAD, config->model->first_iteration};
    ledger->has_chore = !config->milestones->is_loaded;
    ledger->chore_holder = NOBODY;
    ledger->extra_cut = ledger->held_copy = NO_ITERATION;
    ledger->first_ready_ms = ledger->first_lease_ms = MN_NEVER;
    ledger->step_ms = -1;
    return ledger;
}

void mn_ledger_free(struct mn_ledger *ledger) {
    if (!ledger) return;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) free(ledger->seats[rank].tickets);
    free(ledger->seats);
    free(ledger);
}

void mn_ledger_ready(struct mn_ledger *ledger, uint32_t rank, bool is_idle, int64_t now_ms) {
    ledger->seats[rank].is_ready = true;
    if (is_idle) ledger->seats[rank].is_benched = false;
    ledger->first_ready_ms = MN_MIN(ledger->first_ready_ms, now_ms);
}

static void take_back_tickets(struct mn_ledger *ledger, struct seat *seat) {
    for (size_t i = 0; i < seat->ticket_count; i++) *holder_of(ledger, seat->tickets[i]) = NOBODY;
    ledger->orphan_count += seat->ticket_count;
    seat->ticket_count = 0;
    seat->has_news = true;
}

void mn_ledger_vacate(struct mn_ledger *ledger, uint32_t rank) {
    struct seat *seat = &ledger->seats[rank];
    take_back_tickets(ledger, seat);
    seat->is_ready = seat->is_benched = false;
    if (ledger->chore_holder == (int)rank) ledger->chore_holder = NOBODY;
}

static void remove_ticket(struct seat *seat, uint64_t ticket) {
    size_t kept = 0;
    for (size_t i = 0; i < seat->ticket_count; i++)
        if (seat->tickets[i] != ticket) seat->tickets[kept++] = seat->tickets[i];
    seat->ticket_count = kept;
    seat->has_news = true;
}

static int64_t busy_ms(const struct mn_ledger *ledger, const struct seat *seat, int64_t now_ms) {
    return now_ms - MN_MAX(seat->busy_since_ms, ledger->round_opened_ms);
}

static bool finish_ticket(struct mn_ledger *ledger, uint32_t rank, uint64_t ticket,
                          int64_t now_ms) {
    struct seat *seat = &ledger->seats[rank];
    double took_ms = (double)busy_ms(ledger, seat, now_ms);
    seat->busy_since_ms = now_ms;
    seat->is_benched = false;
    int16_t *holder = holder_of(ledger, ticket);
    if (ticket < ledger->done_below || ticket >= ledger->never_leased_from || *holder == DONE)
        return false;

    if (*holder == (int)rank)
        ledger->step_ms = ledger->step_ms < 0 ? took_ms : 0.9 * ledger->step_ms + 0.1 * took_ms;
    if (*holder == NOBODY)
        ledger->orphan_count--;
    else
        remove_ticket(&ledger->seats[*holder], ticket);
    *holder = DONE;
    ledger->last_ticket_ms = now_ms;
    while (ledger->done_below < ledger->never_leased_from &&
           *holder_of(ledger, ledger->done_below) == DONE)
        if (++ledger->done_below % ledger->round_tickets == 0 && ledger->is_sync)
            ledger->round_opened_ms = now_ms;
    return true;
}

void mn_ledger_cut_copied(struct mn_ledger *ledger, uint64_t iteration) {
    if (!ledger->has_chore || ledger->chore.number != iteration) return;
    if (ledger->chore.kind == MN__WORK__KIND__COPY)
        ledger->extra_cut = NO_ITERATION;
    else if (ledger->chore.kind == MN__WORK__KIND__CUT && ledger->next_cut == iteration)
        ledger->next_cut = cut_after(ledger->model, ledger->milestones, iteration);
    else
        return;
    if (ledger->wanted_save > ledger->dealt_save) return; /* the copy to keep is that save's */
    if (ledger->wants_copy) ledger->held_copy = iteration;
    ledger->wants_copy = false;
}

bool mn_ledger_finish(struct mn_ledger *ledger, uint32_t rank, const Mn__Work *work,
                      int64_t now_ms) {
    if (work->kind == MN__WORK__KIND__TICKET)
        return finish_ticket(ledger, rank, work->number, now_ms);
    if (!ledger->has_chore || work->kind != ledger->chore.kind ||
        work->number != ledger->chore.number || work->save != ledger->chore.save)
        return false;
    mn_ledger_cut_copied(ledger, work->number);
    if (ledger->chore_holder != NOBODY) ledger->seats[ledger->chore_holder].has_news = true;
    ledger->seats[rank].busy_since_ms = now_ms;
    ledger->milestones->is_loaded = true;
    ledger->milestones->next_cut = ledger->next_cut;
    ledger->milestones->is_finished = work->kind == MN__WORK__KIND__LAST_CUT;
    ledger->has_chore = false;
    ledger->chore_holder = NOBODY;
    return true;
}

static uint64_t first_unleased_iteration(const struct mn_ledger *ledger) {
    return mn_round_up(ledger->never_leased_from, ledger->round_tickets) / ledger->round_tickets;
}

static void hasten_cut(struct mn_ledger *ledger) {
    uint64_t iteration = first_unleased_iteration(ledger);
    /* If one of the model's cuts comes as soon, it serves. */
    if (ledger->extra_cut == NO_ITERATION && !ledger->has_chore && iteration < ledger->next_cut)
        ledger->extra_cut = iteration;
}

void mn_ledger_request_copy(struct mn_ledger *ledger) {
    ledger->wants_copy = true;
    hasten_cut(ledger);
}

void mn_ledger_request_save(struct mn_ledger *ledger, uint32_t number) {
    ledger->wanted_save = MN_MAX(ledger->wanted_save, number);
}

bool mn_ledger_held_copy(const struct mn_ledger *ledger, uint64_t *iteration) {
    *iteration = ledger->held_copy;
    return ledger->held_copy != NO_ITERATION;
}

void mn_ledger_release_copy(struct mn_ledger *ledger) {
    ledger->held_copy = NO_ITERATION;
}

uint64_t mn_ledger_oldest_copy(const struct mn_ledger *ledger) {
    uint64_t oldest = MN_MIN(ledger->held_copy, ledger->milestones->next_cut);
    oldest = MN_MIN(oldest, mn_ledger_iteration(ledger));
    return ledger->has_chore ? MN_MIN(oldest, ledger->chore.number) : oldest;
}

void mn_ledger_stop(struct mn_ledger *ledger) {
    Mn__Milestones *milestones = ledger->milestones;
    milestones->end_iteration = MN_MIN(milestones->end_iteration, first_unleased_iteration(ledger));
    milestones->next_cut = MN_MIN(milestones->next_cut, milestones->end_iteration);
    ledger->next_cut = MN_MIN(ledger->next_cut, milestones->end_iteration);
}

static bool can_take_work(const struct mn_ledger *ledger, uint32_t rank) {
    const struct seat *seat = &ledger->seats[rank];
    return seat->is_ready && !seat->is_benched && ledger->chore_holder != (int)rank;
}

/* The rank with the least to do; in sync mode, first the least dealt in this round. */
static int least_loaded(const struct mn_ledger *ledger, uint64_t round, size_t *load) {
    int best = NOBODY;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        const struct seat *seat = &ledger->seats[rank];
        size_t dealt = ledger->is_sync && seat->latest_round == round ? seat->dealt_in_round : 0;
        size_t weight = dealt * MN_TICKET_WINDOW + seat->ticket_count;
        if (!can_take_work(ledger, rank) || (best != NOBODY && weight >= *load)) continue;
        best = (int)rank;
        *load = weight;
    }
    return best;
}

static bool lease_ticket(struct mn_ledger *ledger, uint64_t ticket, size_t load_limit,
                         int64_t now_ms) {
    uint64_t round = ticket / ledger->round_tickets;
    size_t load = 0;
    int rank = least_loaded(ledger, round, &load);
    if (rank == NOBODY || load >= load_limit) return false;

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
    return true;
}

/* No ticket from this one up may be leased yet. */
static uint64_t barrier(const struct mn_ledger *ledger) {
    return MN_MIN(ledger->next_cut, ledger->extra_cut) * ledger->round_tickets;
}

static void deal_chore(struct mn_ledger *ledger) {
    bool saves = ledger->wanted_save > ledger->dealt_save;
    if (saves) hasten_cut(ledger);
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
    size_t load = 0;
    int rank = least_loaded(ledger, UINT64_MAX, &load);
    if (rank == NOBODY) return;
    take_back_tickets(ledger, &ledger->seats[rank]); /* they should not wait behind a long test */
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
        take_back_tickets(ledger, &ledger->seats[holder]);
        ledger->seats[holder].is_benched = true;
        return;
    }
}

static bool has_assembled(const struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->first_lease_ms != MN_NEVER || ledger->first_ready_ms < now_ms - ASSEMBLY_MS)
        return true;
    uint32_t ready = 0;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) ready += ledger->seats[rank].is_ready;
    return ready >= ledger->awaited_ranks;
}

void mn_ledger_deal(struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->milestones->is_finished) return;
    deal_chore(ledger);
    bool is_loading = ledger->has_chore && ledger->chore.kind == MN__WORK__KIND__LOAD;
    if (is_loading || !has_assembled(ledger, now_ms)) return;
    bench_straggler(ledger, now_ms);

    for (uint64_t ticket = ledger->done_below; ledger->orphan_count > 0; ticket++) {
        if (*holder_of(ledger, ticket) != NOBODY) continue;
        if (!lease_ticket(ledger, ticket, SIZE_MAX, now_ms)) return;
        ledger->orphan_count--;
    }
    uint64_t horizon = ledger->done_below + MN_TICKET_WINDOW;
    if (ledger->is_sync)
        horizon =
            (ledger->done_below / ledger->round_tickets + LEASE_DEPTH) * ledger->round_tickets;
    horizon = MN_MIN(horizon, barrier(ledger));
    while (ledger->never_leased_from < horizon &&
           lease_ticket(ledger, ledger->never_leased_from, ledger->is_sync ? SIZE_MAX : LEASE_DEPTH,
                        now_ms))
        ledger->never_leased_from++;
}

bool mn_ledger_has_news(const struct mn_ledger *ledger, uint32_t rank) {
    return ledger->seats[rank].has_news;
}

Mn__Work *mn_ledger_read_leases(struct mn_ledger *ledger, uint32_t rank, size_t *count) {
    struct seat *seat = &ledger->seats[rank];
    Mn__Work *leases = mn_alloc(seat->ticket_count + 1, sizeof *leases);
    *count = 0;
    if (ledger->chore_holder == (int)rank) leases[(*count)++] = ledger->chore;
    for (size_t i = 0; i < seat->ticket_count; i++)
        leases[(*count)++] = (Mn__Work){MN_MESSAGE(work), MN__WORK__KIND__TICKET, seat->tickets[i]};
    seat->has_news = false;
    return leases;
}

uint64_t mn_ledger_iteration(const struct mn_ledger *ledger) {
    return ledger->done_below / ledger->round_tickets;
}

uint64_t mn_ledger_elapsed_ms(const struct mn_ledger *ledger) {
    if (ledger->last_ticket_ms < ledger->first_lease_ms) return 0;
    return (uint64_t)(ledger->last_ticket_ms - ledger->first_lease_ms);
}

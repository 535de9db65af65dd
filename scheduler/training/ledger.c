#include "scheduler/training/ledger.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/model/chunk_version.h"
#include "lib/model/plan.h"
#include "scheduler/training/ledger_parts.h"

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

static void enter_old_ticket(struct mn_ledger *ledger, uint64_t ticket,
                             const Mn__ChunkVersions *survey) {
    size_t takers = 0;
    for (size_t i = 0; survey && i < survey->n_distinct; i++)
        takers += mn_chunk_version_has(survey->distinct[i], ticket);
    bool is_done = survey && takers == survey->n_distinct;
    *holder_of(ledger, ticket) = is_done ? DONE : NOBODY;
    ledger->orphan_count += !is_done;
    ledger->is_spoiled[ticket % MN_TICKET_SPAN] =
        ledger->model->has_own_data && !is_done && (takers > 0 || !survey);
}

struct mn_ledger *mn_ledger_new(const struct mn_ledger_config *config) {
    const Mn__Policy *policy = config->policy;
    const Mn__TicketRange *tickets = &config->tickets;
    struct mn_ledger *ledger = mn_alloc(1, sizeof *ledger);
    ledger->model = config->model;
    ledger->milestones = config->milestones;
    ledger->is_sync = policy->is_sync;
    ledger->loads_on_first_rank = config->loads_on_first_rank;
    ledger->defers_finish = config->defers_finish;
    ledger->depth = LEASE_DEPTH;
    ledger->workers = policy->workers;
    ledger->round_tickets = policy->is_sync ? policy->workers : 1;
    ledger->awaited_ranks = config->awaited_ranks;
    ledger->seats = mn_alloc(policy->workers, sizeof *ledger->seats);
    ledger->next_cut = config->milestones->next_cut;
    ledger->done_below = tickets->all_taken_below;
    ledger->never_leased_from = MN_MIN(MN_MAX(tickets->none_taken_from, ledger->done_below),
                                       ledger->done_below + MN_TICKET_SPAN);
    for (uint64_t ticket = ledger->done_below; ticket < ledger->never_leased_from; ticket++)
        enter_old_ticket(ledger, ticket, config->survey);
    ledger->chore = (Mn__Work){MN_MESSAGE(work), .kind = MN__WORK__KIND__LOAD,
                               .number = config->model->first_iteration};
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
    ledger->seats[rank].is_idle = is_idle;
    if (is_idle) ledger->seats[rank].is_benched = false;
    ledger->first_ready_ms = MN_MIN(ledger->first_ready_ms, now_ms);
}

void mn_ledger_take_back(struct mn_ledger *ledger, struct seat *seat, bool may_be_begun) {
    for (size_t i = 0; i < seat->ticket_count; i++) {
        *holder_of(ledger, seat->tickets[i]) = NOBODY;
        ledger->is_spoiled[seat->tickets[i] % MN_TICKET_SPAN] |=
            may_be_begun && ledger->model->has_own_data;
    }
    ledger->orphan_count += seat->ticket_count;
    seat->ticket_count = 0;
    seat->has_news = true;
}

static void unseat(struct mn_ledger *ledger, uint32_t rank, bool may_have_begun) {
    struct seat *seat = &ledger->seats[rank];
    mn_ledger_take_back(ledger, seat, may_have_begun);
    seat->is_idle = seat->is_recalled = false;
    if (ledger->chore_holder == (int)rank) ledger->chore_holder = NOBODY;
}

void mn_ledger_vacate(struct mn_ledger *ledger, uint32_t rank) {
    unseat(ledger, rank, true);
    ledger->seats[rank].is_ready = ledger->seats[rank].is_benched = false;
}

void mn_ledger_give_back(struct mn_ledger *ledger, uint32_t rank) {
    unseat(ledger, rank, false);
    ledger->seats[rank].is_benched = true;
}

void mn_ledger_set_presence(struct mn_ledger *ledger, uint32_t rank, enum mn_presence presence) {
    ledger->seats[rank].presence = presence;
}

bool mn_ledger_is_recalled(const struct mn_ledger *ledger, uint32_t rank) {
    return ledger->seats[rank].is_recalled;
}

void mn_ledger_look_ahead(struct mn_ledger *ledger, uint32_t tickets) {
    uint32_t depth = MN_MIN(tickets, MN_MAX_LOOK_AHEAD) + LEASE_DEPTH - 1;
    ledger->depth = MN_MAX(ledger->depth, MN_MIN(depth, MN_TICKET_SPAN / ledger->workers));
}

static void remove_ticket(struct seat *seat, uint64_t ticket) {
    size_t kept = 0;
    for (size_t i = 0; i < seat->ticket_count; i++)
        if (seat->tickets[i] != ticket) seat->tickets[kept++] = seat->tickets[i];
    seat->ticket_count = kept;
    seat->has_news = true;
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
    ledger->is_spoiled[ticket % MN_TICKET_SPAN] = false;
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
    ledger->has_done_last_cut = work->kind == MN__WORK__KIND__LAST_CUT;
    ledger->milestones->is_finished = ledger->has_done_last_cut && !ledger->defers_finish;
    ledger->has_chore = false;
    ledger->chore_holder = NOBODY;
    return true;
}

static uint64_t first_unleased_iteration(const struct mn_ledger *ledger) {
    return mn_round_up(ledger->never_leased_from, ledger->round_tickets) / ledger->round_tickets;
}

void mn_ledger_hasten_cut(struct mn_ledger *ledger) {
    uint64_t iteration = first_unleased_iteration(ledger);
    /* If one of the model's cuts comes as soon, it serves. */
    if (ledger->extra_cut == NO_ITERATION && !ledger->has_chore && iteration < ledger->next_cut)
        ledger->extra_cut = iteration;
}

void mn_ledger_request_copy(struct mn_ledger *ledger) {
    ledger->wants_copy = true;
    mn_ledger_hasten_cut(ledger);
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

bool mn_ledger_hold_copy(struct mn_ledger *ledger) {
    /* Tasks with their own data may all have left, so that nobody ever takes the chore. */
    bool is_chore_idle = ledger->model->has_own_data && ledger->milestones->is_loaded &&
                         ledger->chore_holder == NOBODY;
    if (ledger->has_chore && !is_chore_idle) return false;
    ledger->held_copy = mn_ledger_iteration(ledger);
    return true;
}

bool mn_ledger_has_done_last_cut(const struct mn_ledger *ledger) {
    return ledger->has_done_last_cut;
}

uint64_t mn_ledger_oldest_copy(const struct mn_ledger *ledger) {
    uint64_t oldest = MN_MIN(ledger->milestones->next_cut, first_unleased_iteration(ledger));
    return ledger->has_chore ? MN_MIN(oldest, ledger->chore.number) : oldest;
}

void mn_ledger_stop(struct mn_ledger *ledger) {
    Mn__Milestones *milestones = ledger->milestones;
    milestones->end_iteration = MN_MIN(milestones->end_iteration, first_unleased_iteration(ledger));
    milestones->next_cut = MN_MIN(milestones->next_cut, milestones->end_iteration);
    ledger->next_cut = MN_MIN(ledger->next_cut, milestones->end_iteration);
}

bool mn_ledger_has_news(const struct mn_ledger *ledger, uint32_t rank) {
    return ledger->seats[rank].has_news;
}

Mn__Work *mn_ledger_read_leases(struct mn_ledger *ledger, uint32_t rank, size_t *count) {
    struct seat *seat = &ledger->seats[rank];
    Mn__Work *leases = mn_alloc(seat->ticket_count + 1, sizeof *leases);
    *count = 0;
    if (ledger->chore_holder == (int)rank) leases[(*count)++] = ledger->chore;
    bool has_places = ledger->is_sync && ledger->model->has_own_data;
    for (size_t i = 0; i < seat->ticket_count; i++) {
        uint64_t ticket = seat->tickets[i];
        bool is_void =
            (ledger->is_spoiled[ticket % MN_TICKET_SPAN] && !MN_PLANTED(reuse_of_begun_tickets)) ||
            (has_places && ticket % ledger->workers != rank);
        /* A rank's own ticket comes before its round's void ones. Until it has pushed, it may yet
         * go to a barrier, and the absent come back. */
        size_t at = (*count)++;
        for (; has_places && !is_void && at > 0 && leases[at - 1].is_void &&
               leases[at - 1].number / ledger->workers == ticket / ledger->workers;
             at--)
            leases[at] = leases[at - 1];
        leases[at] = (Mn__Work){MN_MESSAGE(work), .kind = MN__WORK__KIND__TICKET, .number = ticket,
                                .has_is_void = is_void, .is_void = is_void};
    }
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

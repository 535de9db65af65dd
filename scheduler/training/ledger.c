#include "scheduler/training/ledger.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/chunk_version.h"
#include "lib/model/plan.h"

enum {
    /* One ticket to run, one to read ahead for, and one to cover the trip to the scheduler. In sync
     * mode, as many rounds. */
    LEASE_DEPTH = 3,
    ASSEMBLY_MS = 5000, /* how long the first ticket waits for all ranks to be ready */
    ACTION_PATIENCE_MS = 20,
    STRAGGLER_STEPS = 4,
    STRAGGLER_MIN_MS = 1000,
    NOBODY = -1,
    DONE = -2,
};

_Static_assert(LEASE_DEPTH *MN_MAX_WORKERS <= MN_TICKET_SPAN, "the span must cover the leases");

struct rank {
    enum mn_presence presence;
    /* The newest ticket when it last took an orphan, whose age is not this rank's fault. */
    uint64_t adopted_at;
    bool is_ready, is_idle, is_suspended, is_recalled, has_news;
    uint64_t *tickets; /* ascending */
    size_t ticket_count;
    int64_t busy_since_ms;
    uint64_t latest_round, leased_in_round;

    /* With local steps. */
    size_t stepped_count;
    uint32_t depth, period, revocations;
    uint64_t busy_since_ticket; /* the clock at `busy_since_ms` */
    uint64_t revocation;        /* until the rank has obeyed it; otherwise 0 */
};

#define NO_ITERATION UINT64_MAX

struct mn_ledger {
    const Mn__Model *model;
    Mn__Milestones *milestones;
    bool is_sync, loads_on_first_rank, defers_finish, has_done_last_cut;
    uint32_t depth, workers, round_tickets, awaited_ranks;
    struct rank *ranks;

    uint64_t next_cut; /* the first of the model's that has not been copied */
    uint64_t done_below, never_leased_from;
    size_t orphan_count;             /* tickets between them that are neither held nor done */
    int16_t holders[MN_TICKET_SPAN]; /* a ring over the tickets between the two marks */
    bool is_noop[MN_TICKET_SPAN];    /* likewise: a no-op, since some chunks may have taken it */
    bool is_stepped[MN_TICKET_SPAN];

    /* The work that is no ticket: the load, or a cut. There is one action at a time. */
    Mn__Work action;
    bool has_action;
    int action_holder;
    /* Each holder that gives it back earns the next more time, or busy ranks could pass it round
     * for ever. */
    int64_t action_patience_ms, action_leased_ms;
    uint32_t next_action_rank;

    uint32_t wanted_save, leased_save;
    bool wants_copy, wants_stop;
    uint64_t extra_cut, held_copy; /* iterations, or NO_ITERATION */

    int64_t first_ready_ms, first_lease_ms, last_ticket_ms, round_opened_ms;
    double step_ms; /* a running mean; negative until a ticket is done */
};

static int16_t *holder_of(struct mn_ledger *ledger, uint64_t ticket) {
    return &ledger->holders[ticket % MN_TICKET_SPAN];
}

static int64_t busy_ms(const struct mn_ledger *ledger, const struct rank *state, int64_t now_ms) {
    return now_ms - MN_MAX(state->busy_since_ms, ledger->round_opened_ms);
}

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
    ledger->is_noop[ticket % MN_TICKET_SPAN] =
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
    ledger->ranks = mn_alloc(policy->workers, sizeof *ledger->ranks);
    ledger->next_cut = config->milestones->next_cut;
    ledger->done_below = tickets->all_taken_below;
    ledger->never_leased_from = MN_MIN(MN_MAX(tickets->none_taken_from, ledger->done_below),
                                       ledger->done_below + MN_TICKET_SPAN);
    for (uint64_t ticket = ledger->done_below; ticket < ledger->never_leased_from; ticket++)
        enter_old_ticket(ledger, ticket, config->survey);
    ledger->action = (Mn__Work){MN_MESSAGE(work), .kind = MN__WORK__KIND__LOAD,
                                .number = config->model->first_iteration};
    ledger->has_action = !config->milestones->is_loaded;
    ledger->action_holder = NOBODY;
    ledger->extra_cut = ledger->held_copy = NO_ITERATION;
    ledger->first_ready_ms = ledger->first_lease_ms = MN_NEVER;
    ledger->step_ms = -1;
    return ledger;
}

void mn_ledger_free(struct mn_ledger *ledger) {
    if (!ledger) return;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) free(ledger->ranks[rank].tickets);
    free(ledger->ranks);
    free(ledger);
}

void mn_ledger_ready(struct mn_ledger *ledger, uint32_t rank, bool is_idle, int64_t now_ms) {
    ledger->ranks[rank].is_ready = true;
    ledger->ranks[rank].is_idle = is_idle;
    if (is_idle) ledger->ranks[rank].is_suspended = false;
    ledger->first_ready_ms = MN_MIN(ledger->first_ready_ms, now_ms);
}

/* `may_be_begun` is false only if the holder has said so. */
static void take_back(struct mn_ledger *ledger, struct rank *state, bool may_be_begun) {
    for (size_t i = 0; i < state->ticket_count; i++) {
        assert(*holder_of(ledger, state->tickets[i]) == state - ledger->ranks);
        *holder_of(ledger, state->tickets[i]) = NOBODY;
        ledger->is_noop[state->tickets[i] % MN_TICKET_SPAN] |=
            may_be_begun && ledger->model->has_own_data;
    }
    ledger->orphan_count += state->ticket_count;
    state->ticket_count = 0;
    state->has_news = true;
}

static void revoke_leases(struct mn_ledger *ledger, uint32_t rank, bool may_have_begun) {
    struct rank *state = &ledger->ranks[rank];
    take_back(ledger, state, may_have_begun);
    state->is_idle = state->is_recalled = false;
    if (ledger->action_holder == (int)rank) ledger->action_holder = NOBODY;
}

static void take_back_steps(struct mn_ledger *ledger, uint32_t rank) {
    struct rank *state = &ledger->ranks[rank];
    for (uint64_t ticket = ledger->done_below; state->stepped_count > 0; ticket++) {
        size_t at = ticket % MN_TICKET_SPAN;
        assert(ticket < ledger->never_leased_from);
        if (!ledger->is_stepped[at] || ledger->holders[at] != (int)rank) continue;
        ledger->holders[at] = NOBODY;
        ledger->is_stepped[at] = false;
        ledger->is_noop[at] |= ledger->model->has_own_data;
        ledger->orphan_count++;
        state->stepped_count--;
    }
}

void mn_ledger_vacate(struct mn_ledger *ledger, uint32_t rank) {
    revoke_leases(ledger, rank, true);
    take_back_steps(ledger, rank);
    ledger->ranks[rank].revocation = ledger->ranks[rank].revocations = 0;
    ledger->ranks[rank].is_ready = ledger->ranks[rank].is_suspended = false;
}

void mn_ledger_give_back(struct mn_ledger *ledger, uint32_t rank) {
    if (ledger->action_holder == (int)rank) {
        ledger->action_patience_ms = 2 * ledger->action_patience_ms + ACTION_PATIENCE_MS;
        ledger->action_patience_ms = MN_MIN(ledger->action_patience_ms, ASSEMBLY_MS);
        ledger->next_action_rank = rank + 1;
    }
    revoke_leases(ledger, rank, false);
    ledger->ranks[rank].is_suspended = true;
}

void mn_ledger_set_presence(struct mn_ledger *ledger, uint32_t rank, enum mn_presence presence) {
    ledger->ranks[rank].presence = presence;
}

bool mn_ledger_is_recalled(const struct mn_ledger *ledger, uint32_t rank) {
    return ledger->ranks[rank].is_recalled;
}

void mn_ledger_look_ahead(struct mn_ledger *ledger, uint32_t tickets) {
    uint32_t depth = MN_MIN(tickets, MN_MAX_LOOK_AHEAD) + LEASE_DEPTH - 1;
    ledger->depth = MN_MAX(ledger->depth, MN_MIN(depth, MN_TICKET_SPAN / ledger->workers));
}

static void remove_ticket(struct rank *state, uint64_t ticket) {
    size_t kept = 0;
    for (size_t i = 0; i < state->ticket_count; i++)
        if (state->tickets[i] != ticket) state->tickets[kept++] = state->tickets[i];
    assert(kept + 1 == state->ticket_count);
    state->ticket_count = kept;
    state->has_news = true;
}

/* From whoever has it, or from the orphans. */
static void take_ticket(struct mn_ledger *ledger, uint64_t ticket) {
    int holder = *holder_of(ledger, ticket);
    bool *is_stepped = &ledger->is_stepped[ticket % MN_TICKET_SPAN];
    assert(holder != NOBODY || ledger->orphan_count > 0);
    if (holder == NOBODY)
        ledger->orphan_count--;
    else if (*is_stepped)
        ledger->ranks[holder].stepped_count--;
    else
        remove_ticket(&ledger->ranks[holder], ticket);
    *is_stepped = false;
}

static void note_pace(struct mn_ledger *ledger, double took_ms) {
    ledger->step_ms = ledger->step_ms < 0 ? took_ms : 0.9 * ledger->step_ms + 0.1 * took_ms;
}

/* Every chunk has taken the ticket, so it is done even if its lease has since gone to another rank.
 * A result that comes twice, or from both, is news once. */
static bool finish_ticket(struct mn_ledger *ledger, uint32_t rank, uint64_t ticket,
                          int64_t now_ms) {
    struct rank *state = &ledger->ranks[rank];
    double took_ms = (double)busy_ms(ledger, state, now_ms);
    state->busy_since_ms = now_ms;
    state->is_suspended = false;
    int16_t *holder = holder_of(ledger, ticket);
    if (ticket < ledger->done_below || ticket >= ledger->never_leased_from || *holder == DONE)
        return false;

    if (*holder == (int)rank && !ledger->model->has_rounds) note_pace(ledger, took_ms);
    take_ticket(ledger, ticket);
    *holder = DONE;
    ledger->is_noop[ticket % MN_TICKET_SPAN] = false;
    ledger->last_ticket_ms = now_ms;
    while (ledger->done_below < ledger->never_leased_from &&
           *holder_of(ledger, ledger->done_below) == DONE)
        if (++ledger->done_below % ledger->round_tickets == 0 && ledger->is_sync)
            ledger->round_opened_ms = now_ms;
    return true;
}

void mn_ledger_cut_copied(struct mn_ledger *ledger, uint64_t iteration) {
    if (!ledger->has_action || ledger->action.number != iteration) return;
    if (ledger->action.kind == MN__WORK__KIND__COPY)
        ledger->extra_cut = NO_ITERATION;
    else if (ledger->action.kind == MN__WORK__KIND__CUT && ledger->next_cut == iteration)
        ledger->next_cut = cut_after(ledger->model, ledger->milestones, iteration);
    else
        return;
    if (ledger->wanted_save > ledger->leased_save) return; /* the copy to keep is that save's */
    if (ledger->wants_copy) ledger->held_copy = iteration;
    ledger->wants_copy = false;
}

bool mn_ledger_finish(struct mn_ledger *ledger, uint32_t rank, const Mn__Work *work,
                      int64_t now_ms) {
    if (work->kind == MN__WORK__KIND__TICKET)
        return finish_ticket(ledger, rank, work->number, now_ms);
    if (!ledger->has_action || work->kind != ledger->action.kind ||
        work->number != ledger->action.number || work->save != ledger->action.save)
        return false;
    mn_ledger_cut_copied(ledger, work->number);
    if (ledger->action_holder != NOBODY) ledger->ranks[ledger->action_holder].has_news = true;
    ledger->ranks[rank].busy_since_ms = now_ms;
    ledger->milestones->is_loaded = true;
    ledger->milestones->next_cut = ledger->next_cut;
    ledger->has_done_last_cut = work->kind == MN__WORK__KIND__LAST_CUT;
    ledger->milestones->is_finished = ledger->has_done_last_cut && !ledger->defers_finish;
    ledger->has_action = false;
    ledger->action_patience_ms = ledger->next_action_rank = 0;
    ledger->action_holder = NOBODY;
    return true;
}

static uint64_t first_unleased_iteration(const struct mn_ledger *ledger) {
    return mn_round_up(ledger->never_leased_from, ledger->round_tickets) / ledger->round_tickets;
}

static void hasten_cut(struct mn_ledger *ledger) {
    uint64_t iteration = first_unleased_iteration(ledger);
    /* If one of the model's cuts comes as soon, it serves. */
    if (ledger->extra_cut == NO_ITERATION && !ledger->has_action && iteration < ledger->next_cut)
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

bool mn_ledger_hold_copy(struct mn_ledger *ledger) {
    /* Tasks with their own data may all have left, so that nobody ever takes the action. */
    bool is_action_idle = ledger->model->has_own_data && ledger->milestones->is_loaded &&
                          ledger->action_holder == NOBODY;
    if (ledger->has_action && !is_action_idle) return false;
    ledger->held_copy = mn_ledger_iteration(ledger);
    return true;
}

bool mn_ledger_has_done_last_cut(const struct mn_ledger *ledger) {
    return ledger->has_done_last_cut;
}

uint64_t mn_ledger_oldest_copy(const struct mn_ledger *ledger) {
    uint64_t oldest = MN_MIN(ledger->milestones->next_cut, first_unleased_iteration(ledger));
    return ledger->has_action ? MN_MIN(oldest, ledger->action.number) : oldest;
}

static void bring_end_forward(struct mn_ledger *ledger) {
    Mn__Milestones *milestones = ledger->milestones;
    milestones->end_iteration = MN_MIN(milestones->end_iteration, first_unleased_iteration(ledger));
    milestones->next_cut = MN_MIN(milestones->next_cut, milestones->end_iteration);
    ledger->next_cut = MN_MIN(ledger->next_cut, milestones->end_iteration);
}

/* With local steps, the ranks must first have said what they have from an earlier ledger. */
void mn_ledger_stop(struct mn_ledger *ledger) {
    ledger->wants_stop = ledger->model->has_rounds && ledger->first_lease_ms == MN_NEVER;
    if (!ledger->wants_stop) bring_end_forward(ledger);
}

bool mn_ledger_has_news(const struct mn_ledger *ledger, uint32_t rank) {
    return ledger->ranks[rank].has_news;
}

Mn__Work *mn_ledger_read_leases(struct mn_ledger *ledger, uint32_t rank, size_t *count) {
    struct rank *state = &ledger->ranks[rank];
    Mn__Work *leases = mn_alloc(state->ticket_count + 1, sizeof *leases);
    *count = 0;
    if (ledger->action_holder == (int)rank) leases[(*count)++] = ledger->action;
    bool has_places = ledger->is_sync && ledger->model->has_own_data;
    for (size_t i = 0; i < state->ticket_count; i++) {
        uint64_t ticket = state->tickets[i];
        bool is_noop = ledger->is_noop[ticket % MN_TICKET_SPAN] ||
                       (has_places && ticket % ledger->workers != rank);
        /* A rank's own ticket comes before its round's no-ops. Until it has pushed, it may yet
         * go to a barrier, and the absent come back. */
        size_t at = (*count)++;
        for (; has_places && !is_noop && at > 0 && leases[at - 1].is_noop &&
               leases[at - 1].number / ledger->workers == ticket / ledger->workers;
             at--)
            leases[at] = leases[at - 1];
        leases[at] = (Mn__Work){MN_MESSAGE(work), .kind = MN__WORK__KIND__TICKET, .number = ticket,
                                .has_is_noop = is_noop, .is_noop = is_noop};
    }
    state->has_news = false;
    return leases;
}

uint64_t mn_ledger_iteration(const struct mn_ledger *ledger) {
    return ledger->done_below / ledger->round_tickets;
}

uint64_t mn_ledger_elapsed_ms(const struct mn_ledger *ledger) {
    if (ledger->last_ticket_ms < ledger->first_lease_ms) return 0;
    return (uint64_t)(ledger->last_ticket_ms - ledger->first_lease_ms);
}

static bool can_take_work(const struct mn_ledger *ledger, uint32_t rank) {
    const struct rank *state = &ledger->ranks[rank];
    return state->is_ready && state->presence == MN_PRESENT && !state->is_suspended &&
           !state->revocation && ledger->action_holder != (int)rank;
}

/* The lowest rank from `first` up that is waiting for work, and has been given none. */
static int find_waiting(const struct mn_ledger *ledger, uint32_t first) {
    for (uint32_t rank = first; rank < ledger->workers; rank++)
        if (ledger->ranks[rank].is_idle && ledger->ranks[rank].ticket_count == 0 &&
            can_take_work(ledger, rank))
            return (int)rank;
    return NOBODY;
}

/* A slow rank must not sit on as many tickets as a quick one needs for a slow link. So the load is
 * the share of its own depth that a rank has, in units of the ledger's. */
static size_t load_with_steps(const struct mn_ledger *ledger, const struct rank *state) {
    return state->ticket_count * ledger->depth / MN_MAX(state->depth, ledger->depth);
}

/* The latest result of least_loaded. While tickets are dealt, loads only rise. */
struct choice {
    int rank;
    uint64_t round;
    size_t load;
};

/* The rank with the least to do; in sync mode, first the least leased in this round. The search
 * goes on from the choice before, and stops at a rank with as little. So dealing a ticket to each
 * rank takes one pass over them. */
static int least_loaded(const struct mn_ledger *ledger, uint64_t round, struct choice *choice) {
    if (!ledger->is_sync) round = 0;
    struct choice before = *choice;
    bool goes_on = before.rank != NOBODY && before.round == round;
    *choice = (struct choice){NOBODY, round, SIZE_MAX};
    for (uint32_t i = 0, rank = goes_on ? (uint32_t)before.rank + 1 : 0; i < ledger->workers;
         i++, rank++) {
        if (rank == ledger->workers) rank = 0;
        const struct rank *state = &ledger->ranks[rank];
        size_t leased =
            ledger->is_sync && state->latest_round == round ? state->leased_in_round : 0;
        size_t load = leased * MN_TICKET_SPAN + state->ticket_count;
        if (ledger->model->has_rounds) load = load_with_steps(ledger, state);
        bool is_better = load < choice->load || (load == choice->load && (int)rank < choice->rank);
        if (!is_better || !can_take_work(ledger, rank)) continue;
        *choice = (struct choice){(int)rank, round, load};
        if (goes_on && load == before.load) break;
    }
    return choice->rank;
}

static void lease_to(struct mn_ledger *ledger, int rank, uint64_t ticket, int64_t now_ms) {
    assert(ticket >= ledger->done_below && ticket - ledger->done_below < MN_TICKET_SPAN);
    assert(ticket == ledger->never_leased_from || *holder_of(ledger, ticket) == NOBODY);
    uint64_t round = ticket / ledger->round_tickets;
    struct rank *state = &ledger->ranks[rank];
    state->tickets = mn_resize(state->tickets, state->ticket_count + 1, sizeof *state->tickets);
    size_t at = state->ticket_count++;
    for (; at > 0 && state->tickets[at - 1] > ticket; at--)
        state->tickets[at] = state->tickets[at - 1];
    state->tickets[at] = ticket;
    if (at == 0) state->busy_since_ms = now_ms;
    if (at == 0) state->busy_since_ticket = ledger->never_leased_from;
    state->leased_in_round = state->latest_round == round ? state->leased_in_round + 1 : 1;
    state->latest_round = round;
    state->has_news = true;
    *holder_of(ledger, ticket) = (int16_t)rank;
    ledger->first_lease_ms = MN_MIN(ledger->first_lease_ms, now_ms);
}

static bool lease_ticket(struct mn_ledger *ledger, uint64_t ticket, size_t load_limit,
                         struct choice *choice, int64_t now_ms) {
    int rank = least_loaded(ledger, ticket / ledger->round_tickets, choice);
    if (rank == NOBODY || choice->load >= load_limit) return false;
    lease_to(ledger, rank, ticket, now_ms);
    return true;
}

/* No ticket from this one up may be leased yet. */
static uint64_t barrier(const struct mn_ledger *ledger) {
    return MN_MIN(ledger->next_cut, ledger->extra_cut) * ledger->round_tickets;
}

static bool is_loading(const struct mn_ledger *ledger) {
    return ledger->has_action && ledger->action.kind == MN__WORK__KIND__LOAD;
}

static bool awaits_first_rank(const struct mn_ledger *ledger) {
    return is_loading(ledger) && ledger->loads_on_first_rank &&
           ledger->ranks[0].presence == MN_PRESENT;
}

static int choose_for_action(const struct mn_ledger *ledger) {
    if (awaits_first_rank(ledger)) return can_take_work(ledger, 0) ? 0 : NOBODY;
    int rank = find_waiting(ledger, ledger->next_action_rank);
    if (rank == NOBODY) rank = find_waiting(ledger, 0);
    if (rank != NOBODY || ledger->model->has_own_data) return rank;
    return least_loaded(ledger, UINT64_MAX, &(struct choice){.rank = NOBODY});
}

static void lease_action(struct mn_ledger *ledger, int64_t now_ms) {
    bool saves = ledger->wanted_save > ledger->leased_save;
    if (saves) hasten_cut(ledger);
    if (!ledger->has_action && ledger->held_copy == NO_ITERATION &&
        ledger->done_below >= barrier(ledger)) {
        bool is_last = ledger->next_cut == ledger->milestones->end_iteration;
        ledger->action.kind = is_last ? MN__WORK__KIND__LAST_CUT : MN__WORK__KIND__CUT;
        if (ledger->extra_cut < ledger->next_cut) ledger->action.kind = MN__WORK__KIND__COPY;
        ledger->action.number = MN_MIN(ledger->next_cut, ledger->extra_cut);
        ledger->action.has_save = saves;
        ledger->action.save = saves ? ledger->wanted_save : 0;
        ledger->leased_save = ledger->wanted_save;
        ledger->has_action = true;
    }
    if (!ledger->has_action || ledger->action_holder != NOBODY) return;
    if (ledger->model->has_own_data && ledger->held_copy != NO_ITERATION) return;
    int rank = choose_for_action(ledger);
    if (rank == NOBODY) return;
    /* Its tickets should not wait behind a long test. */
    take_back(ledger, &ledger->ranks[rank], true);
    ledger->action_holder = rank;
    ledger->action_leased_ms = now_ms;
}

/* Whoever has sat on the lowest ticket for too long loses its leases, if another rank is waiting,
 * or (in async mode) has gone on meanwhile. */
static void suspend_straggler(struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->done_below == ledger->never_leased_from || ledger->step_ms < 0) return;
    int holder = *holder_of(ledger, ledger->done_below);
    int64_t limit_ms = MN_MAX(STRAGGLER_MIN_MS, (int64_t)(STRAGGLER_STEPS * ledger->step_ms));
    if (holder == NOBODY || busy_ms(ledger, &ledger->ranks[holder], now_ms) < limit_ms) return;
    uint64_t round = ledger->done_below / ledger->round_tickets;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        const struct rank *state = &ledger->ranks[rank];
        bool is_waiting = state->ticket_count == 0 ||
                          (ledger->is_sync ? state->tickets[0] / ledger->round_tickets > round
                                           : busy_ms(ledger, state, now_ms) < limit_ms / 2);
        if (!is_waiting || !can_take_work(ledger, rank)) continue;
        take_back(ledger, &ledger->ranks[holder], true);
        ledger->ranks[holder].is_suspended = true;
        return;
    }
}

/* With local steps, a rank's tickets are many, and redoing them is dear. So it loses them only if
 * it has stood still for two rounds, by when its steps are stale anyway; or if others wait, for
 * longer than it would take to redo them. One that is merely slow gets twice the time after each.
 */
static void revoke_steps(struct mn_ledger *ledger, int64_t now_ms) {
    bool is_any_waiting = mn_ledger_is_exhausted(ledger) && find_waiting(ledger, 0) != NOBODY;
    for (uint32_t rank = 0; rank < ledger->workers && ledger->step_ms >= 0; rank++) {
        struct rank *state = &ledger->ranks[rank];
        bool is_behind =
            ledger->never_leased_from - state->busy_since_ticket > 2 * (uint64_t)state->period;
        double steps = STRAGGLER_STEPS + (is_behind ? 0 : (double)state->stepped_count);
        double limit_ms = MN_MAX(2 * STRAGGLER_MIN_MS, steps * ledger->step_ms) *
                          (1 << MN_MIN(state->revocations, 8));
        size_t held =
            state->stepped_count + (ledger->model->has_own_data ? 0 : state->ticket_count);
        if (held == 0 || state->period == 0 || !(is_behind || is_any_waiting) ||
            (double)busy_ms(ledger, state, now_ms) < limit_ms)
            continue;
        if (!ledger->model->has_own_data) take_back(ledger, state, true);
        take_back_steps(ledger, rank);
        state->has_news = true;
        state->revocation = ledger->never_leased_from + ++state->revocations;
    }
}

static bool has_assembled(const struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->first_lease_ms != MN_NEVER || ledger->first_ready_ms < now_ms - ASSEMBLY_MS)
        return true;
    uint32_t ready = 0, present = 0;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        ready += ledger->ranks[rank].is_ready;
        present += ledger->ranks[rank].presence == MN_PRESENT;
    }
    return ready >= MN_MIN(ledger->awaited_ranks, present);
}

static uint64_t horizon(const struct mn_ledger *ledger) {
    uint64_t end = ledger->is_sync ? (mn_ledger_iteration(ledger) + ledger->depth) * ledger->workers
                                   : ledger->done_below + MN_TICKET_SPAN;
    return MN_MIN(end, barrier(ledger));
}

/* A new ledger does not know how far the one before it had leased, so a report may name later
 * tickets. One that another rank has been leased since is taken from that, which may be in time. */
void mn_ledger_hear_steps(struct mn_ledger *ledger, uint32_t rank, const Mn__RoundReport *report,
                          int64_t now_ms) {
    struct rank *state = &ledger->ranks[rank];
    state->period = report->period;
    state->depth = MN_MIN(report->look_ahead, MN_MAX_LOOK_AHEAD) + LEASE_DEPTH - 1;
    if (state->revocation == report->revocation) state->revocation = 0;
    size_t count = 0;
    for (size_t i = 0; i < report->stepped->n_offsets && !state->revocation; i++) {
        uint64_t ticket = report->stepped->first + report->stepped->offsets[i];
        if (ticket < ledger->done_below || ticket >= horizon(ledger)) continue;
        for (; ledger->never_leased_from <= ticket; ledger->orphan_count++)
            *holder_of(ledger, ledger->never_leased_from++) = NOBODY;
        if (*holder_of(ledger, ticket) == DONE || ledger->is_stepped[ticket % MN_TICKET_SPAN])
            continue;
        take_ticket(ledger, ticket);
        *holder_of(ledger, ticket) = (int16_t)rank;
        ledger->is_stepped[ticket % MN_TICKET_SPAN] = true;
        count++;
    }
    if (count == 0) return;
    if (state->busy_since_ms)
        note_pace(ledger, (double)busy_ms(ledger, state, now_ms) / (double)count);
    state->stepped_count += count;
    state->busy_since_ms = ledger->last_ticket_ms = now_ms;
    state->busy_since_ticket = ledger->never_leased_from;
}

uint64_t mn_ledger_clock(const struct mn_ledger *ledger) {
    return ledger->never_leased_from;
}

bool mn_ledger_is_exhausted(const struct mn_ledger *ledger) {
    return ledger->orphan_count == 0 && ledger->never_leased_from >= horizon(ledger);
}

uint64_t mn_ledger_revocation(const struct mn_ledger *ledger, uint32_t rank) {
    return ledger->ranks[rank].revocation;
}

bool mn_ledger_holds_any(const struct mn_ledger *ledger, uint32_t rank) {
    return ledger->ranks[rank].ticket_count + ledger->ranks[rank].stepped_count > 0;
}

/* Tickets are then mere numbers: no data waits for one. */
static bool any_ticket_will_do(const struct mn_ledger *ledger) {
    return ledger->model->has_own_data && !ledger->is_sync;
}

static void lease_tickets(struct mn_ledger *ledger, int64_t now_ms) {
    struct choice choice = {.rank = NOBODY};
    for (uint64_t ticket = ledger->done_below; ledger->orphan_count > 0; ticket++) {
        assert(ticket < ledger->never_leased_from);
        if (*holder_of(ledger, ticket) != NOBODY) continue;
        /* Or the first rank back from a barrier would hoard them, and the others draw new ones. */
        bool can_wait = !ledger->is_sync && !ledger->is_noop[ticket % MN_TICKET_SPAN];
        if (!lease_ticket(ledger, ticket, can_wait ? ledger->depth : SIZE_MAX, &choice, now_ms))
            return;
        ledger->ranks[*holder_of(ledger, ticket)].adopted_at = ledger->never_leased_from;
        ledger->orphan_count--;
    }
    uint64_t end = horizon(ledger);
    while (ledger->never_leased_from < end &&
           lease_ticket(ledger, ledger->never_leased_from,
                        ledger->is_sync ? SIZE_MAX : ledger->depth, &choice, now_ms))
        ledger->never_leased_from++;
}

/* The first rank back from a barrier gets all the open rounds' tickets, and may then wait at
 * another for ranks that wait for work. Those get its spare ones. If it has begun one after all,
 * that is computed twice and taken once. */
static void share_round(struct mn_ledger *ledger, int64_t now_ms) {
    int waiting = 0;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        struct rank *state = &ledger->ranks[rank];
        while (state->ticket_count > 1 && state->tickets[1] / ledger->round_tickets ==
                                              state->tickets[0] / ledger->round_tickets) {
            waiting = find_waiting(ledger, (uint32_t)waiting);
            if (waiting == NOBODY) return;
            uint64_t ticket = state->tickets[1];
            remove_ticket(state, ticket);
            *holder_of(ledger, ticket) = NOBODY;
            lease_to(ledger, waiting, ticket, now_ms);
        }
    }
}

/* Who should pass a no-op: a rank with its own in the round, as it is held there anyway. */
static int choose_for_noop(struct mn_ledger *ledger, uint64_t ticket) {
    uint64_t first = ticket - ticket % ledger->workers;
    int chosen = NOBODY;
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        const struct rank *state = &ledger->ranks[rank];
        if (!state->is_ready || state->presence != MN_PRESENT) continue;
        bool has_own = first + rank < ledger->done_below ||
                       *holder_of(ledger, first + rank) == DONE ||
                       *holder_of(ledger, first + rank) == (int)rank;
        if (has_own) return (int)rank;
        if (chosen == NOBODY) chosen = (int)rank;
    }
    return chosen;
}

/* Rounds of ranks with their own data. */
static void lease_places(struct mn_ledger *ledger, int64_t now_ms) {
    for (uint64_t end = horizon(ledger); ledger->never_leased_from < end; ledger->orphan_count++)
        *holder_of(ledger, ledger->never_leased_from++) = NOBODY;
    for (int leases_noops = 0; leases_noops <= 1; leases_noops++) {
        for (uint64_t ticket = ledger->done_below;
             ledger->orphan_count > 0 && ticket < ledger->never_leased_from; ticket++) {
            int rank = (int)(ticket % ledger->workers);
            bool is_noop = ledger->is_noop[ticket % MN_TICKET_SPAN] ||
                           ledger->ranks[rank].presence != MN_PRESENT;
            if (*holder_of(ledger, ticket) != NOBODY || is_noop != leases_noops) continue;
            if (is_noop) rank = choose_for_noop(ledger, ticket);
            if (rank == NOBODY) return; /* no rank is there to pass any */
            if (!ledger->ranks[rank].is_ready) continue;
            lease_to(ledger, rank, ticket, now_ms);
            ledger->orphan_count--;
        }
    }
}

/* A rank that is busy with something else must hold up neither a cut nor, where any ticket will
 * do, the other ranks or the count of iterations. */
static void recall(struct mn_ledger *ledger, int64_t now_ms) {
    bool is_any_waiting = find_waiting(ledger, 0) != NOBODY && !awaits_first_rank(ledger);
    for (uint32_t rank = 0; rank < ledger->workers; rank++) {
        struct rank *state = &ledger->ranks[rank];
        bool is_recalled = is_any_waiting && ledger->action_holder == (int)rank &&
                           now_ms >= ledger->action_leased_ms + ledger->action_patience_ms;
        if (any_ticket_will_do(ledger) && state->ticket_count > 0)
            is_recalled = is_any_waiting ||
                          ledger->never_leased_from - MN_MAX(state->tickets[0], state->adopted_at) >
                              MN_TICKET_SPAN / 2 ||
                          (ledger->last_ticket_ms > state->busy_since_ms &&
                           busy_ms(ledger, state, now_ms) > STRAGGLER_MIN_MS);
        state->has_news |= is_recalled && !state->is_recalled;
        state->is_recalled = is_recalled;
    }
}

void mn_ledger_lease(struct mn_ledger *ledger, int64_t now_ms) {
    if (ledger->milestones->is_finished || ledger->has_done_last_cut) return;
    /* No cut is placed until the ranks have said which tickets they have stepped. */
    if (ledger->model->has_rounds && !is_loading(ledger) && !has_assembled(ledger, now_ms)) return;
    if (ledger->wants_stop) bring_end_forward(ledger);
    lease_action(ledger, now_ms);
    bool has_own_data = ledger->model->has_own_data;
    if (!is_loading(ledger) && has_own_data && ledger->is_sync) {
        lease_places(ledger, now_ms);
    } else if (!is_loading(ledger)) {
        if (!has_assembled(ledger, now_ms)) return;
        if (ledger->model->has_rounds)
            revoke_steps(ledger, now_ms);
        else if (!has_own_data)
            suspend_straggler(ledger, now_ms);
        lease_tickets(ledger, now_ms);
        if (ledger->is_sync) share_round(ledger, now_ms);
    }
    recall(ledger, now_ms);
}

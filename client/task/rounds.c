#include "client/task/rounds.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/task/convert.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/model/plan.h"
#include "lib/model/round_storage.h"

enum {
    /* A late task has two rounds' tickets open, and the span must hold those and the leases. */
    LONGEST_PERIOD = 3 * MN_TICKET_SPAN / 8,
    /* The least graces. All stand still for the first, at every step of the start. */
    START_GRACE_MS = 50,
    GRACE_MS = 250,
    /* A measured round lasts so many exchanges of the whole model, within these steps. */
    EXCHANGES_A_ROUND = 4,
    FEWEST_STEPS = 8,
    MOST_STEPS = 500,
    MEASUREMENTS = 8,
    REPORTS_A_ROUND = 16, /* which keep the clock fine enough for the fragments */
    SCHEDULER_JITTER_MS = 5,
};

struct fragment {
    enum {
        RESTING,
        LENT, /* the application writes its values */
        AWAY,
        STALE, /* the application has yet to take the weights */
    } state;
    bool has_contribution, is_due;
    bool is_fresh; /* it has had its turn since the application last trained */
    uint64_t answered_due, given_steps;
    uint64_t given_tickets, settled_tickets; /* counts of those ever stepped */
    int64_t sent_ms, acknowledged_ms, blocked_ms;
};

struct mn_rounds {
    struct mn_view *view;
    struct mn_reporter *reporter;
    struct monsoon_rounds settings;
    struct fragment fragments[MN_MAX_FRAGMENTS];
    uint32_t *given; /* the tensors of the fragment that is lent */
    size_t given_count;
    enum { NO_WEIGHTS, FETCHING, HAS_WEIGHTS } weights;
    bool is_ticket_void, has_noted_length;

    uint64_t steps;
    Mn__Fact **stepped; /* oldest first */
    size_t stepped_count;
    uint64_t told_tickets, reported_tickets;

    /* From the orders. */
    uint64_t clock, era;
    uint32_t workers, first_awaited;
    bool is_exhausted;

    int64_t now_ms, deadline_ms;
    double ticket_ms, trip_ms;     /* running means: of computing, and of an empty round trip */
    int64_t quickest_ms, began_ms; /* of the start's exchanges, and the one under way */
    uint32_t measurements;

    Mn__RoundReport report;
    Mn__TicketSet reported;
    Mn__RoundTotals totals;
};

int mn_rounds_new(struct mn_view *view, struct mn_reporter *reporter,
                  const struct monsoon_rounds *settings, struct mn_rounds **out,
                  struct mn_error *err) {
    struct mn_rounds checked;
    MN_TRY(mn_rounds_set(&checked, settings, err));
    struct mn_rounds *rounds = *out = mn_alloc(1, sizeof *rounds);
    *rounds = (struct mn_rounds){view,
                                 reporter,
                                 checked.settings,
                                 .workers = 1,
                                 .deadline_ms = MN_NEVER,
                                 .quickest_ms = MN_NEVER,
                                 .report = {MN_MESSAGE(round_report), .stepped = &rounds->reported,
                                            .totals = &rounds->totals},
                                 .reported = {MN_MESSAGE(ticket_set)},
                                 .totals = {MN_MESSAGE(round_totals)}};
    reporter->report.rounds = &rounds->report;
    return MN_OK;
}

void mn_rounds_free(struct mn_rounds *rounds) {
    if (!rounds) return;
    while (rounds->stepped_count) mn_message_free(rounds->stepped[--rounds->stepped_count]);
    free(rounds->stepped);
    free(rounds->reported.offsets);
    free(rounds->given);
    free(rounds);
}

int mn_rounds_set(struct mn_rounds *rounds, const struct monsoon_rounds *settings,
                  struct mn_error *err) {
    MN_TRY(mn_check_reserved(settings->reserved, "rounds", err));
    if (!(settings->rate >= 0 && isfinite(settings->rate) && settings->momentum >= 0 &&
          settings->momentum < 1))
        return mn_fail(err, MN_EINVAL,
                       "the outer rate must be above 0, and the outer momentum from 0 to below 1");
    if (settings->waits_for_all && settings->local_steps == 0)
        return mn_fail(err, MN_EINVAL, "rounds that wait for all need a number of local steps");
    rounds->settings = *settings;
    rounds->settings.ticket_steps = MN_MAX(settings->ticket_steps, 1);
    return MN_OK;
}

#define EACH_FRAGMENT(number, rounds)                                                              \
    for (uint32_t number = 0; (number) < (rounds)->view->layout->fragment_count; (number)++)

static const struct mn_journey *journey_of(const struct mn_rounds *rounds, uint32_t number) {
    return mn_differences_journey(rounds->view->differences, number);
}

/* The length of a round */

/* In the start no round has been set a time, so every step is one. */
static bool is_starting(const struct mn_rounds *rounds) {
    EACH_FRAGMENT (number, rounds)
        if (journey_of(rounds, number)->due > 0) return false;
    return !rounds->settings.waits_for_all;
}

static double step_ms(const struct mn_rounds *rounds) {
    return rounds->ticket_ms / rounds->settings.ticket_steps;
}

/* 0 until it has been measured. The slowest link sets it for all. */
static uint32_t wanted_steps(const struct mn_rounds *rounds) {
    uint32_t steps = rounds->settings.local_steps;
    if (steps > 0) return steps;
    EACH_FRAGMENT (number, rounds) steps = MN_MAX(steps, journey_of(rounds, number)->local_steps);
    if (steps > 0 || rounds->measurements < MEASUREMENTS || rounds->ticket_ms == 0) return steps;
    double ideal = ceil(EXCHANGES_A_ROUND * (double)rounds->quickest_ms / step_ms(rounds));
    return (uint32_t)MN_MIN(MN_MAX(ideal, FEWEST_STEPS), MOST_STEPS);
}

static uint32_t local_steps(const struct mn_rounds *rounds) {
    uint64_t most = (uint64_t)LONGEST_PERIOD * rounds->settings.ticket_steps / rounds->workers;
    return (uint32_t)MN_MAX(MN_MIN(wanted_steps(rounds), most), 1);
}

/* In tickets. */
static uint32_t period(const struct mn_rounds *rounds) {
    return MN_MAX(local_steps(rounds) * rounds->workers / rounds->settings.ticket_steps, 1);
}

static bool may_end_start(const struct mn_rounds *rounds) {
    uint64_t tickets =
        rounds->clock - MN_MIN(rounds->clock, rounds->view->layout->model->first_iteration);
    return wanted_steps(rounds) > 0 && tickets * rounds->settings.ticket_steps / rounds->workers >=
                                           rounds->settings.start_steps;
}

/* A fragment's place in the round is its place in the model, which spreads the bytes evenly. */
static uint64_t next_due(const struct mn_rounds *rounds, uint32_t number) {
    const struct mn_layout *layout = rounds->view->layout;
    if (rounds->settings.waits_for_all || (is_starting(rounds) && !may_end_start(rounds))) return 0;
    uint64_t length = period(rounds), earliest = rounds->clock + length / 2 + 1;
    uint64_t phase = length * layout->fragment_chunks[number] / layout->dense_chunk_count;
    return earliest + (phase + length - earliest % length) % length;
}

static void set_outer_step(const struct mn_rounds *rounds) {
    const struct monsoon_rounds *settings = &rounds->settings;
    Mn__OuterStep step = {MN_MESSAGE(outer_step), .rate = 1, .local_steps = local_steps(rounds),
                          .workers = settings->waits_for_all ? 0 : rounds->workers};
    if (is_starting(rounds)) {
        step.keeps_length = settings->are_steps_normalized;
    } else if (settings->rate > 0) {
        step.rate = settings->rate;
        step.momentum = settings->momentum;
    } else if (!settings->waits_for_all) {
        step.momentum = monsoon_outer_momentum(mn_view_latest_map(rounds->view)->policy->workers);
    }
    mn_differences_set_step(rounds->view->differences, &step);
}

float monsoon_outer_momentum(uint32_t workers) {
    return workers > 1 ? MN_MIN(1 - 0.8f / (float)workers, 0.9f) : 0;
}

static void note_length(struct mn_rounds *rounds) {
    if (rounds->has_noted_length || is_starting(rounds) || rounds->settings.waits_for_all) return;
    rounds->has_noted_length = true;
    if (rounds->view->config.sender.rank != rounds->first_awaited || rounds->steps == 0) return;
    char why[160] = "", line[256];
    if (local_steps(rounds) < wanted_steps(rounds))
        snprintf(why, sizeof why, ", the most that %" PRIu32 " workers can have", rounds->workers);
    else if (rounds->settings.local_steps == 0 && rounds->measurements > 0)
        snprintf(why, sizeof why,
                 ", chosen for the slowest link. Here a step takes %.3g ms, and an exchange of the "
                 "model %" PRId64 " ms",
                 step_ms(rounds), rounds->quickest_ms);
    snprintf(line, sizeof line, "From here on, a round has %" PRIu32 " local steps%s",
             local_steps(rounds), why);
    mn_reporter_tell(rounds->reporter, (Mn__Fact){MN_MESSAGE(fact), .note = line});
}

/* Tickets */

static uint64_t ever_stepped(const struct mn_rounds *rounds) {
    return rounds->told_tickets + rounds->stepped_count;
}

uint64_t mn_rounds_tickets(const struct mn_rounds *rounds) {
    return rounds ? ever_stepped(rounds) : 0;
}

/* Those from that count on. */
static void list_tickets(const struct mn_rounds *rounds, uint64_t from, Mn__TicketSet *set) {
    size_t skipped = from - rounds->told_tickets;
    set->n_offsets = rounds->stepped_count - skipped;
    set->offsets = mn_resize(set->offsets, mn_room_for(set->n_offsets), sizeof *set->offsets);
    set->first = set->n_offsets ? UINT64_MAX : 0;
    for (size_t i = skipped; i < rounds->stepped_count; i++)
        set->first = MN_MIN(set->first, rounds->stepped[i]->finished->number);
    for (size_t i = skipped; i < rounds->stepped_count; i++)
        set->offsets[i - skipped] = (uint32_t)(rounds->stepped[i]->finished->number - set->first);
}

/* Orders may be older than the report that has told of these. */
static void drop_stepped_leases(const struct mn_rounds *rounds, size_t from) {
    for (size_t i = from; i < rounds->stepped_count; i++)
        mn_reporter_drop_lease(rounds->reporter, rounds->stepped[i]->finished);
}

static void take_times(struct mn_rounds *rounds, const Mn__StepTimes *times) {
    double took_ms = (double)(times->data_us + times->compute_us) / 1000;
    bool is_early = rounds->steps <= 3 * (uint64_t)rounds->settings.ticket_steps;
    /* The first steps are slow, and a pause of the script's says nothing of its steps. */
    if (is_early || rounds->ticket_ms == 0)
        rounds->ticket_ms = took_ms;
    else
        rounds->ticket_ms += (MN_MIN(took_ms, 4 * rounds->ticket_ms) - rounds->ticket_ms) / 8;
    if (is_starting(rounds)) return;
    rounds->totals.wait_us += times->network_us;
    rounds->totals.elapsed_us += times->data_us + times->compute_us + times->network_us;
}

/* It holds the leases that it will use until the next report has been answered. */
static void pace_reports(struct mn_rounds *rounds) {
    struct mn_reporter *reporter = rounds->reporter;
    uint32_t gap = local_steps(rounds) / rounds->settings.ticket_steps / REPORTS_A_ROUND;
    gap = is_starting(rounds) ? 1 : MN_MAX(MN_MIN(gap, REPORTS_A_ROUND), 1);
    if (rounds->ticket_ms > 0) {
        double trip = (1.25 * rounds->trip_ms + SCHEDULER_JITTER_MS) / rounds->ticket_ms;
        uint32_t most = MN_MIN(MN_MAX_LOOK_AHEAD, MN_TICKET_SPAN / 8 / rounds->workers);
        rounds->report.look_ahead = (uint32_t)MN_MIN(gap + trip, most);
    }
    if (ever_stepped(rounds) < rounds->reported_tickets + gap && reporter->lease_count > gap)
        return;
    rounds->reported_tickets = ever_stepped(rounds);
    mn_reporter_hurry(reporter);
}

void mn_rounds_begin_ticket(struct mn_rounds *rounds) {
    rounds->is_ticket_void = false;
}

void mn_rounds_take_ticket(struct mn_rounds *rounds, const Mn__Fact *fact) {
    bool is_void = rounds->is_ticket_void;
    rounds->is_ticket_void = false;
    if (is_void) return;
    MN_APPEND(rounds->stepped, rounds->stepped_count, mn_message_copy(fact));
    drop_stepped_leases(rounds, rounds->stepped_count - 1);
    list_tickets(rounds, rounds->told_tickets, &rounds->reported);
    if (fact->readings && fact->readings->times) take_times(rounds, fact->readings->times);
    pace_reports(rounds);
}

/* A fact that is told under an older map would not count, and the ticket would be leased again. */
static void tell_of_settled_tickets(struct mn_rounds *rounds) {
    uint64_t settled = UINT64_MAX;
    EACH_FRAGMENT (number, rounds) {
        const struct fragment *fragment = &rounds->fragments[number];
        settled = MN_MIN(settled, MN_PLANTED(tickets_done_when_sent) ? fragment->given_tickets
                                                                     : fragment->settled_tickets);
    }
    if (settled <= rounds->told_tickets || rounds->view->next_map) return;
    size_t count = settled - rounds->told_tickets;
    for (size_t i = 0; i < count; i++) {
        mn_reporter_tell(rounds->reporter, *rounds->stepped[i]);
        mn_message_free(rounds->stepped[i]);
    }
    rounds->stepped_count -= count;
    memmove(rounds->stepped, rounds->stepped + count, rounds->stepped_count * sizeof(Mn__Fact *));
    rounds->told_tickets = settled;
    list_tickets(rounds, settled, &rounds->reported);
}

static void forget_tickets(struct mn_rounds *rounds) {
    rounds->told_tickets = ever_stepped(rounds);
    while (rounds->stepped_count) mn_message_free(rounds->stepped[--rounds->stepped_count]);
    list_tickets(rounds, rounds->told_tickets, &rounds->reported);
    EACH_FRAGMENT (number, rounds)
        rounds->fragments[number].given_tickets = rounds->fragments[number].settled_tickets =
            rounds->told_tickets;
}

/* Others do those tickets again, from the servers' weights. What has gone out may count too. */
static void give_up_steps(struct mn_rounds *rounds) {
    mn_differences_abandon(rounds->view->differences);
    EACH_FRAGMENT (number, rounds)
        rounds->fragments[number] = (struct fragment){.given_steps = rounds->steps};
    forget_tickets(rounds);
    rounds->weights = NO_WEIGHTS;
    rounds->is_ticket_void = true;
}

/* With own data the tickets are mere numbers, and nobody could take the steps again. */
static void obey_revocation(struct mn_rounds *rounds, uint64_t revocation) {
    rounds->report.revocation = revocation;
    mn_reporter_hurry(rounds->reporter);
    if (rounds->view->layout->model->has_own_data) {
        mn_differences_note_revocation(rounds->view->differences);
        forget_tickets(rounds);
        return;
    }
    char line[160];
    snprintf(line, sizeof line,
             "Task %" PRIu32 " stood still while the job went on, so its latest batches are dealt "
             "again, and it takes the job's weights",
             rounds->view->config.sender.rank);
    if (rounds->stepped_count > 0)
        mn_reporter_tell(rounds->reporter, (Mn__Fact){MN_MESSAGE(fact), .note = line});
    give_up_steps(rounds);
}

void mn_rounds_take_orders(struct mn_rounds *rounds, const Mn__TaskOrders *orders) {
    const Mn__ShardMap *map = mn_view_latest_map(rounds->view);
    if (!map) return;
    /* A rebuilt model has all that the tasks have seen, so their steps are still good. */
    if (rounds->era && map->era != rounds->era && !map->is_rebuildable) give_up_steps(rounds);
    rounds->era = map->era;
    /* The model begins anew, and no step can be sent until it has. */
    if (rounds->reporter->lease_count && rounds->reporter->leases[0].kind == MN__WORK__KIND__LOAD &&
        !mn_rounds_are_settled(rounds))
        give_up_steps(rounds);
    const Mn__RoundOrders *given = orders->rounds;
    rounds->is_exhausted = given && given->is_exhausted;
    if (!given) return;
    rounds->clock = given->clock;
    rounds->workers = MN_MAX(MN_MIN(given->workers, MN_MAX_WORKERS), 1);
    for (rounds->first_awaited = 0; rounds->first_awaited < map->policy->workers &&
                                    !mn_bit(&given->awaited, rounds->first_awaited);)
        rounds->first_awaited++;
    mn_differences_await(rounds->view->differences, &given->awaited);
    if (given->has_revocation && given->revocation != rounds->report.revocation)
        obey_revocation(rounds, given->revocation);
    drop_stepped_leases(rounds, 0);
}

/* Fragments */

static void send_off(struct mn_rounds *rounds, uint32_t number,
                     const Mn__Contribution *contribution) {
    struct fragment *fragment = &rounds->fragments[number];
    fragment->state = AWAY;
    fragment->has_contribution = contribution != NULL;
    fragment->answered_due = journey_of(rounds, number)->due;
    fragment->sent_ms = fragment->acknowledged_ms = fragment->blocked_ms = MN_NEVER;
    set_outer_step(rounds);
    mn_differences_send(rounds->view->differences, number, contribution, fragment->is_due);
}

static int compare_tensors(const void *a, const void *b) {
    return (*(const uint32_t *)a > *(const uint32_t *)b) -
           (*(const uint32_t *)a < *(const uint32_t *)b);
}

/* A round that is due waits for this task, so it hears from it even if there is nothing to say. */
static void take_from_application(struct mn_rounds *rounds, uint32_t number, bool fetches) {
    struct fragment *fragment = &rounds->fragments[number];
    uint64_t steps = rounds->steps - fragment->given_steps;
    if (!fragment->is_due && rounds->given_count == 0 &&
        fragment->given_tickets == ever_stepped(rounds)) {
        fragment->state = RESTING;
        fragment->given_steps = rounds->steps;
        if (fetches) send_off(rounds, number, NULL);
        return;
    }
    if (rounds->given_count)
        qsort(rounds->given, rounds->given_count, sizeof *rounds->given, compare_tensors);
    Mn__TicketSet tickets = {MN_MESSAGE(ticket_set)};
    list_tickets(rounds, fragment->given_tickets, &tickets);
    uint64_t due = fragment->is_due ? next_due(rounds, number) : 0;
    send_off(rounds, number,
             &(Mn__Contribution){MN_MESSAGE(contribution),
                                 .steps = (uint32_t)MN_MIN(steps, UINT32_MAX), .tickets = &tickets,
                                 .n_tensors = rounds->given_count, .tensors = rounds->given,
                                 .due = due, .local_steps = due ? wanted_steps(rounds) : 0});
    free(tickets.offsets);
    fragment->given_steps = rounds->steps;
    fragment->given_tickets = ever_stepped(rounds);
    rounds->reporter->custody.has_pushed = true;
    mn_reporter_note_change(rounds->reporter, rounds->era);
}

static bool is_due(const struct mn_rounds *rounds, uint32_t number) {
    uint64_t steps = rounds->steps - rounds->fragments[number].given_steps;
    if (rounds->settings.waits_for_all) return steps >= rounds->settings.local_steps;
    return steps > 0 && rounds->clock >= journey_of(rounds, number)->due;
}

/* Its round had closed, so its contribution waits for the next. */
static bool is_late(const struct mn_rounds *rounds, uint32_t number) {
    return journey_of(rounds, number)->due > rounds->fragments[number].answered_due;
}

/* The task trains on while a fragment is away, but not for longer than a round. */
static bool must_wait_for(const struct mn_rounds *rounds, uint32_t number) {
    uint64_t steps = rounds->steps - rounds->fragments[number].given_steps;
    return rounds->settings.waits_for_all || is_starting(rounds) ||
           steps >= (uint64_t)local_steps(rounds) * (is_late(rounds, number) ? 3 : 1);
}

static bool is_back(const struct mn_rounds *rounds, uint32_t number) {
    return rounds->fragments[number].state == AWAY && journey_of(rounds, number)->away == 0;
}

static int take_turn(const struct mn_rounds *rounds, enum monsoon_turn_kind kind, uint32_t number,
                     struct monsoon_turn *turn) {
    const uint32_t *tensors = rounds->view->layout->fragment_tensors;
    *turn = (struct monsoon_turn){kind, tensors[number], tensors[number + 1],
                                  .local_steps = is_starting(rounds) ? 1 : local_steps(rounds)};
    return MN_OK;
}

/* The application trains on from here. */
static int end_exchange(struct mn_rounds *rounds, struct monsoon_turn *turn) {
    EACH_FRAGMENT (number, rounds) rounds->fragments[number].is_fresh = false;
    if (rounds->began_ms > 0) {
        rounds->quickest_ms = MN_MIN(rounds->quickest_ms, rounds->now_ms - rounds->began_ms);
        rounds->measurements++;
    }
    rounds->began_ms = 0;
    return take_turn(rounds, MONSOON_TRAIN, 0, turn);
}

int mn_rounds_exchange(struct mn_rounds *rounds, enum monsoon_urgency urgency,
                       struct monsoon_turn *turn) {
    if (rounds->weights != HAS_WEIGHTS) return end_exchange(rounds, turn);
    EACH_FRAGMENT (number, rounds)
        if (rounds->fragments[number].state == LENT)
            take_from_application(rounds, number, urgency == MONSOON_SEND_AND_FETCH);
    EACH_FRAGMENT (number, rounds) {
        struct fragment *fragment = &rounds->fragments[number];
        if (fragment->state != STALE && !is_back(rounds, number)) continue;
        bool has_gone_on = fragment->state == AWAY && !fragment->is_fresh;
        if (fragment->state == STALE) fragment->given_steps = rounds->steps;
        if (fragment->state == AWAY && number == 0 && fragment->is_due && !is_starting(rounds))
            rounds->totals.rounds++;
        fragment->settled_tickets = fragment->given_tickets;
        fragment->state = RESTING;
        return take_turn(rounds, has_gone_on ? MONSOON_MERGE : MONSOON_REPLACE, number, turn);
    }
    EACH_FRAGMENT (number, rounds) {
        struct fragment *fragment = &rounds->fragments[number];
        if (fragment->state != RESTING || fragment->is_fresh) continue;
        fragment->is_due = urgency == MONSOON_IF_DUE && is_due(rounds, number);
        if (!fragment->is_due && urgency == MONSOON_IF_DUE) continue;
        if (fragment->is_due && is_starting(rounds) && number == 0)
            rounds->began_ms = rounds->now_ms;
        fragment->state = LENT;
        fragment->is_fresh = true;
        rounds->given_count = 0;
        return take_turn(rounds, MONSOON_GIVE, number, turn);
    }
    bool waits = false;
    EACH_FRAGMENT (number, rounds) {
        struct fragment *fragment = &rounds->fragments[number];
        if (fragment->state != AWAY ||
            (urgency == MONSOON_IF_DUE && !must_wait_for(rounds, number)))
            continue;
        fragment->blocked_ms = MN_MIN(fragment->blocked_ms, rounds->now_ms);
        waits = true;
    }
    return waits ? MN_ETIMEOUT : end_exchange(rounds, turn);
}

int mn_rounds_give(struct mn_rounds *rounds, size_t tensor, struct mn_error *err) {
    const struct mn_layout *layout = rounds->view->layout;
    if (rounds->weights != HAS_WEIGHTS) return MN_OK; /* the steps have just been given up */
    bool is_in_place = false;
    EACH_FRAGMENT (number, rounds)
        is_in_place |= rounds->fragments[number].state == LENT &&
                       tensor >= layout->fragment_tensors[number] &&
                       tensor < layout->fragment_tensors[number + 1];
    for (size_t i = 0; i < rounds->given_count; i++) is_in_place &= rounds->given[i] != tensor;
    if (!is_in_place)
        return mn_fail(err, MN_EINVAL,
                       "tensor %zu is not one of the turn's to give, or has been given", tensor);
    if (layout->model->tensors[tensor]->rule != MONSOON_FROZEN)
        MN_APPEND(rounds->given, rounds->given_count, (uint32_t)tensor);
    return MN_OK;
}

void mn_rounds_stepped(struct mn_rounds *rounds) {
    rounds->steps++;
    ++*(is_starting(rounds) ? &rounds->totals.start_steps : &rounds->totals.steps);
}

static void mark_stale(struct mn_rounds *rounds) {
    EACH_FRAGMENT (number, rounds) rounds->fragments[number].state = STALE;
    rounds->weights = HAS_WEIGHTS;
}

bool mn_rounds_fetch(struct mn_rounds *rounds) {
    if (rounds->weights == NO_WEIGHTS)
        EACH_FRAGMENT (number, rounds) send_off(rounds, number, NULL);
    if (rounds->weights == HAS_WEIGHTS) return true;
    rounds->weights = FETCHING;
    EACH_FRAGMENT (number, rounds)
        if (!is_back(rounds, number)) return false;
    mark_stale(rounds);
    return true;
}

bool mn_rounds_are_settled(const struct mn_rounds *rounds) {
    if (rounds->weights != HAS_WEIGHTS) return true;
    EACH_FRAGMENT (number, rounds) {
        const struct fragment *fragment = &rounds->fragments[number];
        if (fragment->state == LENT || fragment->state == AWAY ||
            fragment->settled_tickets < ever_stepped(rounds) ||
            (fragment->state == RESTING && fragment->given_steps < rounds->steps))
            return false;
    }
    return true;
}

bool mn_rounds_have_steps(const struct mn_rounds *rounds) {
    if (!rounds) return false;
    EACH_FRAGMENT (number, rounds)
        if (rounds->fragments[number].given_steps < rounds->steps) return true;
    return false;
}

bool mn_rounds_hold_up_job(const struct mn_rounds *rounds) {
    const struct mn_reporter *reporter = rounds->reporter;
    bool is_stuck = reporter->lease_count ? reporter->leases[0].kind != MN__WORK__KIND__TICKET
                                          : rounds->is_exhausted;
    return is_stuck && !mn_rounds_are_settled(rounds);
}

void mn_rounds_cede_arrays(struct mn_rounds *rounds) {
    if (rounds->weights == FETCHING || !mn_rounds_are_settled(rounds)) {
        give_up_steps(rounds);
        rounds->is_ticket_void = false;
    }
    mn_differences_forget_versions(rounds->view->differences);
    if (rounds->weights == HAS_WEIGHTS) mark_stale(rounds);
}

/* Time */

/* The others are at the same work, over links that may be as slow as ours. While the task trains
 * on, a longer wait costs nothing. */
static int64_t end_of_grace_ms(const struct mn_rounds *rounds, uint32_t number) {
    const struct fragment *fragment = &rounds->fragments[number];
    bool is_blocked = fragment->blocked_ms != MN_NEVER, is_late_one = is_late(rounds, number);
    if (rounds->settings.waits_for_all || (is_late_one && !is_blocked)) return MN_NEVER;
    double grace_ms = (is_starting(rounds) && fragment->is_due ? START_GRACE_MS : GRACE_MS) +
                      2 * step_ms(rounds) + (double)(fragment->acknowledged_ms - fragment->sent_ms);
    if (!is_blocked) grace_ms = MN_MAX(grace_ms, step_ms(rounds) * local_steps(rounds) / 4);
    return MN_MAX(fragment->acknowledged_ms, is_late_one ? fragment->blocked_ms : 0) +
           (int64_t)grace_ms;
}

static void watch(struct mn_rounds *rounds, uint32_t number) {
    struct fragment *fragment = &rounds->fragments[number];
    const struct mn_journey *journey = journey_of(rounds, number);
    if (fragment->state != AWAY || !fragment->has_contribution) return;
    if (fragment->sent_ms == MN_NEVER || (rounds->reporter->pause && journey->unacknowledged))
        fragment->sent_ms = rounds->now_ms;
    if (journey->away == 0) fragment->settled_tickets = fragment->given_tickets;
    if (journey->unacknowledged > 0) return;
    if (fragment->acknowledged_ms == MN_NEVER) {
        fragment->acknowledged_ms = rounds->now_ms;
        rounds->totals.late_rounds +=
            journey->away > 0 && fragment->is_due && is_late(rounds, number);
        /* It follows the quickest, since the others include the time for the values. */
        double took_ms = (double)(rounds->now_ms - fragment->sent_ms);
        bool is_quicker = took_ms < rounds->trip_ms || rounds->trip_ms == 0;
        rounds->trip_ms += is_quicker
                               ? took_ms + 0.1 - rounds->trip_ms
                               : (MN_MIN(took_ms, 2 * rounds->trip_ms) - rounds->trip_ms) / 32;
    }
    if (journey->away == 0 || journey->is_grace_over) return;
    int64_t end_ms = end_of_grace_ms(rounds, number);
    if (rounds->now_ms >= end_ms)
        mn_differences_end_grace(rounds->view->differences, number);
    else
        rounds->deadline_ms = MN_MIN(rounds->deadline_ms, end_ms);
}

void mn_rounds_note_round_trip(struct mn_rounds *rounds, uint32_t round_trip_ms) {
    if (!rounds) return;
    rounds->report.has_round_trip_ms = round_trip_ms > 0;
    rounds->report.round_trip_ms = round_trip_ms;
}

void mn_rounds_advance(struct mn_rounds *rounds, int64_t now_ms) {
    rounds->now_ms = now_ms;
    rounds->deadline_ms = MN_NEVER;
    mn_differences_pause(rounds->view->differences, rounds->reporter->pause != 0);
    EACH_FRAGMENT (number, rounds) watch(rounds, number);
    tell_of_settled_tickets(rounds);
    note_length(rounds);
    mn_differences_count(rounds->view->differences, &rounds->totals);
    rounds->totals.local_steps = is_starting(rounds) ? 1 : local_steps(rounds);
    rounds->report.period = rounds->settings.waits_for_all ? 0 : period(rounds);
}

int64_t mn_rounds_deadline_ms(const struct mn_rounds *rounds) {
    return rounds->deadline_ms;
}

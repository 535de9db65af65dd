/* What ledger.c, which keeps the accounts, shares with dealer.c, which leases the work. */
#pragma once

#include "lib/base/memory.h"
#include "scheduler/training/ledger.h"

enum {
    /* One ticket to run, one to read ahead for, and one to cover the trip to the scheduler. In sync
     * mode, as many rounds. */
    LEASE_DEPTH = 3,
    NOBODY = -1,
    DONE = -2,
};

_Static_assert(LEASE_DEPTH *MN_MAX_WORKERS <= MN_TICKET_SPAN, "the span must cover the leases");

struct seat {
    enum mn_presence presence;
    /* The newest ticket when it last took an orphan, whose age is not this rank's fault. */
    uint64_t adopted_at;
    bool is_ready, is_idle, is_benched, is_recalled, has_news;
    uint64_t *tickets; /* ascending */
    size_t ticket_count;
    int64_t busy_since_ms;
    uint64_t latest_round, dealt_in_round;
};

#define NO_ITERATION UINT64_MAX

struct mn_ledger {
    const Mn__Model *model;
    Mn__Milestones *milestones;
    bool is_sync, loads_on_first_rank, defers_finish, has_done_last_cut;
    uint32_t depth, workers, round_tickets, awaited_ranks;
    struct seat *seats;

    uint64_t next_cut; /* the first of the model's that has not been copied */
    uint64_t done_below, never_leased_from;
    size_t orphan_count;
    int16_t holders[MN_TICKET_SPAN]; /* a ring over the tickets between those two marks */
    bool is_spoiled[MN_TICKET_SPAN]; /* likewise: void, since some chunks may have taken it */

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

static inline int16_t *holder_of(struct mn_ledger *ledger, uint64_t ticket) {
    return &ledger->holders[ticket % MN_TICKET_SPAN];
}

static inline int64_t busy_ms(const struct mn_ledger *ledger, const struct seat *seat,
                              int64_t now_ms) {
    return now_ms - MN_MAX(seat->busy_since_ms, ledger->round_opened_ms);
}

/* `may_be_begun` is false only if the holder has said so. */
void mn_ledger_take_back(struct mn_ledger *ledger, struct seat *seat, bool may_be_begun);
void mn_ledger_hasten_cut(struct mn_ledger *ledger);

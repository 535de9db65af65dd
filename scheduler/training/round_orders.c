#include "scheduler/training/round_orders.h"

#include <string.h>

/* The first round waits for every task. Later ones go on without a replacement that is starting. */
static bool is_alive(const struct mn_training *training, const struct mn_slot *slot) {
    bool is_from_before_restart = slot->heard_ms && !slot->peer;
    return slot->worker && !slot->has_left &&
           (slot->is_ready || is_from_before_restart ||
            training->iteration == training->first_iteration);
}

bool mn_round_orders_update(struct mn_training *training) {
    const struct mn_attempt *attempt = training->attempt;
    struct mn_round_members members = {.is_exhausted = mn_ledger_is_exhausted(training->ledger)};
    for (uint32_t rank = 0; rank < attempt->worker_ranks; rank++) {
        const struct mn_slot *slot = &attempt->slots[rank];
        if (!is_alive(training, slot)) continue;
        members.workers++;
        bool is_resting = members.is_exhausted && !mn_ledger_holds_any(training->ledger, rank);
        if (slot->reached_barriers <= attempt->passed_barriers && !is_resting)
            members.awaited[rank / 8] |= (uint8_t)(1 << rank % 8);
    }
    bool is_news = members.is_exhausted != training->members.is_exhausted ||
                   memcmp(members.awaited, training->members.awaited, sizeof members.awaited) != 0;
    training->members = members;
    return is_news;
}

Mn__RoundOrders mn_round_orders_for(const struct mn_training *training, uint32_t rank) {
    const struct mn_round_members *members = &training->members;
    uint64_t revocation = mn_ledger_revocation(training->ledger, rank);
    return (Mn__RoundOrders){
        MN_MESSAGE(round_orders),
        .clock = mn_ledger_clock(training->ledger),
        .is_exhausted = members->is_exhausted,
        .workers = members->workers,
        .awaited = {(training->attempt->worker_ranks + 7) / 8, (uint8_t *)members->awaited},
        .has_revocation = revocation > 0,
        .revocation = revocation};
}

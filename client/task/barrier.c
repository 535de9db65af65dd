#include "client/task/barrier.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"

void mn_barrier_release(struct mn_barrier *barrier) {
    while (barrier->gathered_count) mn_message_free(barrier->gathered[--barrier->gathered_count]);
    free(barrier->gathered);
    barrier->gathered = NULL;
}

int mn_barrier_check(const struct mn_reporter *reporter, const struct monsoon_gathering *gathering,
                     uint32_t workers, struct mn_error *err) {
    uint32_t most = MONSOON_GATHER_BYTES / workers;
    if (gathering->number <= reporter->report.reached_barriers)
        return mn_fail(err, MN_EINVAL, "a barrier's number must be above that of the last");
    if (gathering->size > (gathering->data ? most : 0))
        return mn_fail(err, MN_EINVAL, "the data to gather is NULL, or over %" PRIu32 " bytes",
                       most);
    return MN_OK;
}

void mn_barrier_reach(struct mn_barrier *barrier, struct mn_reporter *reporter,
                      const struct monsoon_gathering *gathering, uint32_t rank) {
    Mn__TaskReport *report = &reporter->report;
    assert(!barrier->is_waiting && gathering->number > report->reached_barriers);
    barrier->is_waiting = true;
    report->reached_barriers = gathering->number;
    mn_barrier_release(barrier);
    if (gathering->data && report->passed_barriers < gathering->number)
        report->offer = mn_message_copy(
            &(Mn__Offer){MN_MESSAGE(offer), .barrier = gathering->number, .rank = rank,
                         .data = {gathering->size, (uint8_t *)gathering->data}});
    mn_reporter_hurry(reporter);
}

/* Orders bring the others' offers for as long as we report our own, so none can be missed. */
void mn_barrier_take_orders(struct mn_barrier *barrier, struct mn_reporter *reporter,
                            const Mn__TaskOrders *orders) {
    Mn__Offer *own = reporter->report.offer;
    if (!own || own->barrier > orders->passed_barriers) return;
    mn_barrier_release(barrier);
    for (size_t i = 0; i < orders->n_offers && orders->offers[0]->barrier == own->barrier; i++)
        MN_APPEND(barrier->gathered, barrier->gathered_count, mn_message_copy(orders->offers[i]));
    mn_message_free(own);
    reporter->report.offer = NULL;
}

int mn_barrier_await(struct mn_barrier *barrier, const struct mn_reporter *reporter) {
    if (reporter->report.passed_barriers < reporter->report.reached_barriers) return MN_ETIMEOUT;
    mn_barrier_stop_waiting(barrier);
    return MN_OK;
}

void mn_barrier_stop_waiting(struct mn_barrier *barrier) {
    barrier->is_waiting = false;
}

const ProtobufCBinaryData *mn_barrier_gathered(const struct mn_barrier *barrier, uint32_t rank) {
    for (size_t i = 0; i < barrier->gathered_count; i++)
        if (barrier->gathered[i]->rank == rank) return &barrier->gathered[i]->data;
    return NULL;
}

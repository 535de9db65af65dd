/* A task's side of barriers, and of the data that tasks gather at them. No I/O.
 *
 * Every report has the number of the latest barrier reached, and all orders that of the latest
 * passed. Both only rise, so a message that is lost, late or repeated changes nothing. */
#pragma once

#include "client/monsoon.h"
#include "client/task/reporter.h"

/* Starts zeroed. */
struct mn_barrier {
    bool is_waiting;      /* until the application has been told that it is over */
    Mn__Offer **gathered; /* at the latest */
    size_t gathered_count;
};

void mn_barrier_release(struct mn_barrier *barrier);

/* Fails if the caller's gathering is not valid. */
int mn_barrier_check(const struct mn_reporter *reporter, const struct monsoon_gathering *gathering,
                     uint32_t workers, struct mn_error *err);
void mn_barrier_reach(struct mn_barrier *barrier, struct mn_reporter *reporter,
                      const struct monsoon_gathering *gathering, uint32_t rank);
void mn_barrier_take_orders(struct mn_barrier *barrier, struct mn_reporter *reporter,
                            const Mn__TaskOrders *orders);

/* MN_ETIMEOUT until the job has passed it. */
int mn_barrier_await(struct mn_barrier *barrier, const struct mn_reporter *reporter);
void mn_barrier_stop_waiting(struct mn_barrier *barrier);

/* NULL if that rank left nothing. */
const ProtobufCBinaryData *mn_barrier_gathered(const struct mn_barrier *barrier, uint32_t rank);

/* Who may read which job here, as the scheduler's latest orders have it. */
#pragma once

#include "proto/message.h"

/* Starts zeroed. */
struct mn_grants {
    Mn__Grant *items;
    size_t count;
};

void mn_grants_release(struct mn_grants *grants);
void mn_grants_obey(struct mn_grants *grants, const Mn__ServerOrders *orders);

/* From index 0; then 0. */
uint64_t mn_grants_number(const struct mn_grants *grants, size_t index);

/* For a Read. It is asked about each, so a revocation reaches open connections. */
bool mn_grants_allow(const struct mn_grants *grants, const struct mn_event *event);

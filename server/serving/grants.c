#include "server/serving/grants.h"

#include <stdlib.h>

#include "lib/base/memory.h"

void mn_grants_release(struct mn_grants *grants) {
    free(grants->items);
}

void mn_grants_obey(struct mn_grants *grants, const Mn__ServerOrders *orders) {
    grants->count = 0;
    for (size_t i = 0; i < orders->n_grants; i++)
        MN_APPEND(grants->items, grants->count,
                  (Mn__Grant){MN_MESSAGE(grant), .number = orders->grants[i]->number,
                              .job = orders->grants[i]->job});
}

uint64_t mn_grants_number(const struct mn_grants *grants, size_t index) {
    return index < grants->count ? grants->items[index].number : 0;
}

bool mn_grants_allow(const struct mn_grants *grants, const struct mn_event *event) {
    for (size_t i = 0; event->rights == MN_RIGHTS_TASK && i < grants->count; i++)
        if (grants->items[i].number == event->job)
            return grants->items[i].job == event->message->read->job;
    return false;
}

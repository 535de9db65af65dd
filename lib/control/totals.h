/* Adding up a job's statistics. */
#pragma once

#include "lib/base/memory.h"
#include "proto/message.h"

static inline void mn_totals_add(Mn__Totals *sum, const Mn__Totals *part) {
    sum->tickets += part->tickets;
    sum->samples += part->samples;
    sum->updates += part->updates;
    sum->staleness_sum += part->staleness_sum;
    sum->staleness_max = MN_MAX(sum->staleness_max, part->staleness_max);
    sum->refused_tickets += part->refused_tickets;
}

/* Paces a pass that visits all of a job's tasks, or all of the cluster, so that its cost for each
 * report does not grow with their number.
 *
 * Any report may call for the pass. With few tasks it follows at once. With many, it waits until an
 * eighth of them have called for it, or for a few milliseconds since the pass before. To the tasks
 * that is only a slower network, which every message has to bear anyway. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

/* Starts zeroed. */
struct mn_pacer {
    size_t calls; /* since the latest pass */
    int64_t passed_ms, due_ms;
};

/* `size` is the number of things that the pass visits. */
static inline void mn_pacer_call(struct mn_pacer *pacer, size_t size) {
    enum { VISITS_PER_CALL = 8, VISITS_PER_MS = 32, LONGEST_GAP_MS = 16 };
    bool is_paid_for = ++pacer->calls * VISITS_PER_CALL >= size;
    int64_t gap_ms = is_paid_for ? 0 : (int64_t)MN_MIN(size / VISITS_PER_MS, LONGEST_GAP_MS);
    pacer->due_ms = pacer->passed_ms + gap_ms;
}

static inline int64_t mn_pacer_deadline_ms(const struct mn_pacer *pacer) {
    return pacer->calls ? pacer->due_ms : MN_NEVER;
}

static inline void mn_pacer_pass(struct mn_pacer *pacer, int64_t now_ms) {
    *pacer = (struct mn_pacer){.passed_ms = now_ms};
}

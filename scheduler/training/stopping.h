/* When healthy tasks may be stopped: for a cancel, another task's failure, or to give up a slot.
 *
 * A push is not atomic. A task that is stopped in the middle of one leaves some chunks a step ahead
 * of the others, and if it has its own data or the job ends, nobody sends the rest. So the tasks
 * first pause, as for a snapshot. Nothing here is stored: whoever wants the stop asks again. */
#pragma once

#include "scheduler/training/recovery.h"

/* Starts zeroed, but for `recovery`. */
struct mn_stopping {
    struct mn_recovery *recovery;
    bool is_begun, was_asked; /* the second, since the last review */
    int64_t began_ms;
    uint64_t pause, steps; /* that it began; that the tasks had taken by then */
};

/* Ask at each supervision until it is true, and then stop the tasks at once. With `wants_store`,
 * tasks that hold the model themselves are first asked to store it. */
bool mn_stopping_is_safe(struct mn_stopping *stopping, bool wants_store,
                         const struct mn_job_context *context);

/* Once in each supervision. Lets the tasks go on if nobody has asked since the last. */
void mn_stopping_review(struct mn_stopping *stopping);

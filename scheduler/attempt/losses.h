/* Tells a job that kills its workers, as by exhausting a container's memory, from one that only has
 * bad luck. The first loses each replacement after about as long as the task before, and gets no
 * further. Its neighbours look the same until the planner has parted them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    MN_SUSPICIOUS_LOSSES = 3, /* jobs with so many in a row share no worker */
    MN_MAX_LOSSES = 10,
};

/* Starts zeroed. Times are since 1970. */
struct mn_losses {
    uint32_t streak;
    uint64_t latest_ms, life_ms; /* of the latest loss that counted */
    uint64_t iteration;          /* the furthest that the job has got, by either measure */
    float progress;
};

/* A task that started at `started_ms` was last known to run at `seen_ms`. */
void mn_losses_add(struct mn_losses *losses, uint64_t started_ms, uint64_t seen_ms,
                   uint64_t now_ms);

/* Either may end the streak. */
void mn_losses_see_task(struct mn_losses *losses, uint64_t started_ms, uint64_t seen_ms);
void mn_losses_see_progress(struct mn_losses *losses, uint64_t iteration, float progress);

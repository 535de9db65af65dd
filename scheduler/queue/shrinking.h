/* Making room for one job by taking tasks from others, never below their minimum. */
#pragma once

#include "scheduler/jobs/job.h"
#include "scheduler/queue/packing.h"

/* What the room is for decides whom it may be taken from. */
enum mn_claim {
    MN_CLAIM_MINIMUM, /* a lower priority, or a queue that is further over its share */
    MN_CLAIM_OVERDUE, /* anyone */
    MN_CLAIM_GROWTH,  /* an elastic job: of a lower priority in the same queue, or else by shares */
};

struct mn_shrinking {
    const struct mn_job *claimant;
    enum mn_claim claim;
    struct mn_job **running;
    size_t running_count;
    struct mn_amount whole; /* of the cluster */
};

/* Like mn_rooms_pack. No task is stopped unless the demands then fit, and need its room. If it
 * returns NULL, the rooms are spoilt. */
struct mn_node **mn_shrink_for(const struct mn_shrinking *shrinking, struct mn_rooms *rooms,
                               const struct mn_demands *demands,
                               const struct mn_job_context *context);

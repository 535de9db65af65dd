/* Choosing among ways to run one op. */
#pragma once

#include "kernels/cuda/gpu.h"

struct mn_contest {
    const char *problem; /* tells this op and these candidates from all others */
    int candidate_count; /* the most promising first */
    /* Makes the candidate the one that `queue` runs. Returns false if it cannot be. */
    bool (*select)(void *context, int candidate);
    void (*queue)(void *context);
    void *context;
};

/* Leaves the winner selected, or returns false if no candidate runs. A deterministic device takes
 * the first that runs. Any other times them once, and remembers the fastest on disk. */
bool mn_tune(struct mn_gpu *gpu, const struct mn_contest *contest);

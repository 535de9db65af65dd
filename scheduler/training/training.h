/* A job's model on the servers: what it is, where it lies, how far it has come, and in which stage
 * it is. The other modules of this folder build on it; recovery.h says when the stage changes. */
#pragma once

#include "lib/model/layout.h"
#include "scheduler/attempt/attempt.h"
#include "scheduler/training/ledger.h"
#include "scheduler/training/shard_map.h"

enum mn_stage {
    MN_UNPLACED,   /* No server has the model. The only stage without a map. */
    MN_TRAINING,   /* Work is leased. The only stage with a ledger. */
    MN_REBUILDING, /* The servers restore a checkpoint; the tasks send all that came after it. */
    MN_DRAINING,   /* The tasks complete the pushes that they had begun, and begin no other. */
    MN_SURVEYING,  /* In a generation that no task knows, the servers list the tickets taken. */
    MN_FLUSHING,   /* The tasks are gone, and the servers write the last weights. */
};

/* See round_orders.h. */
struct mn_round_members {
    uint32_t workers;
    bool is_exhausted;
    uint8_t awaited[MN_MAX_WORKERS / 8];
};

struct mn_training {
    struct mn_job_info *info;
    struct mn_attempt *attempt;

    /* Once a task has declared the model. */
    struct mn_layout *layout;
    Mn__Policy policy;
    Mn__Milestones milestones;

    enum mn_stage stage;
    struct mn_shard_map *map;
    struct mn_ledger *ledger;
    bool awaits_first_checkpoint; /* nothing may be pushed until that has been tried */
    uint64_t pause;               /* see TaskOrders; or 0 */
    bool has_news_for_tasks;
    struct mn_round_members members; /* with local steps */

    /* These outlast the model, for the job's status. */
    uint64_t iteration, first_iteration, end_iteration, redone_iterations;
    Mn__Totals totals;
    uint64_t earlier_elapsed_ms; /* under earlier ledgers */
    bool has_loss;
    float loss;
};

/* The first declaration is taken, and the others must match it. */
int mn_training_accept_model(struct mn_training *training, const Mn__Model *model,
                             struct mn_error *err);

/* Lets go of the model and its servers. */
void mn_training_release(struct mn_training *training);

/* The one place where the stage changes. `ledger`, which it takes over, is for MN_TRAINING. */
void mn_training_enter(struct mn_training *training, enum mn_stage stage, struct mn_ledger *ledger);

/* Each pause has a new number, so a task's late answer to an earlier one does not count. 0 ends
 * the pause. */
void mn_training_pause(struct mn_training *training, uint64_t pause);

/* The fewest complete copies on live servers that any chunk has. */
static inline uint32_t mn_training_copies(const struct mn_training *training) {
    return mn_placement_copies(training->map->holders, training->layout->chunk_count);
}

static inline bool mn_has_own_data(const struct mn_training *training) {
    return training->layout && training->layout->model->has_own_data;
}

/* Whether its tasks keep what it takes to rebuild a shard. Our own have only benchmarks to lose. */
static inline bool mn_is_rebuildable(const struct mn_training *training) {
    return mn_has_own_data(training) && !training->info->spec->is_builtin;
}

/* Async tasks with their own data hold tickets far ahead, so those say little of the progress. */
static inline bool mn_counts_pushes(const struct mn_training *training) {
    return mn_has_own_data(training) && !training->policy.is_sync && !training->end_iteration;
}

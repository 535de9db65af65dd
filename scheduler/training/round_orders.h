/* What the tasks of a job with local steps hear about one another. The rounds themselves are
 * between them and the servers, and go on while the scheduler is away. */
#pragma once

#include "scheduler/training/training.h"

/* In MN_TRAINING, after leasing: works out whom rounds should wait for. Returns whether all the
 * tasks should hear of that at once. */
bool mn_round_orders_update(struct mn_training *training);

/* It borrows from the training. */
Mn__RoundOrders mn_round_orders_for(const struct mn_training *training, uint32_t rank);

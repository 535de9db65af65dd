/* The rate, momentum and other numbers that a push brings in its step. */
#pragma once

#include "lib/model/footprint.h"

/* Whether the step has numbers for every tensor and table, and none that would wreck the weights.
 * The other two calls take only such steps, and not no-ops. */
bool mn_hyperparameters_are_sound(const struct mn_job_rules *rules, const Mn__Step *step);

struct monsoon_group mn_hyperparameters_of_group(const Mn__Step *step, uint32_t index);
struct monsoon_group mn_hyperparameters_of_tensor(const Mn__Step *step, const Mn__Tensor *tensor,
                                                  const struct mn_optimizer *optimizer);

/* A test's results as JSON. */
#pragma once

#include <jansson.h>

#include "worker/engine/net/evaluation.h"

/* A new object from each output's name to its mean, or to an array if it has several values. JSON
 * has no NaN or infinity: those become null. */
json_t *mn_evaluation_json(const struct mn_evaluation *evaluation);

/* The chain rule inside one map or sum. */
#pragma once

#include "worker/engine/net/term.h"

/* Sets gradients[i] to the term for input i's gradient at each element of the op, given Y's
 * gradient `dy`, or to NULL if Y does not depend on that input. */
void mn_differentiate(struct mn_graph *graph, const struct mn_op *op, struct mn_term *dy,
                      struct mn_term *gradients[MN_ROLE_COUNT]);

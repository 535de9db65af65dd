/* Caffe's Flatten passes its gradient back by repointing its bottom at it. A layer that shared the
 * old memory never sees it, and so nothing before that layer learns from this path. */
#pragma once

#include "worker/engine/caffe/name_index.h"
#include "worker/engine/caffe/net_spec.h"

/* Gives each name that a Flatten layer reads, with the last that does. Clear the result. */
struct mn_name_index mn_find_flattened(const Caffe__NetParameter *net);

/* The name of the Flatten layer in which Caffe loses the gradient of that layer's top, or NULL. */
const char *mn_blocking_flatten(const Caffe__NetParameter *net,
                                const struct mn_name_index *flattened, size_t layer);

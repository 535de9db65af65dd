/* Arrays for a net's parameters, for a process that keeps its own. */
#pragma once

#include "lib/base/error.h"
#include "worker/engine/caffe/param.h"

struct mn_weights {
    float **values; /* one for each parameter: zeroed, and aligned as mn_net_prepare asks */
    void *pages;
    size_t bytes;
};

int mn_weights_init(struct mn_weights *weights, const struct mn_param_table *table,
                    struct mn_error *err);
void mn_weights_clear(struct mn_weights *weights); /* accepts a zeroed struct */

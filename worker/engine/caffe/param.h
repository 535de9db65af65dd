/* A net's parameters, as the net, the trainer and Caffe's binary files all see them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/shape.h"
#include "proto/caffe.pb-c.h"

/* One distinct blob. Its values are always in Caffe's layout. */
struct mn_param {
    const char *layer; /* the first layer that holds it */
    size_t index;      /* among that layer's blobs */
    struct mn_shape shape;
    float lr_mult, decay_mult;
    /* A sum that forward passes keep (BatchNorm), not learned by gradient. One pass should turn it
     * into `keep * value + contribution`; the contribution takes the gradient's place. */
    bool is_statistic;
    float keep;
    bool is_table; /* the net holds only a batch of its rows; see worker/engine/net/net.h */
};

/* A layer of the net, and which parameters its blobs are. */
struct mn_param_owner {
    const Caffe__LayerParameter *layer;
    size_t blob_count;
    const size_t *params;          /* indexes into the table's params */
    const struct mn_shape *shapes; /* as this layer sees them; PERMISSIVE sharers may differ */
};

struct mn_param_table {
    const char *net_name;
    size_t param_count; /* in the order of Caffe's solver history */
    const struct mn_param *params;
    size_t owner_count; /* every layer in net order, also those without blobs */
    const struct mn_param_owner *owners;
};

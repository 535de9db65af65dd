/* A net that is tested during training. As in Caffe, a layer takes the weights of the training
 * net's layer of the same name; any other keeps its first weights. */
#pragma once

#include "worker/engine/net/evaluation.h"

/* Starts zeroed. Release it after a failure too. */
struct mn_tester {
    struct mn_net *net;
    size_t *trained_params; /* for each parameter, the training net's, or SIZE_MAX */
    float *own_weights;
    size_t own_bytes;
};

int mn_tester_plan(const struct mn_net_spec *spec, uint64_t seed,
                   const struct mn_param_table *trained, struct mn_tester *test_net,
                   struct mn_error *err);
void mn_tester_release(struct mn_tester *test_net);

/* `trained_weights` is indexed as the training net's parameters. `weights_paths` may be NULL. */
int mn_tester_prepare(struct mn_tester *test_net, struct mn_device *device,
                      float *const *trained_weights, const char *weights_paths,
                      struct mn_error *err);

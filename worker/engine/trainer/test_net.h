/* A net that is tested during training. As in Caffe, a layer takes the weights of the training
 * net's layer of the same name; any other keeps its first weights. */
#pragma once

#include "worker/engine/net/evaluation.h"

struct mn_tester;

int mn_tester_plan(const struct mn_net_spec *spec, uint64_t seed,
                   const struct mn_param_table *trained, struct mn_tester **out,
                   struct mn_error *err);
void mn_tester_free(struct mn_tester *test_net);

struct mn_net *mn_tester_net(const struct mn_tester *test_net);
/* Which of the training net's parameters one of its tables is. */
size_t mn_tester_trained_param(const struct mn_tester *test_net, size_t param);

int mn_tester_check_data(struct mn_tester *test_net, struct mn_error *err);

/* `trained_weights` is indexed as the training net's parameters. `weights_paths` may be NULL. */
int mn_tester_prepare(struct mn_tester *test_net, struct mn_device *device,
                      float *const *trained_weights, const char *weights_paths,
                      struct mn_error *err);

/* Each test goes on through the data from where the one before it stopped. */
int mn_tester_run(struct mn_tester *test_net, uint64_t earlier_tests, uint64_t batch_count,
                  struct mn_evaluation *out, struct mn_error *err);

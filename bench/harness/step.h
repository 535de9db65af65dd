/* A net with weights of its own, stepped with no servers. */
#pragma once

#include "worker/engine/net/net.h"
#include "worker/engine/net/weights.h"

enum { MN_BENCH_SEED = 1 };

struct mn_bench_step_config {
    const struct mn_net_spec *spec;
    const char *weights_paths; /* NULL: the fillers alone */
    struct mn_device_config device;
    bool backward, shuffle;
};

struct mn_bench_step {
    struct mn_bench_step_config config;
    struct mn_device *device;
    struct mn_net *net;
    struct mn_weights weights, gradients;
    float loss;        /* of batch 0 */
    char *sink_folder; /* keeps HDF5Output layers from the user's files */
};

/* Also runs batch 0. Close the zeroed `*step` whatever this returns. */
int mn_bench_step_open(struct mn_bench_step *step, const struct mn_bench_step_config *config,
                       struct mn_error *err);
void mn_bench_step_close(struct mn_bench_step *step);

struct mn_step_check {
    const char *against;                 /* for people */
    double output_error, gradient_error; /* the norm of the difference over that of the values */
};

/* Call it before any other pass. It computes batch 0 again with no layers fused: in plain loops if
 * the net is small, and else on the CPU. It fails if the outputs or the gradients differ. */
int mn_bench_step_verify(const struct mn_bench_step *step, struct mn_step_check *check,
                         struct mn_error *err);

/* The values that are learned. */
size_t mn_learned_count(const struct mn_param *param);

/* Two for each term of a convolution or a product, as if summed directly; 0 for other ops. */
double mn_op_flops(const struct mn_op *op);

/* For a pass whose gradients go nowhere. */
void mn_ignore_gradient(void *context, size_t param);

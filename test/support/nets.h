/* Small nets written inside tests, and the checks that every layer gets. */
#pragma once

#include "lib/base/memory.h"
#include "support/unit.h"
#include "worker/engine/net/net.h"
#include "worker/engine/net/weights.h"

/* Pieces of prototxt. `dims` is a list such as "2,3,4". */
#define LAYER(name, type, rest)                                                                    \
    "layer { name: '" name "' type: '" type "' top: '" name "' " rest " }\n"
#define IN_PLACE(blob, type, rest)                                                                 \
    "layer { name: '" blob type "' type: '" type "' bottom: '" blob "' top: '" blob "' " rest " }" \
    "\n"
#define DUMMY(name, dims, filler)                                                                  \
    LAYER(name, "DummyData",                                                                       \
          "dummy_data_param { shape { dim: [" dims "] } data_filler { " filler " } }")

/* A blob that is a parameter, so that its gradient can be checked: channels-last, or row-major. */
#define VARIABLE(name, dims)                                                                       \
    DUMMY(name, dims, "value: 1") IN_PLACE(name, "Scale", "scale_param { axis: 0 num_axes: -1 }")
#define PLANAR_VARIABLE(name, dims)                                                                \
    LAYER(name, "Input", "input_param { shape { dim: [" dims "] } }")                              \
    IN_PLACE(name, "Scale", "scale_param { axis: 0 num_axes: -1 bias_term: true }")

/* Random values from 0 up to `classes`, which layers round down. */
#define LABELS(name, dims, classes) DUMMY(name, dims, "type: 'uniform' max: " classes)

/* Adds a random weighted sum of the blob to the loss. */
#define OBJECTIVE(blob)                                                                            \
    LAYER(blob "_objective", "Scale",                                                              \
          "bottom: '" blob "' loss_weight: 1 param { lr_mult: 0 } "                                \
          "scale_param { axis: 0 num_axes: -1 }")

/* The layer "y", between a variable "x" and the loss. */
#define ALONE(dims, type, rest)                                                                    \
    VARIABLE("x", dims) LAYER("y", type, "bottom: 'x' " rest) OBJECTIVE("y")
#define PAIR(dims, other_dims, type, rest)                                                         \
    VARIABLE("x", dims)                                                                            \
    PLANAR_VARIABLE("z", other_dims)                                                               \
    LAYER("y", type, "bottom: 'x' bottom: 'z' " rest) OBJECTIVE("y")

/* The body of a test that gives each net to mn_test_check_net. */
#define CHECK_ALL(...)                                                                             \
    const char *const nets[] = {__VA_ARGS__};                                                      \
    for (size_t i = 0; i < MN_COUNT(nets); i++) mn_test_check_net(nets[i]);                        \
    (void)state

struct mn_test_net_options {
    bool on_reference, in_test_phase;
    int threads;                 /* 0 means 1 */
    struct mn_net_config config; /* `backward` is set unless in_test_phase is */
};

struct mn_test_net {
    struct mn_net_spec *spec;
    struct mn_device *device;
    struct mn_net *net;
    const struct mn_param_table *table;
    struct mn_weights weights, gradients;
};

/* Plans and prepares the net, and runs its fillers. Close it even if that fails. With
 * MONSOON_TEST_GPU in the environment, the GPU takes the CPU's place. */
int mn_test_net_try(struct mn_test_net *net, const char *text, struct mn_test_net_options options,
                    struct mn_error *err);
struct mn_test_net mn_test_net_open(const char *text, struct mn_test_net_options options);
void mn_test_net_close(struct mn_test_net *net);

/* The same values for every net with the same parameters: from -1 to 1, or from 0.5 to 1.5 in the
 * blobs of BatchNorm layers. */
void mn_test_net_randomize(struct mn_test_net *net);

/* Returns the loss. */
float mn_test_net_run(struct mn_test_net *net, uint64_t batch);

/* An output or a kept blob. Free it. */
float *mn_test_net_blob(struct mn_test_net *net, const char *name, size_t *count);

/* Fails unless each difference is within `tolerance` times the largest expected magnitude, or 1 if
 * that is more. */
void mn_test_assert_close(const char *what, const float *actual, const float *expected,
                          size_t count, double tolerance);

/* The CPU back end, fused, on one thread and on three, must give the outputs and gradients of the
 * reference loops, unfused. */
void mn_test_compare_back_ends(const char *text);

/* That, and each gradient must match finite differences of the loss. */
void mn_test_check_net(const char *text);

/* Opening the net must fail with a message that holds `part`. */
void mn_test_net_refused(const char *text, const char *part);

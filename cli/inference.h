/* What `describe`, `test` and `features` share: a net read from --model, and run in this process.
 */
#pragma once

#include "cli/flags.h"
#include "worker/net/net.h"
#include "worker/net/weights.h"

/* Which net a file means. */
struct mn_net_choice {
    const char *model;
    int phase; /* an index into mn_phase_names, and a Caffe__Phase */
    struct mn_words stages;
    int64_t level;
};

extern const char *const mn_phase_names[];

/* clang-format off */
#define MN_NET_CHOICE_FLAGS(choice) \
    {"model", "NET", "the net's prototxt file", .required = true, .text = &(choice).model}, \
    {"stage", "NAME", "a stage, for include and exclude rules; may be repeated", \
     .repeated = &(choice).stages}, \
    {"level", "N", "the level, for include and exclude rules", .integer = &(choice).level, \
     .min = INT32_MIN, .max = INT32_MAX}

#define MN_INFERENCE_FLAGS(inference) \
    MN_NET_CHOICE_FLAGS((inference).choice), \
    {"weights", "FILE", "a .caffemodel, or several with commas between", \
     .text = &(inference).weights_path}, \
    {"device", "DEVICE", "where to compute", .choice = &(inference).device_kind, \
     .choices = mn_device_kind_names}, \
    {"precision", NULL, "of a GPU's convolutions and products (default f32)", \
     .choice = &(inference).precision, .choices = mn_precision_names}, \
    {"threads", "T", "threads for the CPU; 0 means every core", \
     .integer = &(inference).threads, .max = 4096}, \
    {"workers", "N", "processes to share the batches; only 1 is supported", \
     .integer = &(inference).workers, .min = 1, .max = 1}
/* clang-format on */

/* Stands for a --level that was not given, which leaves the file's own. */
#define MN_NO_LEVEL INT64_MIN

int mn_net_choice_read(const struct mn_net_choice *choice, struct mn_net_spec **out,
                       struct mn_error *err);

struct mn_inference {
    struct mn_net_choice choice;
    const char *weights_path;
    int device_kind, precision;
    int64_t threads, workers;

    struct mn_net_spec *spec;
    struct mn_device *device;
    struct mn_weights weights;
    struct mn_net *net;
};

#define MN_INFERENCE_DEFAULTS                                                                      \
    { .choice = {.phase = CAFFE__PHASE__TEST, .level = MN_NO_LEVEL}, .workers = 1 }

/* Plans `net`. A later call replaces it, and keeps the device and the weights. */
int mn_inference_plan(struct mn_inference *inference, const struct mn_net_config *config,
                      struct mn_error *err);

/* Opens the device and loads the weights, unless that is done, and prepares `net`. */
int mn_inference_prepare(struct mn_inference *inference, struct mn_error *err);
void mn_inference_clear(struct mn_inference *inference);

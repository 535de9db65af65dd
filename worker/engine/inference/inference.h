/* A net's TEST phase, run batch by batch on its own data layers or on arrays. */
#pragma once

#include "kernels/device.h"
#include "proto/inference.pb-c.h"
#include "worker/engine/caffe/net_spec.h"

/* All of it outlives the run. */
struct mn_inference_config {
    const struct mn_net_spec *spec;
    const char *weights_paths;
    struct mn_device_config device;
    /* The blobs to give, with the records' keys; with none, the net's outputs without keys. */
    const char *const *blobs;
    size_t blob_count;
    const char *const *inputs; /* NAME=FILE.npy */
    size_t input_count;
    uint64_t batch_count;    /* 0 for one pass over the data */
    const char *sink_folder; /* if set, HDF5Output layers write there */
    bool is_quiet;
};

struct mn_inference;

/* Plans the net and opens the inputs. Touches no device and reads no weights. */
int mn_inference_open(const struct mn_inference_config *config, struct mn_inference **out,
                      struct mn_error *err);
void mn_inference_free(struct mn_inference *inference);

/* Fails where running would for want of weights that fit. */
int mn_inference_check_weights(const struct mn_inference *inference, struct mn_error *err);

uint64_t mn_inference_batch_count(const struct mn_inference *inference);

/* Why one process must run all the batches, in order; or NULL. */
const char *mn_inference_why_serial(const struct mn_inference *inference);

/* Batches must rise; `batch + shares` is read ahead. The result lasts until the next call. */
int mn_inference_run(struct mn_inference *inference, uint64_t batch, uint32_t shares,
                     const Mn__BatchResult **out, struct mn_error *err);

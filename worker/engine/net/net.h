/* A net that runs on one device.
 *
 * Life: mn_net_plan (shapes and parameters; cheap, touches no device), mn_net_prepare (kernels and
 * buffers), then any number of passes, which allocate nothing. The net never changes its weights:
 * it reads them from, and writes gradients to, host arrays that the caller owns. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/backend.h"
#include "worker/engine/caffe/net_spec.h"
#include "worker/engine/caffe/param.h"
#include "worker/engine/data/stated_shapes.h"

struct mn_net;

struct mn_net_config {
    uint64_t seed;
    bool shuffle;
    bool backward; /* plan a backward pass too */
    /* Blobs for mn_net_read_blob, besides the outputs. Others may be fused away or overwritten. */
    const char *const *kept_blobs;
    size_t kept_blob_count;
    /* If not 0, replaces the first dimension of each Input blob that is named here. */
    int64_t input_rows;
    const char *const *resized_inputs;
    size_t resized_input_count;
    /* Embed layers whose weights are tables (see lookups.h). Their arrays are never touched. */
    const char *const *tables;
    size_t table_count;
    /* For a plan that will not be run: a data layer does without its data if that is missing, or if
     * one of its tops has a shape here. */
    bool may_lack_data;
    struct mn_record_shapes record_shapes;
    const char *sink_folder; /* if set, takes the files of HDF5Output layers, by their names */
    bool unfused;            /* keep each layer's ops apart, to test the fusions */
};

/* The spec must outlive the net. Errors name the file, line and layer. */
int mn_net_plan(const struct mn_net_spec *spec, const struct mn_net_config *config,
                struct mn_net **out, struct mn_error *err);
void mn_net_free(struct mn_net *net);

const struct mn_param_table *mn_net_params(const struct mn_net *net);

/* The samples that one pass reads: the batch size of the first data layer. */
size_t mn_net_batch_size(const struct mn_net *net);

/* The records in the source of the first layer that has a feed, or 0 if none has. */
uint64_t mn_net_record_count(const struct mn_net *net);

/* The key or file name of that source's record at a position in the sequence of epochs. Free it. */
int mn_net_record_key(struct mn_net *net, uint64_t position, char **key, struct mn_error *err);

/* The file that describes it. */
const char *mn_net_path(const struct mn_net *net);

/* Whether it has an HDF5Output layer. */
bool mn_net_has_sinks(const struct mn_net *net);

/* Goes on with the files of another plan of the same net. */
void mn_net_take_over_sinks(struct mn_net *net, struct mn_net *earlier);

/* Whether a pass starts from the recurrent state that the previous one left. */
bool mn_net_carries_state(const struct mn_net *net);

/* The name of a Flatten layer that, as in Caffe, keeps the gradient from earlier layers, or NULL.
 */
const char *mn_net_blocking_flatten(const struct mn_net *net);

/* Samples the data for faults that would otherwise show only during training. */
int mn_net_check_data(struct mn_net *net, struct mn_error *err);

/* Gives each parameter its first values (its filler's, or the layer's own `blobs`), from the seed
 * alone. A NULL entry of `values` is skipped. */
void mn_net_fill(const struct mn_net *net, float *const *values);

/* weights[i] and gradients[i] hold parameter i, are 64-byte aligned, and stay where they are until
 * the net is freed; the two pointer arrays are copied. `gradients` is NULL without a backward pass.
 * The device must outlive the net. */
int mn_net_prepare(struct mn_net *net, struct mn_device *device, float *const *weights,
                   float *const *gradients, struct mn_error *err);

/* Takes a prepared net off its device, and puts it back. What its layers carry from one pass to the
 * next is lost. */
void mn_net_unload(struct mn_net *net);
int mn_net_load(struct mn_net *net, struct mn_error *err);

/* Gives the system back the pages of large gradients, whose values are lost. The next pass takes
 * them again. */
void mn_net_release_gradients(struct mn_net *net);

/* Before mn_net_prepare, and only for a device whose back end `encodes`: the gradient of parameter
 * i goes to encoded[i] instead, unless that is NULL. */
void mn_net_encode_gradients(struct mn_net *net, struct mn_encoding encoding, void *const *encoded);

/* A hint that this batch will be wanted soon. */
void mn_net_prefetch(struct mn_net *net, uint64_t batch);

struct mn_pass {
    /* Fixes the records read and every random draw. */
    uint64_t batch;
    /* Add to the gradients of the previous pass (a statistic becomes `keep * old + new`) instead
     * of overwriting them. The weights are then the same as in that pass. */
    bool accumulate;
    bool is_partial, same_weights; /* hints; see struct mn_step */
    /* Optional. Called on the calling thread, once for every parameter, as soon as its gradient is
     * complete in the host array and this pass will not read its weights again: the callee may
     * have them overwritten. The array of a parameter with no gradient is never written. */
    void (*on_gradient)(void *context, size_t param);
    void *context;
    double *op_seconds;     /* optional; see struct mn_step, and mn_net_program */
    double *launch_seconds; /* likewise */
    size_t done_ops;        /* what mn_net_run_early has just returned for this batch, or 0 */
};

/* Runs forward, and backward if that was planned. `*loss` is the weighted sum of the losses. */
int mn_net_run(struct mn_net *net, const struct mn_pass *pass, float *loss, struct mn_error *err);

/* Begins the forward pass while weights are still coming. `await` is called once for each
 * parameter, before its arrays are first used, and returns false to stop. Returns how many ops were
 * done: none on a GPU, for a net that has state or tables, and after a failure, which the pass will
 * meet too. */
size_t mn_net_run_early(struct mn_net *net, uint64_t batch,
                        bool (*await)(void *context, size_t param), void *context);

/* How long all its passes have waited for their batches. */
int64_t mn_net_data_wait_us(const struct mn_net *net);

struct mn_blob_info {
    const char *name;
    struct mn_shape shape;
    bool is_output; /* no layer reads it */
};

/* Each name once, in net order, as the last layer that writes it leaves it. */
size_t mn_net_blob_count(const struct mn_net *net);
const struct mn_blob_info *mn_net_blob(const struct mn_net *net, size_t blob);

/* Copies an output or a kept blob of the last pass, in Caffe's layout. */
int mn_net_read_blob(struct mn_net *net, size_t blob, float *values, struct mn_error *err);

/* The shape of a top of an Input layer, or NULL if there is none of that name. */
const struct mn_shape *mn_net_input_shape(const struct mn_net *net, const char *name);

/* Later passes read that blob from `values`, which is borrowed. Until then it is zeros. */
void mn_net_set_input(struct mn_net *net, const char *name, const float *values);

/* The shapes of a layer's tops. Layers are numbered as the parameter table's owners. */
const struct mn_shape *mn_net_top_shapes(const struct mn_net *net, size_t layer);

/* The layer whose ops do some or all of this one's work, or else `layer`. */
size_t mn_net_fused_into(const struct mn_net *net, size_t layer);

/* What the back end runs, and its loaded form; see kernels/backend.h. */
const struct mn_program *mn_net_program(const struct mn_net *net);
struct mn_executable *mn_net_executable(const struct mn_net *net);

/* An Embed layer whose weights are a table, in the latest pass. */
struct mn_lookup {
    size_t param;
    size_t count;
    const uint64_t *ids;
    float *rows;            /* [count, width] */
    const float *gradients; /* likewise; NULL if the pass finds none */
};

size_t mn_net_lookup_count(const struct mn_net *net);
struct mn_lookup mn_net_lookup(const struct mn_net *net, size_t index);

/* Fills in the rows of all the net's lookups. */
typedef int mn_row_fetcher(void *context, const struct mn_net *net, struct mn_error *err);

/* A net that has lookups needs this before its first pass. */
void mn_net_fetch_rows_with(struct mn_net *net, mn_row_fetcher *fetch, void *context);

/* The inside of a net, shared by the files that plan and run it. */
#pragma once

#include "worker/engine/caffe/name_index.h"
#include "worker/engine/data/feed.h"
#include "worker/engine/net/filler.h"
#include "worker/engine/net/layer.h"
#include "worker/engine/net/net.h"
#include "worker/engine/net/passes.h"

/* What the planner knows of a parameter, beyond its struct mn_param. */
struct mn_param_origin {
    bool has_lr_mult, has_decay_mult;
    struct mn_filler filler;
    const Caffe__BlobProto *values; /* from the net's file; they replace the filler */
};

/* The first three arrays have one entry for each parameter. */
struct mn_params {
    struct mn_param *items;
    struct mn_param_origin *origins;
    struct mn_param_buffers *buffers;
    struct mn_param_owner *owners; /* one for each layer */
    struct mn_param_table table;
    struct mn_name_index shared_names;
};

/* A data layer. Its tops are the step's inputs from `first_input` on, and the crops follow them.
 */
struct mn_source {
    struct mn_feed *feed;
    size_t layer, top_count, first_input;
};

struct mn_named_input {
    const char *name;
    struct mn_shape shape;
    size_t input;
};

struct mn_blob {
    struct mn_blob_info info;
    struct mn_tensor tensor;
    uint32_t copy; /* the output buffer that it can be read from, or 0 */
};

struct mn_net {
    const struct mn_net_spec *spec;
    const Caffe__NetParameter *description;
    struct mn_net_config config; /* its arrays are valid only during planning */
    struct mn_graph graph;
    struct mn_params params;
    const char **layer_names;
    struct mn_shape **top_shapes;
    struct mn_blob *blobs;
    size_t blob_count;
    struct mn_name_index blob_names;
    struct mn_name_index flattened; /* the last Flatten layer that reads each name */
    struct mn_source *sources;
    size_t source_count;
    struct mn_sink *sinks;
    struct mn_lookups *lookups; /* NULL without tables */
    struct mn_named_input *named_inputs;
    size_t named_input_count;
    size_t batch_size;
    struct mn_tensor loss;
    bool has_loss;
    const char *blocking_flatten;
    const void **inputs;     /* of the next step */
    uint64_t upcoming_batch; /* the latest hint, if `has_upcoming` */
    bool has_upcoming;
    int lookahead_pause; /* passes for which the feeds are not asked for it early */
    int64_t data_wait_us;

    struct mn_device *device;
    struct mn_executable *executable;
    char *host_memory; /* the outputs, then zeros for the inputs that nobody sets */
    size_t host_bytes;
};

/* Checks a planned layer's `param` and `blobs` fields against the blobs that it declared. */
int mn_params_check_layer(const struct mn_layer *layer, struct mn_error *err);
void mn_params_clear(struct mn_params *params);

/* Detaches a planned layer's top if Caffe would lose its gradient in a later Flatten. */
void mn_find_flattened(struct mn_net *net); /* before the first layer */
void mn_block_gradient_as_caffe(struct mn_layer *layer);

/* Points the step's inputs at a batch of each feed. */
int mn_sources_take(struct mn_net *net, uint64_t batch, struct mn_error *err);

/* Appends the last pass to the file of each HDF5Output layer. */
int mn_sinks_write(struct mn_net *net, struct mn_error *err);
void mn_sinks_free(struct mn_sink *sinks);

/* Plans the index net of `net`: the marked layers, and a copy of the bottom of each lookup. */
int mn_net_plan_indexes(const struct mn_net *net, const struct mn_net_config *config,
                        const bool *is_needed, struct mn_net **out, struct mn_error *err);
bool mn_lookups_include(const struct mn_net *net, size_t layer);
void mn_lookups_keep_indexes(const struct mn_net *net, struct mn_net *index_net, size_t layer,
                             struct mn_tensor indexes);
struct mn_param_buffers mn_lookups_buffers(const struct mn_net *net, size_t index);

/* These do nothing for a net without lookups. */
int mn_lookups_plan(struct mn_net *net, struct mn_error *err);
int mn_lookups_prepare(struct mn_net *net, struct mn_device *device, struct mn_error *err);
int mn_lookups_fetch(struct mn_net *net, uint64_t batch, struct mn_error *err);
struct mn_net *mn_lookups_index_net(const struct mn_net *net);
void mn_lookups_free(struct mn_lookups *lookups);

static inline int mn_net_blame(const struct mn_net *net, size_t layer, struct mn_error *err) {
    mn_net_spec_blame(net->spec, net->description->layer[layer], err);
    return err->code != MN_OK ? err->code : MN_EINVAL;
}

/* What a layer is: one function that checks its bottoms, declares its parameters and describes its
 * forward pass with the terms and operators below. The backward pass is derived from that. A layer
 * never writes to a bottom, even "in place", and a top may be a view of a bottom. */
#pragma once

#include "worker/engine/caffe/net_spec.h"
#include "worker/engine/net/operators.h"
#include "worker/engine/net/term.h"

struct mn_layer {
    const Caffe__LayerParameter *spec;
    const struct mn_net_spec *net_spec;
    const struct mn_net_config *config;
    struct mn_graph *graph;
    /* What the net's layers have declared so far, through the calls below. */
    struct mn_params *params;
    struct mn_sources *sources;
    struct mn_sink **sinks;
    struct mn_lookups *lookups;
    bool is_training;
    uint64_t key; /* for random draws; split it with mn_random_key */
    size_t bottom_count, top_count;
    const struct mn_tensor *bottoms;
    struct mn_tensor *tops; /* for the layer to set */
};

enum { MN_ANY_NUMBER = INT32_MAX };

struct mn_count_range {
    size_t min, max;
};

/* The net adds the file, line and layer to an error. */
typedef int mn_planner(struct mn_layer *layer, struct mn_error *err);

struct mn_layer_type {
    const char *name;
    struct mn_count_range bottoms, tops;
    bool is_loss; /* its first top has weight 1 by default, and need not be named */
    mn_planner *plan;
};

/* A layer's settings, or the defaults if the file has none: MN_OR_DEFAULT(layer->spec->lrn_param,
 * CAFFE__LRNPARAMETER__INIT). Valid in the enclosing block. */
/* NOLINTBEGIN(bugprone-macro-parentheses): an initializer takes none */
#define MN_OR_DEFAULT(settings, initializer)                                                       \
    ((settings) ? (settings) : &(__typeof__(*(settings)))initializer)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Declares the layer's next blob. Without a filler, its values start as `fallback`. */
int mn_layer_param(struct mn_layer *layer, struct mn_shape shape,
                   const Caffe__FillerParameter *filler, float fallback, struct mn_tensor *out,
                   struct mn_error *err);

/* Declares a next blob that no gradient changes, and that starts as zeros. */
int mn_layer_statistic(struct mn_layer *layer, struct mn_shape shape, struct mn_tensor *out,
                       struct mn_error *err);

/* Has each training pass turn such a blob into keep * blob + term. */
void mn_layer_update_statistic(struct mn_layer *layer, struct mn_tensor statistic, float keep,
                               struct mn_term *term);

/* For an Embed layer that has declared its weights: whether they are a table, and if so, the rows
 * that its bottom names, as [indexes, width]. */
bool mn_layer_has_table(const struct mn_layer *layer);
struct mn_tensor mn_layer_look_up(struct mn_layer *layer, struct mn_shape shape);

/* Makes a value outside the range an error, which names the record if a feed read it. */
void mn_layer_check_indexes(struct mn_layer *layer, struct mn_tensor indexes,
                            struct mn_index_range range);

/* Sets the layer's tops to what its feed reads. */
int mn_layer_feed(struct mn_layer *layer, struct mn_error *err);

/* Has each pass append the layer's two bottoms to an HDF5 file, as "data" and "label". */
int mn_layer_sink(struct mn_layer *layer, const char *path, struct mn_error *err);

/* Sets a top to an array that the net's user supplies under the top's name. */
void mn_layer_input(struct mn_layer *layer, size_t top, struct mn_shape shape);

/* Adds the file, line and name of that layer to the error, and returns its code. */
static inline int mn_layer_blame(const struct mn_net_spec *spec, size_t layer,
                                 struct mn_error *err) {
    mn_net_spec_blame(spec, mn_net_spec_net(spec)->layer[layer], err);
    return err->code != MN_OK ? err->code : MN_EINVAL;
}

/* The files that a net names, for a job that is checked on one machine and runs on others. */
#pragma once

#include <stdbool.h>

#include "worker/engine/caffe/net_spec.h"

/* As they are written, or NULL: a layer's data, and a small file that travels with the net. */
const char *mn_layer_data_source(const Caffe__LayerParameter *layer);
const char *mn_layer_side_file(const Caffe__LayerParameter *layer);

/* Where a net's file is on this machine, if anywhere, or NULL for a URL. Free it. */
char *mn_net_file_path(const struct mn_net_spec *net, const char *written);

/* Whether all of them can be read here without a download, so that the net can be planned. */
bool mn_net_is_at_hand(const struct mn_net_spec *net);

/* What can be checked without them: the layers' types, and that every bottom is made. */
int mn_net_check_layers(const struct mn_net_spec *net, struct mn_error *err);

/* The same, and the form of the sources' URLs. */
int mn_net_check_outline(const struct mn_net_spec *net, struct mn_error *err);

/* For a task: fails if a path cannot be read, naming this host and what to do instead. */
int mn_net_check_reach(const struct mn_net_spec *net, struct mn_error *err);

/* Whether a data layer names a source, and both that and any mean are local files that exist. */
bool mn_layer_is_at_hand(const struct mn_net_spec *net, const Caffe__LayerParameter *layer);

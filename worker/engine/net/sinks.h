/* How blobs leave a net for a file. The file is made by the first pass, so planning harms none. */
#pragma once

#include "worker/engine/net/layer.h"

/* A list, with an item for each HDF5Output layer; NULL is the empty one. */
struct mn_sink;

/* Appends the last pass to each file. */
int mn_sinks_write(struct mn_sink *sinks, const struct mn_net_spec *spec,
                   const struct mn_graph *graph, struct mn_error *err);

/* Goes on with the files of another plan of the same net. */
void mn_sinks_take_over(struct mn_sink *sinks, struct mn_sink *earlier);
void mn_sinks_free(struct mn_sink *sinks);

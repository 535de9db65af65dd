/* Embed layers whose weights are a table that the net does not hold. Before each pass, the layers
 * that lead to their indexes run alone, and just those rows are fetched. */
#pragma once

#include "worker/engine/net/net.h"
#include "worker/engine/net/params.h"

/* Both are the net's, and outlive the result. */
struct mn_lookups *mn_lookups_new(const struct mn_params *params, const struct mn_graph *graph);
void mn_lookups_free(struct mn_lookups *lookups);

size_t mn_lookups_count(const struct mn_lookups *lookups);
struct mn_param_buffers mn_lookups_buffers(const struct mn_lookups *lookups, size_t index);
struct mn_lookup mn_lookups_get(const struct mn_lookups *lookups, size_t index);
bool mn_lookups_include(const struct mn_lookups *lookups, size_t layer);

/* Marks the layers that lead to the indexes. They make up the index net. */
int mn_lookups_find_index_layers(const struct mn_lookups *lookups, const struct mn_net_spec *spec,
                                 bool *is_needed, struct mn_error *err);

/* Has the index net keep a copy of that layer's bottom. */
void mn_lookups_keep_indexes(struct mn_lookups *lookups, size_t layer, struct mn_graph *index_graph,
                             struct mn_tensor indexes);

/* Makes room for a batch's rows, and points the step's inputs at it. */
int mn_lookups_prepare(struct mn_lookups *lookups, const void **inputs, struct mn_error *err);

/* Takes the ids from the index net's latest pass. */
void mn_lookups_read_indexes(struct mn_lookups *lookups, const struct mn_program *index_program);

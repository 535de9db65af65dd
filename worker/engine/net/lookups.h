/* Embed layers whose weights are a table that the net does not hold. Before each pass, the layers
 * that lead to their indexes run alone, and just those rows are fetched. */
#pragma once

#include "worker/engine/net/net.h"

/* One such layer, in the latest pass. */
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

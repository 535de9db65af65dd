/* How data enters a net: from feeds, and from arrays that the net's user supplies. */
#pragma once

#include "worker/engine/net/layer.h"

struct mn_sources *mn_sources_new(const struct mn_net_spec *spec);
void mn_sources_free(struct mn_sources *sources);

/* As the calls of net.h with these names. */
uint64_t mn_sources_record_count(const struct mn_sources *sources);
int mn_sources_record_key(struct mn_sources *sources, uint64_t position, char **key,
                          struct mn_error *err);
int mn_sources_check_data(struct mn_sources *sources, struct mn_error *err);
void mn_sources_prefetch(struct mn_sources *sources, uint64_t batch);

/* Points a step's inputs at a batch of each feed. */
int mn_sources_take(struct mn_sources *sources, uint64_t batch, const void **inputs,
                    struct mn_error *err);

/* A top of an Input layer. */
struct mn_named_input {
    const char *name;
    struct mn_shape shape;
    size_t input; /* among the step's */
};

/* NULL past the last. */
const struct mn_named_input *mn_sources_named_input(const struct mn_sources *sources, size_t index);

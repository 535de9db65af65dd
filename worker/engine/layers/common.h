/* Small pieces that several layers are built from. */
#pragma once

#include "worker/engine/layers/layers.h"

/* Defines the type of a layer with one bottom and one top, planned by plan_<id>. */
#define MN_ONE_TO_ONE_LAYER(id, type_name)                                                         \
    const struct mn_layer_type mn_##id##_layer = {                                                 \
        .name = (type_name), .bottoms = {1, 1}, .tops = {1, 1}, .plan = plan_##id}

/* Fails unless that bottom has from `least` to `most` axes. */
int mn_layer_expect_rank(const struct mn_layer *layer, size_t bottom, int least, int most,
                         struct mn_error *err);

/* Fails unless that bottom has this shape; `meaning` says what its axes are. */
int mn_layer_expect_shape(const struct mn_layer *layer, size_t bottom, struct mn_shape shape,
                          const char *meaning, struct mn_error *err);

/* Adds an axis to a top's shape, unless that would be too many. */
int mn_append_axis(struct mn_shape *shape, int64_t size, struct mn_error *err);

/* x as a matrix: the axes before `axis` make its rows, and the rest its columns. */
struct mn_tensor mn_as_rows(struct mn_graph *graph, struct mn_tensor x, int axis);

/* log(1 + exp(x)), without overflow. Its derivative is wrong at 0, so give it a slope. */
struct mn_term *mn_softplus(struct mn_term *x);

/* Small pieces that several layers are built from. */
#pragma once

#include "worker/engine/layers/layers.h"

/* Turns an axis that may count from the end into one of the shape's. */
int mn_find_axis(const struct mn_shape *shape, int64_t axis, int *out, struct mn_error *err);

int mn_read_blob_shape(const Caffe__BlobShape *spec, struct mn_shape *out, struct mn_error *err);

/* Fails unless every bottom has the shape of the first. */
int mn_layer_expect_equal_bottoms(const struct mn_layer *layer, struct mn_error *err);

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

/* Caffe's pooling. `indexes` is absent unless the method picks elements. Stochastic pooling draws
 * from `key`. */
int mn_layer_pool(struct mn_layer *layer, struct mn_tensor x,
                  const Caffe__PoolingParameter *settings, uint64_t key, struct mn_picked *out,
                  struct mn_error *err);

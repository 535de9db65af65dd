/* The shapes of a data layer's tops when its data is not at hand: from the layer's own settings,
 * and from what the user says. */
#pragma once

#include "lib/base/error.h"
#include "lib/base/shape.h"
#include "proto/caffe.pb-c.h"

struct mn_record_shape {
    const char *blob;
    struct mn_shape shape; /* of one record, before any crop */
};

struct mn_record_shapes {
    const struct mn_record_shape *items;
    size_t count;
};

const struct mn_shape *mn_record_shapes_find(struct mn_record_shapes given, const char *blob);

/* The shape of a whole batch. An error says only what to give. */
int mn_stated_shape(const Caffe__LayerParameter *layer, size_t top, struct mn_record_shapes given,
                    struct mn_shape *shape, struct mn_error *err);

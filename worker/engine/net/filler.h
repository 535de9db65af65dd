/* Caffe's fillers, reduced to the distribution that each draws from. */
#pragma once

#include "lib/base/error.h"
#include "lib/base/shape.h"
#include "proto/caffe.pb-c.h"

enum mn_filler_kind {
    MN_FILL_CONSTANT, /* shift */
    MN_FILL_UNIFORM,  /* shift + scale * [0, 1) */
    MN_FILL_GAUSSIAN, /* shift + scale * N(0, 1), kept with probability `density` */
    MN_FILL_UNIT_ROWS,
    MN_FILL_BILINEAR,
};

struct mn_filler {
    enum mn_filler_kind kind;
    float shift, scale, density;
};

/* `spec` NULL gives the constant `fallback`. */
int mn_filler_resolve(const Caffe__FillerParameter *spec, float fallback,
                      const struct mn_shape *shape, struct mn_filler *out, struct mn_error *err);

void mn_filler_fill(const struct mn_filler *filler, const struct mn_shape *shape, uint64_t key,
                    float *values);

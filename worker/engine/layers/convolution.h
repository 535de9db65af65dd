/* The geometry in a convolution_param, for the layers that take one. */
#pragma once

#include "worker/engine/layers/common.h"

/* Ops see a blob as [samples, channels, 2 or 3 spatial axes]: the axes before the channel axis are
 * merged, and spatial axes of size 1 are put first where the blob has fewer than two. */
struct mn_convolution_geometry {
    int axis, spatial_rank; /* the blob's own */
    struct mn_stencil stencil;
    struct mn_shape input; /* as ops see it */
};

int mn_read_convolution_geometry(const Caffe__ConvolutionParameter *settings,
                                 const struct mn_shape *bottom, struct mn_convolution_geometry *out,
                                 struct mn_error *err);

/* The result of sliding the stencil over the input, as ops see it. */
int mn_convolved_shape(const struct mn_convolution_geometry *geometry, int64_t channels,
                       struct mn_shape *out, struct mn_error *err);

/* Turns a result's shape back into a top's. */
struct mn_shape mn_convolution_top_shape(const struct mn_convolution_geometry *geometry,
                                         const struct mn_shape *bottom,
                                         const struct mn_shape *result);

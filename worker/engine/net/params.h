/* A net's parameters, which its layers declare and may share (see layer.h). */
#pragma once

#include "worker/engine/caffe/param.h"
#include "worker/engine/net/layer.h"
#include "worker/engine/net/passes.h"

struct mn_params *mn_params_new(const Caffe__NetParameter *description);
void mn_params_free(struct mn_params *params);

const struct mn_param_table *mn_params_table(const struct mn_params *params);
struct mn_param_buffers mn_params_buffers(const struct mn_params *params, size_t param);

/* Checks a planned layer's `param` and `blobs` fields against the blobs that it declared. */
int mn_params_check_layer(const struct mn_layer *layer, struct mn_error *err);

/* As mn_net_fill. */
void mn_params_fill(const struct mn_params *params, uint64_t seed, float *const *values);

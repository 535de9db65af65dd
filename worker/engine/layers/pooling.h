/* Caffe's pooling, for the layers that are built from it. */
#pragma once

#include "worker/engine/net/layer.h"

/* `indexes` is absent unless the method picks elements. Stochastic pooling draws from `key`. */
int mn_plan_pooling(struct mn_layer *layer, struct mn_tensor x,
                    const Caffe__PoolingParameter *settings, uint64_t key, struct mn_picked *out,
                    struct mn_error *err);

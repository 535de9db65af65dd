/* The layer types. To add one, define its struct mn_layer_type and name it here. */
#pragma once

#include "worker/net/layer.h"

/* clang-format off */
#define MN_LAYER_TYPES(F) \
    F(accuracy) \
    F(batch_norm) \
    F(concat) \
    F(convolution) \
    F(dropout) \
    F(dummy_data) \
    F(eltwise) \
    F(inner_product) \
    F(input) \
    F(lrn) \
    F(pooling) \
    F(relu) \
    F(scale) \
    F(softmax) \
    F(softmax_with_loss) \
    F(split)
/* clang-format on */

#define MN_DECLARE_LAYER_TYPE(name) extern const struct mn_layer_type mn_##name##_layer;
MN_LAYER_TYPES(MN_DECLARE_LAYER_TYPE)
#undef MN_DECLARE_LAYER_TYPE

/* An unknown or unsupported name fails with a suggestion. */
int mn_find_layer_type(const char *name, const struct mn_layer_type **out, struct mn_error *err);

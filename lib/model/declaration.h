/* Judges what a task declares, by itself and against what another has declared. */
#pragma once

#include "client/monsoon.h"
#include "lib/model/row_format.h"

enum {
    MN_MAX_TENSORS = 65536,
    MN_MAX_DIMENSIONS = 32,
    MN_MAX_GROUPS = 32768, /* a step with so many, and every tensor skipped, still fits a frame */
    MN_MAX_CUT_PERIODS = 16,
};

int mn_declaration_check(const Mn__Model *model, struct mn_error *err);

/* Fails, naming the first difference, unless the two are the same. */
int mn_declaration_compare(const Mn__Model *a, const Mn__Model *b, struct mn_error *err);

static inline uint32_t mn_tensor_method(const Mn__Model *model, const Mn__Tensor *tensor) {
    return tensor->has_method ? tensor->method : model->method;
}

/* AdaGrad, RMSProp and Adam bound their own steps. */
static inline bool mn_method_needs_spike_limit(uint32_t method) {
    return method == MONSOON_CAFFE_SGD || method == MONSOON_CAFFE_NESTEROV ||
           method == MONSOON_CAFFE_ADADELTA || method == MONSOON_SGD ||
           method == MONSOON_MOMENTUM_SGD;
}

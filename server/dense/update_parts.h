/* What update.c shares with the two families of optimizers. */
#pragma once

#include "client/monsoon.h"
#include "server/dense/update.h"

/* One piece of a learned tensor, and what the recipe has decided for it. */
struct mn_piece_update {
    const struct mn_job_rules *rules;
    const Mn__Step *step;
    const Mn__Tensor *tensor;
    uint32_t method;
    size_t count;
    const float *gradient;
    float *weights;
    float *state; /* the first of the optimizer's shared arrays, if it has any */
    size_t state_stride;
    float *own; /* the pushing worker's momentum, or NULL without the recipe */
    uint64_t version;
    double rate_scale;
    float gradient_scale;
};

/* What the recipe must know of an optimizer's numbers. */
struct mn_pace {
    double rate, momentum;
};

struct mn_pace mn_caffe_pace(const struct mn_piece_update *piece);
void mn_update_as_caffe(const struct mn_piece_update *piece);

struct mn_pace mn_torch_pace(const struct mn_piece_update *piece);
void mn_update_as_torch(const struct mn_piece_update *piece);

/* Whether the method's last array of state counts updates. A piece's first value there has the
 * count, and the rest are left alone. */
static inline bool mn_method_counts_updates(uint32_t method) {
    return method == MONSOON_ADAGRAD || method == MONSOON_ADAM || method == MONSOON_AMSGRAD;
}

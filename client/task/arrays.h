/* A task's copy of the model: weights, gradients, and optimizer state while that is needed. */
#pragma once

#include "lib/model/layout.h"
#include "lib/transport/region.h"

struct mn_arrays {
    const struct mn_layout *layout;
    struct mn_region *region; /* the weights, and the gradients as they travel */
    float *gradients;         /* the region's own, unless there is a codec */
    float *residuals;         /* what int8 has lost so far */
    float *state;             /* NULL, or each of the optimizer's planes in turn */
};

/* `*arrays` starts zeroed, and is to be released even if this fails. */
int mn_arrays_init(struct mn_arrays *arrays, const struct mn_layout *layout, struct mn_error *err);
void mn_arrays_release(struct mn_arrays *arrays);

/* The flat range of a plane (see Pull in transfer.proto). Makes the state on first use; NULL if
 * there is no memory for it. */
float *mn_arrays_plane(struct mn_arrays *arrays, uint32_t plane, struct mn_error *err);
void mn_arrays_drop_state(struct mn_arrays *arrays);

void *mn_arrays_encoded_gradient(const struct mn_arrays *arrays, size_t tensor);
void mn_arrays_encode(struct mn_arrays *arrays, size_t tensor, bool carry_residual);

/* Of all learned tensors' gradients together. */
double mn_arrays_gradient_norm(const struct mn_arrays *arrays);

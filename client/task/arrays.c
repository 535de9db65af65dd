#include "client/task/arrays.h"

#include <math.h>

#include "client/monsoon.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "lib/model/held_weights.h"

static size_t plane_bytes(const struct mn_arrays *arrays) {
    return arrays->layout->count * sizeof(float);
}

static size_t state_bytes(const struct mn_arrays *arrays) {
    return monsoon_state_count(arrays->layout->model->method) * plane_bytes(arrays);
}

int mn_arrays_init(struct mn_arrays *arrays, const struct mn_layout *layout, struct mn_error *err) {
    arrays->layout = layout;
    MN_TRY(mn_region_new(mn_region_values(layout), &arrays->region, err));
    if (layout->model->has_own_data) mn_held_weights_watch(arrays->region, layout);
    arrays->gradients = arrays->region->gradients;
    if (layout->model->codec == MONSOON_F32) return MN_OK;
    /* The residuals' pages are never touched unless they are needed. */
    arrays->gradients = mn_pages_new(plane_bytes(arrays), "gradients", err);
    arrays->residuals = mn_pages_new(plane_bytes(arrays), "gradients", err);
    return arrays->gradients && arrays->residuals ? MN_OK : MN_ENOMEM;
}

void mn_arrays_release(struct mn_arrays *arrays) {
    if (!arrays->region) return;
    mn_arrays_drop_state(arrays);
    if (arrays->gradients != arrays->region->gradients)
        mn_pages_free(arrays->gradients, plane_bytes(arrays));
    mn_pages_free(arrays->residuals, plane_bytes(arrays));
    mn_region_free(arrays->region);
    *arrays = (struct mn_arrays){0};
}

float *mn_arrays_plane(struct mn_arrays *arrays, uint32_t plane, struct mn_error *err) {
    if (plane == 0) return arrays->region->weights;
    if (!arrays->state) arrays->state = mn_pages_new(state_bytes(arrays), "optimizer state", err);
    return arrays->state ? arrays->state + (plane - 1) * arrays->layout->count : NULL;
}

void mn_arrays_drop_state(struct mn_arrays *arrays) {
    mn_pages_free(arrays->state, state_bytes(arrays));
    arrays->state = NULL;
}

void *mn_arrays_encoded_gradient(const struct mn_arrays *arrays, size_t tensor) {
    return (char *)arrays->region->gradients + arrays->layout->encoded_offsets[tensor];
}

void mn_arrays_encode(struct mn_arrays *arrays, size_t tensor, bool carry_residual) {
    const struct mn_layout *layout = arrays->layout;
    if (layout->model->codec == MONSOON_F32) return;
    enum mn_codec codec = mn_layout_codec(layout, tensor);
    size_t offset = layout->offsets[tensor];
    mn_codec_encode(codec, layout->model->tensors[tensor]->count, arrays->gradients + offset,
                    carry_residual && codec == MN_CODEC_INT8 ? arrays->residuals + offset : NULL,
                    mn_arrays_encoded_gradient(arrays, tensor));
}

double mn_arrays_gradient_norm(const struct mn_arrays *arrays) {
    const Mn__Model *model = arrays->layout->model;
    double sum = 0;
    for (size_t i = 0; i < model->n_tensors; i++)
        if (model->tensors[i]->rule == MONSOON_LEARNED)
            sum += mn_squared_norm(model->tensors[i]->count,
                                   arrays->gradients + arrays->layout->offsets[i]);
    return sqrt(sum);
}

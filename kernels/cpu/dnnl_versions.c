#include "kernels/cpu/dnnl_versions.h"

#include <stdlib.h>

#include "lib/base/memory.h"

/* The arguments that end each of the three convolution calls. */
#define GEOMETRY(p) (p)->strides, (p)->dilations, (p)->padding, (p)->padding

#if DNNL_VERSION_MAJOR >= 3

mn_dnnl_layout mn_dnnl_layout_new(const struct mn_shape *shape, dnnl_format_tag_t tag) {
    dnnl_dims_t dims = {0};
    for (int axis = 0; axis < shape->rank; axis++) dims[axis] = shape->dims[axis];
    dnnl_memory_desc_t layout = NULL;
    dnnl_memory_desc_create_with_tag(&layout, shape->rank, dims, dnnl_f32, tag);
    return layout;
}

void mn_dnnl_layout_free(mn_dnnl_layout layout) {
    if (layout) dnnl_memory_desc_destroy((dnnl_memory_desc_t)layout);
}

dnnl_status_t mn_dnnl_describe(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                               enum mn_op_kind kind, const struct mn_dnnl_problem *problem,
                               const_dnnl_primitive_desc_t forward,
                               const_dnnl_primitive_attr_t attr) {
    const struct mn_dnnl_problem *p = problem;
    if (kind == MN_OP_CONVOLUTION)
        return dnnl_convolution_forward_primitive_desc_create(out, engine, dnnl_forward_training,
                                                              dnnl_convolution_direct, p->x, p->w,
                                                              p->bias, p->y, GEOMETRY(p), attr);
    if (kind == MN_OP_CONVOLUTION_DATA_GRADIENT)
        return dnnl_convolution_backward_data_primitive_desc_create(
            out, engine, dnnl_convolution_direct, p->x, p->w, p->y, GEOMETRY(p), forward, attr);
    return dnnl_convolution_backward_weights_primitive_desc_create(
        out, engine, dnnl_convolution_direct, p->x, p->w, p->bias, p->y, GEOMETRY(p), forward,
        attr);
}

dnnl_status_t mn_dnnl_append_relu(dnnl_post_ops_t post_ops) {
    return dnnl_post_ops_append_eltwise(post_ops, dnnl_eltwise_relu, 0, 0);
}

#else

mn_dnnl_layout mn_dnnl_layout_new(const struct mn_shape *shape, dnnl_format_tag_t tag) {
    dnnl_dims_t dims = {0};
    for (int axis = 0; axis < shape->rank; axis++) dims[axis] = shape->dims[axis];
    dnnl_memory_desc_t *layout = mn_alloc(1, sizeof *layout);
    if (dnnl_memory_desc_init_by_tag(layout, shape->rank, dims, dnnl_f32, tag) == dnnl_success)
        return layout;
    free(layout);
    return NULL;
}

void mn_dnnl_layout_free(mn_dnnl_layout layout) {
    free((void *)layout);
}

dnnl_status_t mn_dnnl_describe(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                               enum mn_op_kind kind, const struct mn_dnnl_problem *problem,
                               const_dnnl_primitive_desc_t forward,
                               const_dnnl_primitive_attr_t attr) {
    const struct mn_dnnl_problem *p = problem;
    dnnl_convolution_desc_t operation;
    dnnl_status_t status;
    if (kind == MN_OP_CONVOLUTION)
        status = dnnl_dilated_convolution_forward_desc_init(&operation, dnnl_forward_training,
                                                            dnnl_convolution_direct, p->x, p->w,
                                                            p->bias, p->y, GEOMETRY(p));
    else if (kind == MN_OP_CONVOLUTION_DATA_GRADIENT)
        status = dnnl_dilated_convolution_backward_data_desc_init(
            &operation, dnnl_convolution_direct, p->x, p->w, p->y, GEOMETRY(p));
    else
        status = dnnl_dilated_convolution_backward_weights_desc_init(
            &operation, dnnl_convolution_direct, p->x, p->w, p->bias, p->y, GEOMETRY(p));
    if (status != dnnl_success) return status;
    return dnnl_primitive_desc_create(out, &operation, attr, engine, forward);
}

dnnl_status_t mn_dnnl_append_relu(dnnl_post_ops_t post_ops) {
    return dnnl_post_ops_append_eltwise(post_ops, 1, dnnl_eltwise_relu, 0, 0);
}

#endif

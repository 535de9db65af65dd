/* One interface to oneDNN 2 and 3. Memory descriptors are structs in the first and handles in the
 * second, and 3 makes in one call what takes 2 an operation descriptor as well. */
#pragma once

#include <dnnl.h>

#include "kernels/op.h"

#if DNNL_VERSION_MAJOR >= 3
typedef const_dnnl_memory_desc_t mn_dnnl_layout;
#else
typedef const dnnl_memory_desc_t *mn_dnnl_layout;
#endif

/* NULL on failure, which the calls that take it then report. */
mn_dnnl_layout mn_dnnl_layout_new(const struct mn_shape *shape, dnnl_format_tag_t tag);
void mn_dnnl_layout_free(mn_dnnl_layout layout);

/* In oneDNN's terms: its dilations count the gaps. `bias` may be NULL. */
struct mn_dnnl_problem {
    mn_dnnl_layout x, w, bias, y;
    dnnl_dims_t strides, dilations, padding;
};

dnnl_status_t mn_dnnl_describe(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                               enum mn_op_kind kind, const struct mn_dnnl_problem *problem,
                               const_dnnl_primitive_desc_t forward,
                               const_dnnl_primitive_attr_t attr);

dnnl_status_t mn_dnnl_append_relu(dnnl_post_ops_t post_ops);

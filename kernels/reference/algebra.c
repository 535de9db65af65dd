/* Maps, sums and matrix products. */
#include "kernels/reference/reference.h"

static float element(const struct mn_call *call, int64_t index) {
    const struct mn_op *op = call->op;
    int64_t positions[MN_ROLE_COUNT] = {0};
    for (int i = 0; i < op->input_count; i++)
        positions[i] = mn_tensor_locate(&op->in[i], index) + (call->in[i] ? 0 : op->in[i].offset);
    return mn_evaluate_element(&op->expression, call->in, positions, call->batch);
}

void mn_reference_map(const struct mn_call *call) {
    const struct mn_tensor *y = &call->op->out[MN_Y];
    int64_t count = (int64_t)mn_shape_count(&y->shape);
    for (int64_t i = 0; i < count; i++) call->out[MN_Y][mn_tensor_locate(y, i)] = element(call, i);
}

void mn_reference_sum(const struct mn_call *call) {
    /* Two views of the element numbers: one walks the axes kept, the other those summed over. */
    const struct mn_tensor *y = &call->op->out[MN_Y];
    struct mn_tensor kept = mn_tensor_row_major(&y->shape), summed = kept;
    for (int axis = 0; axis < y->shape.rank; axis++)
        (y->strides[axis] ? &summed : &kept)->shape.dims[axis] = 1;
    int64_t kept_count = (int64_t)mn_shape_count(&kept.shape);
    int64_t summed_count = (int64_t)mn_shape_count(&summed.shape);
    for (int64_t i = 0; i < kept_count; i++) {
        int64_t first = mn_tensor_locate(&kept, i);
        float *out = call->out[MN_Y] + mn_tensor_locate(y, first);
        double total = call->op->accumulate ? *out : 0;
        for (int64_t j = 0; j < summed_count; j++)
            total += element(call, first + mn_tensor_locate(&summed, j));
        *out = (float)total;
    }
}

void mn_reference_gemm(const struct mn_call *call) {
    const struct mn_op *op = call->op;
    const struct mn_tensor *x = &op->in[MN_X], *w = &op->in[MN_W], *y = &op->out[MN_Y];
    for (int64_t m = 0; m < y->shape.dims[0]; m++)
        for (int64_t n = 0; n < y->shape.dims[1]; n++) {
            float *out = call->out[MN_Y] + m * y->strides[0] + n;
            double total = op->accumulate ? *out : call->in[MN_BIAS] ? call->in[MN_BIAS][n] : 0;
            for (int64_t k = 0; k < x->shape.dims[1]; k++)
                total += (double)call->in[MN_X][m * x->strides[0] + k * x->strides[1]] *
                         call->in[MN_W][k * w->strides[0] + n * w->strides[1]];
            *out = op->relu && total < 0 ? 0 : (float)total;
        }
}

/* The operations that every net is made of. kernels/reference defines their exact results.
 *
 * An op overwrites the whole of each output unless it says "+=" and `accumulate` is set. Outputs
 * overlap no input, except where stated. Operands in [brackets] may be absent. "Dense" operands
 * have the stated layout and no gaps; any operand may start at any element, so check the offset
 * before relying on alignment. */
#pragma once

#include "kernels/expression.h"
#include "kernels/tensor.h"

/* Indexes into an op's `in` and `out`. The outputs of a gradient op are the gradients of the
 * operands so named: out[MN_X] is dx. */
enum mn_role {
    MN_X,
    MN_W,
    MN_BIAS,
    MN_RESIDUAL,
    MN_Y,
    MN_DY,
    MN_INDEX, /* whole numbers, held as floats */
    MN_MEAN,
    MN_VARIANCE,
    MN_ROLE_COUNT,
};

enum mn_op_kind {
    /* Y = expression(in[0], ..., in[input_count - 1]); copies, transpositions and fills too. All
     * operands have Y's shape, with stride 0 where they are broadcast. The planner has merged what
     * axes it could and put the fastest last; the rank is at least 1. An input may be the very same
     * view as Y. */
    MN_OP_MAP,
    /* Y += sum of the expression. As MN_OP_MAP, but Y has stride 0 on the axes summed over. The
     * order of addition is the back end's, and is the same in every run. */
    MN_OP_SUM,

    /* Y[m,n] += X[m,k] W[k,n] + [BIAS[n]], then `relu`. X and W each have stride 1 on one axis, and
     * at least that axis's size on the other; Y has stride 1 on its last. This holds for axes of
     * size 1 too. `accumulate` comes with neither bias nor `relu`. */
    MN_OP_GEMM,

    /* Y[n,o,spatial] = X[n,c,spatial] * W[o,c/groups,kernel] + [BIAS[o]], then `relu`, over
     * `stencil`. Rank 4 or 5. X and Y are dense channels-last; W is dense row-major, as in Caffe.
     */
    MN_OP_CONVOLUTION,
    MN_OP_CONVOLUTION_DATA_GRADIENT,   /* DY, W -> X +=; also a deconvolution's forward pass */
    MN_OP_CONVOLUTION_WEIGHT_GRADIENT, /* X, DY -> W, [BIAS] */

    /* X -> Y, [INDEX], by `pooling` over `stencil`. Rank 4, all dense channels-last. Y's size is
     * given, so a patch may hang over the padding or miss the input altogether. INDEX is
     * row * width + column of the element chosen, or -1. */
    MN_OP_POOL,
    MN_OP_POOL_GRADIENT, /* DY, INDEX (unless averaging) -> X */

    /* Y = X (k + alpha / size * sum of X^2 over `size` neighbouring channels)^-beta, with `size`
     * odd. Dense [rows, channels]. */
    MN_OP_LRN,
    MN_OP_LRN_GRADIENT, /* X, Y, DY -> X */

    /* X[rows,channels], [W], [BIAS], [RESIDUAL] -> Y, MEAN[channels], VARIANCE[channels], dense.
     * Y = (X - MEAN) / sqrt(VARIANCE + epsilon) * W + BIAS + RESIDUAL, then `relu`. The statistics
     * are this batch's, and the variance is the biased one. */
    MN_OP_BATCH_NORM,
    /* X, DY, MEAN, VARIANCE, [W], Y (with `relu`) -> [X], [W], [BIAS], [RESIDUAL] */
    MN_OP_BATCH_NORM_GRADIENT,

    /* X[outer,classes,inner] -> Y, over the middle axis. Both are dense row-major. */
    MN_OP_SOFTMAX,

    /* X[outer,classes,inner] -> Y[outer,k,inner], INDEX[outer,k,inner]: the k largest in falling
     * order, the higher index first among equals. Dense row-major. */
    MN_OP_TOP_K,

    /* Y[i,:] = X[INDEX[i],:], dense. Indexes are truncated; one out of range gives zeros. */
    MN_OP_GATHER,
    /* DY, INDEX -> X[INDEX[i],:] += DY[i,:], in the order of i, skipping indexes out of range.
     * Without `accumulate`, X is zeroed first. */
    MN_OP_SCATTER,

    /* Reports a fault if an element of the dense INDEX[count] fails mn_index_is_valid. No op
     * depends on this for its safety, so the step may run on to its end. */
    MN_OP_CHECK,

    /* Cuts a batch of records: Y[n,c,h,w] = (X[n,c,r,s] - [MEAN[c,r,s]]) * image.scale, where
     * r = top + h and s = left + (mirror ? Y's width - 1 - w : w). X is dense row-major, of bytes
     * if image.is_bytes. MEAN has X's last three dims and any strides. INDEX[n,3] is int32: top,
     * left, mirror. Y is dense channels-last. */
    MN_OP_IMAGE,

    /* Parameter number `param` is finished: no later op reads its weights or touches its gradient,
     * which is in[MN_X], or absent if there is none. See mn_step. */
    MN_OP_GRADIENT_READY,

    MN_OP_KIND_COUNT,
};

enum { MN_MAX_SPATIAL_RANK = 3, MN_LARGEST_EXACT_INDEX = 1 << 24 };

/* How a kernel slides over its input, covering one patch for each output. Entry i is for axis 2 +
 * i. Pooling has no dilation and no groups. */
struct mn_stencil {
    int kernel[MN_MAX_SPATIAL_RANK], stride[MN_MAX_SPATIAL_RANK];
    int pad[MN_MAX_SPATIAL_RANK], dilation[MN_MAX_SPATIAL_RANK]; /* 1 is no dilation */
    int groups;
};

enum mn_pooling {
    MN_POOL_MAX,     /* the first of equals in row order; -FLT_MAX for an empty patch */
    MN_POOL_AVERAGE, /* divides by the patch clipped to the padded input; 0 if that is empty */
    /* The first element at which the patch's running sum reaches mn_draw(key, batch, position in
     * Y) times its total; 0 if none does. */
    MN_POOL_STOCHASTIC,
};

struct mn_lrn {
    int size;
    float alpha, beta, k;
};

struct mn_index_range {
    int64_t limit;
    bool has_ignored;
    float ignored;
    const char *noun; /* "label", for the message */
};

MN_ANY_DEVICE static inline bool mn_index_is_valid(const struct mn_index_range *range,
                                                   float value) {
    float whole = truncf(value);
    return (whole >= 0 && (double)whole < (double)range->limit) ||
           (range->has_ignored && whole == range->ignored);
}

struct mn_op {
    enum mn_op_kind kind;
    size_t layer; /* where it came from: an index into the program's layer_names */
    bool is_backward;
    bool accumulate, relu;
    struct mn_tensor in[MN_ROLE_COUNT], out[MN_ROLE_COUNT];
    union {
        struct {
            int input_count;
            struct mn_expression expression;
        };
        struct {
            struct mn_stencil stencil;
            enum mn_pooling pooling;
            uint64_t key;
        };
        struct mn_lrn lrn;
        float epsilon;
        struct mn_index_range range;
        struct {
            bool is_bytes;
            float scale;
        } image;
        size_t param;
    };
};

/* Inputs, then outputs, for `slot` below 2 * MN_ROLE_COUNT. */
static inline const struct mn_tensor *mn_operand(const struct mn_op *op, int slot) {
    return slot < MN_ROLE_COUNT ? &op->in[slot] : &op->out[slot - MN_ROLE_COUNT];
}

/* "convolution", "map", ... */
const char *mn_op_name(enum mn_op_kind kind);

/* For any of the three convolution ops, the shapes of the forward one. */
struct mn_convolution_shapes {
    const struct mn_shape *x, *w, *y;
};
struct mn_convolution_shapes mn_convolution_shapes(const struct mn_op *op);

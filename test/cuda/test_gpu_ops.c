/* Each op on the GPU against the reference loops, with awkward sizes, offsets and strides. The
 * argument, if any, is a pattern that picks tests. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/program.h"
#include "lib/base/memory.h"

#define EXACT 0
#define ROUNDING 2e-5
/* A few units in the last place of 10 and 7 bits. */
#define TF32_ROUNDING 2e-3
#define BF16_ROUNDING 1.6e-2

static struct mn_device *gpu; /* float32, and deterministic */

static struct mn_tensor shifted(struct mn_tensor view) {
    view.offset = roll(0, 1) ? 0 : roll(1, 5);
    return view;
}

static struct mn_tensor rows(struct mn_shape shape) {
    return shifted(mn_tensor_row_major(&shape));
}

static struct mn_tensor image(struct mn_shape shape) {
    return shifted(mn_tensor_channels_last(&shape));
}

static struct mn_tensor given(struct program *program, struct mn_tensor view) {
    return add_buffer(program, MN_BUFFER_INPUT, view);
}

static struct mn_tensor result(struct program *program, struct mn_tensor view) {
    return add_buffer(program, MN_BUFFER_OUTPUT, view);
}

/* Axes in any order, with gaps, and stride 0 on those in the mask. */
static struct mn_tensor scattered(struct mn_shape shape, int broadcast_mask) {
    struct mn_tensor view = {.shape = shape};
    int64_t stride = 1;
    for (int turn = 0, start = roll(0, shape.rank - 1); turn < shape.rank; turn++) {
        int axis = (start + shape.rank - turn) % shape.rank;
        if (broadcast_mask >> axis & 1) continue;
        view.strides[axis] = stride;
        stride = stride * shape.dims[axis] + roll(0, 1);
    }
    return shifted(view);
}

static struct mn_shape any_shape(int rank) {
    struct mn_shape shape = {.rank = rank};
    for (int axis = 0; axis < rank; axis++) shape.dims[axis] = roll(1, 2 + 60 / rank / rank);
    shape.dims[roll(0, rank - 1)] *= 7;
    return shape;
}

static void test_every_function(void **state) {
    (void)state;
    for (int function = MN_NEGATE; mn_argument_count(function) > 0; function++) {
        struct program *program = program_new();
        struct mn_tensor inputs[3];
        for (int i = 0; i < 3; i++) {
            inputs[i] = given(program, rows(SHAPE(1500)));
            float *values = values_of(program, ON_GPU, inputs[i]);
            values[0] = NAN, values[1] = 0, values[2] = 1.5f;
            for (int j = 3; j < 1500; j++) values[j] = copysignf(0.25f, values[j]) + values[j];
        }
        add_op(program,
               function_op(MN_OP_MAP, function, result(program, rows(SHAPE(1500))), inputs));
        char what[32];
        snprintf(what, sizeof what, "function %d", function);
        program_check(program, gpu, what, 1e-6);
    }
}

static void test_maps_over_any_layout(void **state) {
    (void)state;
    for (int i = 0; i < 3 * MN_MAX_RANK; i++) {
        struct program *program = program_new();
        struct mn_shape shape = any_shape(i % MN_MAX_RANK + 1);
        struct mn_tensor y = result(program, scattered(shape, 0));
        struct mn_tensor inputs[] = {given(program, scattered(shape, roll(0, 255))), y,
                                     scattered(shape, roll(0, 255))};
        struct mn_op op = function_op(MN_OP_MAP, MN_SELECT, y, inputs);
        op.expression.code[2].function = i % 2 ? MN_POSITION : MN_UNIFORM;
        op.expression.code[2].key = (uint64_t)i;
        op.expression.code[3] = (struct mn_instruction){MN_MULTIPLY, .arguments = {0, 1}};
        op.expression.code[4] = (struct mn_instruction){MN_SUBTRACT, .arguments = {3, 2}};
        op.expression.length = 5;
        add_op(program, op);
        program_check(program, gpu, "map", 1e-6);
    }
}

/* 43 values are made before any is used, which is the most that an expression can hold. */
static void test_widest_expression(void **state) {
    (void)state;
    struct program *program = program_new();
    struct mn_op op = {.kind = MN_OP_MAP, .input_count = MN_ROLE_COUNT};
    op.out[MN_Y] = result(program, rows(SHAPE(300)));
    for (int i = 0; i < MN_ROLE_COUNT; i++) {
        op.in[i] = given(program, rows(SHAPE(300)));
        for (int j = 0; j < 300; j++) values_of(program, ON_GPU, op.in[i])[j] *= (float)roll(0, 1);
    }
    struct mn_instruction *code = op.expression.code;
    for (int i = 0; i < 43; i++)
        code[i] = i % 5 ? (struct mn_instruction){MN_LOAD, .operand = i % MN_ROLE_COUNT}
                        : (struct mn_instruction){MN_CONSTANT, .constant = (float)i};
    for (int i = 43, used = 0; i < MN_MAX_INSTRUCTIONS; i++, used += 3)
        code[i] = (struct mn_instruction){MN_SELECT, .arguments = {used + 1, used, used + 2}};
    op.expression.length = MN_MAX_INSTRUCTIONS;
    add_op(program, op);
    program_check(program, gpu, "wide map", EXACT);
}

static void check_sum(struct mn_shape shape, int summed_mask, bool accumulate) {
    struct program *program = program_new();
    struct mn_tensor inputs[] = {given(program, rows(shape)),
                                 given(program, scattered(shape, roll(0, 255)))};
    struct mn_op op =
        function_op(MN_OP_SUM, MN_MAXIMUM, result(program, scattered(shape, summed_mask)), inputs);
    op.accumulate = accumulate;
    add_op(program, op);
    program_check(program, gpu, "sum", ROUNDING);
}

static void test_sums(void **state) {
    (void)state;
    for (int i = 0; i < 3 * MN_MAX_RANK; i++)
        check_sum(any_shape(i % MN_MAX_RANK + 1), roll(0, 255), i % 3 == 0);
    /* Long enough to be split among blocks. */
    check_sum(SHAPE(70001), 1, true);
    check_sum(SHAPE(3001, 37), 1, false);
    check_sum(SHAPE(3, 20011), 2, true);
    check_sum(SHAPE(101, 3, 99, 2), 5, true);
}

static struct mn_tensor matrix(int64_t height, int64_t width, bool is_transposed) {
    struct mn_tensor view = rows(SHAPE(height, width));
    view.strides[is_transposed] = (is_transposed ? height : width) + roll(0, 2);
    view.strides[!is_transposed] = 1;
    return view;
}

static void check_products(struct mn_device *device, double tolerance) {
    static const int sizes[][3] = {{1, 1, 1},   {1, 37, 19},   {7, 1, 33},
                                   {13, 29, 1}, {33, 200, 51}, {51, 17, 10}};
    for (size_t i = 0; i < 4 * MN_COUNT(sizes); i++) {
        struct program *program = program_new();
        int m = sizes[i / 4][0], k = sizes[i / 4][1], n = sizes[i / 4][2];
        struct mn_op op = {.kind = MN_OP_GEMM, .accumulate = i % 3 == 0};
        op.in[MN_X] = given(program, matrix(m, k, i & 1));
        op.in[MN_W] = given(program, matrix(k, n, i & 2));
        op.out[MN_Y] = result(program, matrix(m, n, false));
        if (!op.accumulate && roll(0, 2)) op.in[MN_BIAS] = given(program, rows(SHAPE(n)));
        op.relu = !op.accumulate && roll(0, 1);
        add_op(program, op);
        program_check(program, device, "matrix product", tolerance);
    }
}

static void test_matrix_products(void **state) {
    (void)state;
    check_products(gpu, ROUNDING);
}

/* All three directions; the variant picks the bias, the ReLU, accumulation and the filter's home.
 */
static void check_convolution(struct mn_device *device, double tolerance, struct mn_shape x,
                              int64_t outputs, struct mn_stencil stencil, int variant) {
    struct program *program = program_new();
    struct mn_shape w = x, y = x;
    w.dims[0] = y.dims[1] = outputs;
    w.dims[1] /= stencil.groups;
    for (int i = 0; i < x.rank - 2; i++) {
        int reach = stencil.dilation[i] * (stencil.kernel[i] - 1) + 1;
        w.dims[i + 2] = stencil.kernel[i];
        y.dims[i + 2] = (x.dims[i + 2] + 2 * stencil.pad[i] - reach) / stencil.stride[i] + 1;
    }
    struct mn_op forward = {MN_OP_CONVOLUTION, .relu = variant & 1, .stencil = stencil};
    forward.in[MN_X] = given(program, image(x));
    forward.in[MN_W] =
        add_buffer(program, variant % 3 ? MN_BUFFER_WEIGHTS : MN_BUFFER_INPUT, rows(w));
    if (variant & 2) forward.in[MN_BIAS] = given(program, rows(SHAPE(outputs)));
    forward.out[MN_Y] = result(program, image(y));
    struct mn_op data = {MN_OP_CONVOLUTION_DATA_GRADIENT, .accumulate = variant & 1,
                         .stencil = stencil};
    struct mn_op filter = {MN_OP_CONVOLUTION_WEIGHT_GRADIENT, .stencil = stencil};
    data.in[MN_DY] = filter.in[MN_DY] = given(program, image(y));
    data.in[MN_W] = forward.in[MN_W];
    data.out[MN_X] = result(program, image(x));
    filter.in[MN_X] = forward.in[MN_X];
    filter.out[MN_W] = result(program, rows(w));
    if (variant & 2) filter.out[MN_BIAS] = result(program, rows(SHAPE(outputs)));
    add_op(program, forward), add_op(program, data), add_op(program, filter);
    char what[400];
    snprintf(what, sizeof what, "convolution of %s by %s", mn_shape_text(&x).text,
             mn_shape_text(&w).text);
    program_check(program, device, what, tolerance);
}

static void check_convolutions(struct mn_device *device, double tolerance, int count) {
    for (int i = 0; i < count; i++) {
        struct mn_stencil stencil = {.groups = i % 3 == 2 ? roll(2, 3) : 1};
        struct mn_shape x = {i % 5 == 4 ? 5 : 4, {roll(1, 3), roll(1, 9) * stencil.groups}};
        for (int axis = 0; axis < x.rank - 2; axis++) {
            stencil.kernel[axis] = roll(1, 4), stencil.stride[axis] = roll(1, 3);
            stencil.pad[axis] = roll(0, 2), stencil.dilation[axis] = i % 4 == 3 ? roll(1, 3) : 1;
            x.dims[axis + 2] = stencil.kernel[axis] * stencil.dilation[axis] + roll(0, 5);
        }
        check_convolution(device, tolerance, x, roll(1, 9) * stencil.groups, stencil, i);
    }
    struct mn_stencil three = {{3, 3}, {1, 1}, {1, 1}, {1, 1}, 1};
    check_convolution(device, tolerance, SHAPE(2, 16, 9, 9), 32, three, 7);
    check_convolution(device, tolerance, SHAPE(3, 37, 6, 7), 5, three, 4);
    three.groups = 8;
    check_convolution(device, tolerance, SHAPE(2, 8, 9, 9), 8, three, 2);
}

static void test_convolutions(void **state) {
    (void)state;
    check_convolutions(gpu, ROUNDING, 20);
    /* Caffe rounds towards zero, and so lets this kernel hang over the input. cuDNN does not. */
    struct mn_stencil overhanging = {{4, 4}, {3, 3}, {0, 0}, {1, 1}, 1};
    check_convolution(gpu, ROUNDING, SHAPE(2, 3, 3, 7), 4, overhanging, 3);
}

static void test_timed_plans(void **state) {
    (void)state;
    struct mn_device *device = open_gpu(MN_PRECISION_F32, false);
    check_convolutions(device, ROUNDING, 4);
    mn_device_close(device);
}

static void test_lower_precisions(void **state) {
    (void)state;
    for (int precision = MN_PRECISION_TF32; precision <= MN_PRECISION_BF16; precision++) {
        struct mn_device *device = open_gpu(precision, true);
        double tolerance = precision == MN_PRECISION_TF32 ? TF32_ROUNDING : BF16_ROUNDING;
        check_convolutions(device, tolerance, 5);
        check_products(device, tolerance);
        mn_device_close(device);
    }
}

/* A ReLU that made 0 of NaN would hide a net's divergence. The NaN is a whole channel's, since an
 * engine may spread one in the image to its neighbours. */
static void check_nan_through_relu(struct mn_device *device, double tolerance, bool has_bias) {
    enum { INPUTS = 16, OUTPUTS = 32, FILTER = INPUTS * 3 * 3, CHANNEL = 5 };
    struct program *program = program_new();
    struct mn_op op = {MN_OP_CONVOLUTION, .relu = true,
                       .stencil = {{3, 3}, {1, 1}, {1, 1}, {1, 1}, 1}};
    op.in[MN_X] = given(program, mn_tensor_channels_last(&SHAPE(2, INPUTS, 9, 9)));
    op.in[MN_W] = given(program, mn_tensor_row_major(&SHAPE(OUTPUTS, INPUTS, 3, 3)));
    if (has_bias) op.in[MN_BIAS] = given(program, mn_tensor_row_major(&SHAPE(OUTPUTS)));
    op.out[MN_Y] = result(program, mn_tensor_channels_last(&SHAPE(2, OUTPUTS, 9, 9)));
    for (int i = 0; i < FILTER; i++)
        values_of(program, ON_GPU, op.in[MN_W])[CHANNEL * FILTER + i] = NAN;
    add_op(program, op);
    program_check(program, device, "convolution of NaN", tolerance);
}

static void test_nan_survives_a_relu(void **state) {
    (void)state;
    static const double tolerances[] = {ROUNDING, TF32_ROUNDING, BF16_ROUNDING};
    for (int precision = MN_PRECISION_F32; precision <= MN_PRECISION_BF16; precision++)
        for (int is_timed = 0; is_timed < 2; is_timed++) {
            struct mn_device *device = open_gpu(precision, !is_timed);
            check_nan_through_relu(device, tolerances[precision], true);
            check_nan_through_relu(device, tolerances[precision], false);
            mn_device_close(device);
        }
}

static void test_pooling(void **state) {
    (void)state;
    for (int i = 0; i < 30; i++) {
        struct program *program = program_new();
        struct mn_op pool = {MN_OP_POOL, .pooling = i % 3, .key = (uint64_t)i};
        struct mn_shape x = SHAPE(roll(1, 3), roll(1, 20), roll(1, 9), roll(1, 9)), y = x;
        for (int axis = 0; axis < 2; axis++) {
            pool.stencil.kernel[axis] = roll(1, 4), pool.stencil.stride[axis] = roll(1, 4);
            pool.stencil.pad[axis] = roll(0, pool.stencil.kernel[axis] - 1);
            y.dims[axis + 2] = x.dims[axis + 2] / pool.stencil.stride[axis] + 1; /* some miss it */
        }
        struct mn_op gradient = pool;
        gradient.kind = MN_OP_POOL_GRADIENT;
        pool.in[MN_X] = given(program, image(x));
        float *values = values_of(program, ON_GPU, pool.in[MN_X]);
        for (size_t j = 0; j < mn_shape_count(&x); j++) values[j] = (float)roll(i % 2 - 1, 4);
        pool.out[MN_Y] = result(program, image(y));
        if (pool.pooling != MN_POOL_AVERAGE)
            gradient.in[MN_INDEX] = pool.out[MN_INDEX] = result(program, image(y));
        gradient.in[MN_DY] = given(program, image(y));
        gradient.out[MN_X] = result(program, image(x));
        add_op(program, pool), add_op(program, gradient);
        program_check(program, gpu, "pooling", 1e-6);
    }
}

static void test_lrn(void **state) {
    (void)state;
    /* The last three are outside cuDNN's limits. */
    static const struct mn_lrn settings[] = {{5, 0.8f, 0.75f, 1}, {3, 2, 1.25f, 2},
                                             {1, 1, 0.5f, 1},     {17, 1, 0.75f, 1},
                                             {5, 1, -0.5f, 1},    {5, 9, 0.5f, 0}};
    for (size_t i = 0; i < 2 * MN_COUNT(settings); i++) {
        struct program *program = program_new();
        struct mn_shape shape = SHAPE(roll(1, 90), i % 2 ? 3 : 37);
        struct mn_op lrn = {MN_OP_LRN, .lrn = settings[i / 2]}, gradient = lrn;
        gradient.kind = MN_OP_LRN_GRADIENT;
        gradient.in[MN_X] = lrn.in[MN_X] = given(program, rows(shape));
        gradient.in[MN_Y] = lrn.out[MN_Y] = result(program, rows(shape));
        gradient.in[MN_DY] = given(program, rows(shape));
        gradient.out[MN_X] = result(program, rows(shape));
        add_op(program, lrn), add_op(program, gradient);
        program_check(program, gpu, "LRN", ROUNDING);
    }
}

static void test_batch_norm(void **state) {
    (void)state;
    static const int sizes[][2] = {{1, 5}, {9, 1}, {70, 300}, {2001, 19}, {700, 64}};
    for (size_t i = 0; i < 32; i++) {
        struct program *program = program_new();
        const int *size = sizes[i % MN_COUNT(sizes)];
        struct mn_shape all = SHAPE(size[0], size[1]), each = SHAPE(size[1]);
        struct mn_op norm = {MN_OP_BATCH_NORM, .relu = i & 1, .epsilon = 1e-3f}, gradient = norm;
        gradient.kind = MN_OP_BATCH_NORM_GRADIENT;
        gradient.in[MN_X] = norm.in[MN_X] = given(program, rows(all));
        float *x = values_of(program, ON_GPU, norm.in[MN_X]);
        for (size_t j = 0; j < mn_shape_count(&all); j++) x[j] += 3;
        gradient.in[MN_DY] = given(program, rows(all));
        gradient.in[MN_Y] = given(program, rows(all)); /* the same mask on both sides */
        norm.out[MN_Y] = result(program, rows(all));
        for (int role = MN_MEAN; role <= MN_VARIANCE; role++)
            gradient.in[role] = norm.out[role] = result(program, rows(each));
        for (int role = MN_W; role <= MN_RESIDUAL; role++) {
            if (!(i >> role & 1)) continue;
            norm.in[role] = given(program, rows(role == MN_RESIDUAL ? all : each));
            gradient.out[role] = result(program, rows(role == MN_RESIDUAL ? all : each));
        }
        gradient.in[MN_W] = norm.in[MN_W];
        if (i < 24) gradient.out[MN_X] = result(program, rows(all));
        add_op(program, norm), add_op(program, gradient);
        program_check(program, gpu, "batch norm", ROUNDING);
    }
}

static void test_softmax_and_top_k(void **state) {
    (void)state;
    static const int sizes[][4] = {{1, 1, 1, 1}, {300, 10, 1, 1}, {3, 1000, 1, 5}, {4, 7, 81, 7}};
    for (size_t i = 0; i < MN_COUNT(sizes); i++) {
        struct program *program = program_new();
        struct mn_shape x = SHAPE(sizes[i][0], sizes[i][1], sizes[i][2]), best = x;
        best.dims[1] = sizes[i][3];
        struct mn_op softmax = {.kind = MN_OP_SOFTMAX}, top = {.kind = MN_OP_TOP_K};
        softmax.in[MN_X] = top.in[MN_X] = given(program, rows(x));
        for (size_t j = 0; j < mn_shape_count(&x); j++) /* with ties, and too large for exp */
            values_of(program, ON_GPU, top.in[MN_X])[j] = (float)roll(100, 108);
        softmax.out[MN_Y] = result(program, rows(x));
        top.out[MN_Y] = result(program, rows(best));
        top.out[MN_INDEX] = result(program, rows(best));
        add_op(program, softmax), add_op(program, top);
        program_check(program, gpu, "softmax and top k", 1e-6);
    }
}

static void test_gather_and_scatter(void **state) {
    (void)state;
    static const int sizes[][3] = {{1, 1, 1}, {5, 300, 7}, {700, 50, 130}, {40, 3, 600}};
    for (size_t i = 0; i < 2 * MN_COUNT(sizes); i++) {
        struct program *program = program_new();
        const int *size = sizes[i / 2];
        struct mn_shape table = SHAPE(size[0], size[2]), picked = SHAPE(size[1], size[2]);
        struct mn_op gather = {.kind = MN_OP_GATHER},
                     scatter = {MN_OP_SCATTER, .accumulate = i % 2};
        gather.in[MN_INDEX] = scatter.in[MN_INDEX] = given(program, rows(SHAPE(size[1])));
        float *index = values_of(program, ON_GPU, gather.in[MN_INDEX]);
        for (int j = 0; j < size[1]; j++)
            index[j] = j == 2 ? NAN : (float)roll(-2, size[0] + 1) + 0.5f;
        gather.in[MN_X] = given(program, rows(table));
        gather.out[MN_Y] = result(program, rows(picked));
        scatter.in[MN_DY] = given(program, rows(picked));
        scatter.out[MN_X] = result(program, rows(table));
        add_op(program, gather), add_op(program, scatter);
        program_check(program, gpu, "gather and scatter", EXACT);
    }
}

static void test_input_transform(void **state) {
    (void)state;
    for (int i = 0; i < 6; i++) {
        struct program *program = program_new();
        struct mn_op op = {MN_OP_IMAGE, .image = {i % 2, 0.25f}};
        op.in[MN_X] = given(program, mn_tensor_row_major(&SHAPE(3, 3, 11, 13)));
        if (op.image.is_bytes) program->sides[ON_GPU].buffers[1].bytes = 3 * 3 * 11 * 13;
        op.in[MN_INDEX] = given(program, mn_tensor_row_major(&SHAPE(3, 3)));
        int32_t crops[] = {0, 0, 0, 2, 5, 1, 1, 3, 1};
        memcpy(values_of(program, ON_GPU, op.in[MN_INDEX]), crops, sizeof crops);
        if (i >= 2)
            op.in[MN_MEAN] = add_buffer(program, MN_BUFFER_CONSTANT,
                                        scattered(SHAPE(3, 11, 13), i >= 4 ? 6 : 0));
        op.out[MN_Y] = result(program, image(SHAPE(3, 3, 9, 8)));
        add_op(program, op);
        program_check(program, gpu, "input transform", EXACT);
    }
}

static int open_device(void **state) {
    (void)state;
    gpu = open_gpu(MN_PRECISION_F32, true);
    return 0;
}

static int close_device(void **state) {
    (void)state;
    mn_device_close(gpu);
    return 0;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_function),
        cmocka_unit_test(test_maps_over_any_layout),
        cmocka_unit_test(test_widest_expression),
        cmocka_unit_test(test_sums),
        cmocka_unit_test(test_matrix_products),
        cmocka_unit_test(test_convolutions),
        cmocka_unit_test(test_timed_plans),
        cmocka_unit_test(test_lower_precisions),
        cmocka_unit_test(test_nan_survives_a_relu),
        cmocka_unit_test(test_pooling),
        cmocka_unit_test(test_lrn),
        cmocka_unit_test(test_batch_norm),
        cmocka_unit_test(test_softmax_and_top_k),
        cmocka_unit_test(test_gather_and_scatter),
        cmocka_unit_test(test_input_transform),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, open_device, close_device);
}

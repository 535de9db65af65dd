#include "kernels/cuda/ops/engines.h"

#include <stdlib.h>

#include "lib/base/memory.h"

enum {
    MOST_RANKED = 8,    /* taken from cuDNN's ranking, */
    MOST_FALLBACKS = 2, /* and from its list of slower engines that run almost anything */
    MOST_OPERATIONS = 3,
    VIRTUAL_ID = 100,
};

typedef cudnnBackendDescriptor_t descriptor;

struct mn_engines {
    struct mn_gpu *gpu;
    struct mn_convolution_problem problem;
    descriptor *owned; /* a plan may refer to any of them */
    size_t owned_count;
    cudnnStatus_t status; /* the first failure since it was cleared */
    descriptor configurations[MOST_RANKED + MOST_FALLBACKS], plan;
    int64_t ids[MOST_RANKED + MOST_FALLBACKS];
    int count;
};

static bool is_well(const struct mn_engines *engines) {
    return engines->status == CUDNN_STATUS_SUCCESS;
}

static descriptor create(struct mn_engines *engines, cudnnBackendDescriptorType_t type) {
    descriptor made = NULL;
    if (is_well(engines)) engines->status = cudnnBackendCreateDescriptor(type, &made);
    if (!is_well(engines)) return NULL;
    engines->owned = mn_resize(engines->owned, engines->owned_count + 1, sizeof made);
    return engines->owned[engines->owned_count++] = made;
}

static void set(struct mn_engines *engines, descriptor target, cudnnBackendAttributeName_t name,
                cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    if (is_well(engines))
        engines->status = cudnnBackendSetAttribute(target, name, type, count, values);
}

static void set_integer(struct mn_engines *engines, descriptor target,
                        cudnnBackendAttributeName_t name, int64_t value) {
    set(engines, target, name, CUDNN_TYPE_INT64, 1, &value);
}

static void set_float(struct mn_engines *engines, descriptor target,
                      cudnnBackendAttributeName_t name, float value) {
    set(engines, target, name, CUDNN_TYPE_FLOAT, 1, &value);
}

static void set_type(struct mn_engines *engines, descriptor target,
                     cudnnBackendAttributeName_t name, cudnnDataType_t value) {
    set(engines, target, name, CUDNN_TYPE_DATA_TYPE, 1, &value);
}

static void set_part(struct mn_engines *engines, descriptor target,
                     cudnnBackendAttributeName_t name, descriptor part) {
    set(engines, target, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &part);
}

/* Returns how many values there are. */
static int64_t get(struct mn_engines *engines, descriptor source, cudnnBackendAttributeName_t name,
                   cudnnBackendAttributeType_t type, int64_t room, void *values) {
    int64_t count = 0;
    if (is_well(engines))
        engines->status = cudnnBackendGetAttribute(source, name, type, room, &count, values);
    return is_well(engines) ? count : 0;
}

static descriptor finish(struct mn_engines *engines, descriptor target) {
    if (is_well(engines)) engines->status = cudnnBackendFinalize(target);
    return target;
}

/* An id from VIRTUAL_ID up makes a tensor that only passes between two operations. */
static descriptor tensor(struct mn_engines *engines, enum mn_role role, int64_t id) {
    const struct mn_convolution_problem *problem = &engines->problem;
    const struct mn_shape *shape = &problem->shapes[role];
    struct mn_tensor layout =
        problem->is_planar ? mn_tensor_row_major(shape) : mn_tensor_channels_last(shape);
    bool is_virtual = id >= VIRTUAL_ID;
    int rank = layout.shape.rank;
    descriptor made = create(engines, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    set_type(engines, made, CUDNN_ATTR_TENSOR_DATA_TYPE,
             problem->is_bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT);
    set(engines, made, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, rank, layout.shape.dims);
    set(engines, made, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, rank, layout.strides);
    set_integer(engines, made, CUDNN_ATTR_TENSOR_UNIQUE_ID, id);
    set_integer(engines, made, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, problem->alignments[role]);
    set(engines, made, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &is_virtual);
    return finish(engines, made);
}

static int64_t id_of(enum mn_role role) {
    return role + 1;
}

/* The number of groups follows from the channels of X and W. */
static descriptor stencil_descriptor(struct mn_engines *engines) {
    const struct mn_stencil *stencil = &engines->problem.stencil;
    int rank = engines->problem.shapes[MN_X].rank - 2;
    int64_t pad[MN_MAX_SPATIAL_RANK], stride[MN_MAX_SPATIAL_RANK], dilation[MN_MAX_SPATIAL_RANK];
    for (int i = 0; i < rank; i++)
        pad[i] = stencil->pad[i], stride[i] = stencil->stride[i],
        dilation[i] = stencil->dilation[i];
    cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
    descriptor made = create(engines, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    set_type(engines, made, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT);
    set(engines, made, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode);
    set_integer(engines, made, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, rank);
    set(engines, made, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, rank, pad);
    set(engines, made, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, rank, pad);
    set(engines, made, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, rank, stride);
    set(engines, made, CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, rank, dilation);
    return finish(engines, made);
}

static descriptor convolution_operation(struct mn_engines *engines, descriptor y) {
#define NAMES(direction, x, w, y)                                                                  \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##x,                                            \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##w,                                        \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##y,                                        \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_CONV_DESC,                                  \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_ALPHA,                                      \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_BETA
    static const struct direction {
        cudnnBackendDescriptorType_t type;
        cudnnBackendAttributeName_t x, w, y, stencil, alpha, beta;
    } directions[] = {
        [MN_OP_CONVOLUTION] = {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                               NAMES(FORWARD, X, W, Y)},
        [MN_OP_CONVOLUTION_DATA_GRADIENT] =
            {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
             NAMES(BWD_DATA, DX, W, DY)},
        [MN_OP_CONVOLUTION_WEIGHT_GRADIENT] =
            {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
             NAMES(BWD_FILTER, X, DW, DY)},
    };
#undef NAMES
    const struct direction *direction = &directions[engines->problem.kind];
    descriptor made = create(engines, direction->type);
    set_part(engines, made, direction->x, tensor(engines, MN_X, id_of(MN_X)));
    set_part(engines, made, direction->w, tensor(engines, MN_W, id_of(MN_W)));
    set_part(engines, made, direction->y, y);
    set_part(engines, made, direction->stencil, stencil_descriptor(engines));
    set_float(engines, made, direction->alpha, 1);
    set_float(engines, made, direction->beta, engines->problem.accumulate ? 1 : 0);
    return finish(engines, made);
}

/* y = x + bias, or without one, y = max(x, 0). */
static descriptor pointwise_operation(struct mn_engines *engines, descriptor x, descriptor bias,
                                      descriptor y) {
    cudnnPointwiseMode_t mode = bias ? CUDNN_POINTWISE_ADD : CUDNN_POINTWISE_RELU_FWD;
    cudnnNanPropagation_t nan = CUDNN_PROPAGATE_NAN;
    descriptor function = create(engines, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    set(engines, function, CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &mode);
    set_type(engines, function, CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_DATA_FLOAT);
    if (!bias)
        set(engines, function, CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, 1,
            &nan);
    descriptor made = create(engines, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    set_part(engines, made, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
             finish(engines, function));
    set_part(engines, made, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x);
    if (bias) set_part(engines, made, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, bias);
    set_part(engines, made, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
    set_float(engines, made, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, 1);
    set_float(engines, made, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, 1);
    return finish(engines, made);
}

static descriptor operation_graph(struct mn_engines *engines) {
    const struct mn_convolution_problem *problem = &engines->problem;
    int count = 1 + problem->has_bias + problem->relu;
    descriptor results[MOST_OPERATIONS] = {0}, operations[MOST_OPERATIONS];
    for (int i = 0; i < count; i++)
        results[i] = tensor(engines, MN_Y, i + 1 == count ? id_of(MN_Y) : VIRTUAL_ID + i);
    operations[0] = convolution_operation(engines, results[0]);
    for (int i = 1; i < count; i++) {
        descriptor bias =
            i == 1 && problem->has_bias ? tensor(engines, MN_BIAS, id_of(MN_BIAS)) : NULL;
        operations[i] = pointwise_operation(engines, results[i - 1], bias, results[i]);
    }
    descriptor graph = create(engines, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    set(engines, graph, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, count,
        operations);
    set(engines, graph, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1,
        &engines->gpu->cudnn);
    return finish(engines, graph);
}

static bool allows(const struct mn_device_config *config, cudnnBackendNumericalNote_t note) {
    switch (note) {
    case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC: return !config->deterministic;
    case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS: /* to half precision, which has less range */
    case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION: return false;
    case CUDNN_NUMERICAL_NOTE_TENSOR_CORE: /* on float32, this means TF32 */
    case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13: return config->precision != MN_PRECISION_F32;
    default: return true;
    }
}

/* An engine that is compiled at run time would cost every start a second or so for each layer. */
static bool is_suitable(struct mn_engines *engines, descriptor engine) {
    cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
    int64_t count = get(engines, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                        CUDNN_TYPE_NUMERICAL_NOTE, MN_COUNT(notes), notes);
    bool is_transform = false, keeps_nan = false;
    for (int64_t i = 0; i < MN_MIN(count, (int64_t)MN_COUNT(notes)); i++) {
        if (!allows(&engines->gpu->config, notes[i])) return false;
        is_transform |=
            notes[i] == CUDNN_NUMERICAL_NOTE_WINOGRAD || notes[i] == CUDNN_NUMERICAL_NOTE_FFT;
        keeps_nan |= notes[i] == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP;
    }
    if (engines->problem.is_planar && !is_transform) return false;
    /* Without that promise a ReLU may make 0 of NaN, whatever its descriptor asks, and a net that
     * has diverged would go on with a finite loss. */
    if (engines->problem.relu && !keeps_nan) return false;
    cudnnBackendBehaviorNote_t habits[CUDNN_BEHAVIOR_NOTE_TYPE_COUNT];
    count = get(engines, engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                MN_COUNT(habits), habits);
    for (int64_t i = 0; i < MN_MIN(count, (int64_t)MN_COUNT(habits)); i++)
        if (habits[i] == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) return false;
    return is_well(engines);
}

static void add_engines(struct mn_engines *engines, descriptor graph, cudnnBackendHeurMode_t mode,
                        int most) {
    engines->status = CUDNN_STATUS_SUCCESS;
    descriptor advice = create(engines, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    set_part(engines, advice, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    set(engines, advice, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    finish(engines, advice);
    int64_t room =
        get(engines, advice, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, NULL);
    if (room <= 0) return;
    descriptor *offered = mn_alloc((size_t)room, sizeof *offered);
    for (int64_t i = 0; i < room; i++)
        offered[i] = create(engines, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t count = get(engines, advice, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                        CUDNN_TYPE_BACKEND_DESCRIPTOR, room, offered);
    for (int64_t i = 0; i < MN_MIN(count, room) && most > 0; i++) {
        engines->status = CUDNN_STATUS_SUCCESS;
        descriptor engine = create(engines, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
        get(engines, offered[i], CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
            &engine);
        get(engines, engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1,
            &engines->ids[engines->count]);
        if (is_suitable(engines, engine))
            engines->configurations[engines->count++] = offered[i], most--;
    }
    free(offered);
}

struct mn_engines *mn_engines_find(struct mn_gpu *gpu,
                                   const struct mn_convolution_problem *problem) {
    struct mn_engines *engines = mn_alloc(1, sizeof *engines);
    engines->gpu = gpu;
    engines->problem = *problem;
    descriptor graph = operation_graph(engines);
    if (!is_well(engines)) return engines;
    add_engines(engines, graph, CUDNN_HEUR_MODE_A, MOST_RANKED);
    add_engines(engines, graph, CUDNN_HEUR_MODE_FALLBACK, MOST_FALLBACKS);
    return engines;
}

void mn_engines_free(struct mn_engines *engines) {
    if (!engines) return;
    while (engines->owned_count > 0)
        cudnnBackendDestroyDescriptor(engines->owned[--engines->owned_count]);
    free(engines->owned);
    free(engines);
}

int mn_engines_count(const struct mn_engines *engines) {
    return engines ? engines->count : 0;
}

int64_t mn_engine_id(const struct mn_engines *engines, int engine) {
    return engines->ids[engine];
}

bool mn_engines_plan(struct mn_engines *engines, int engine, size_t *workspace_bytes) {
    engines->status = CUDNN_STATUS_SUCCESS;
    descriptor plan = engines->plan = create(engines, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    set(engines, plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1,
        &engines->gpu->cudnn);
    set_part(engines, plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
             engines->configurations[engine]);
    int64_t bytes = 0;
    get(engines, finish(engines, plan), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64,
        1, &bytes);
    *workspace_bytes = (size_t)bytes;
    return is_well(engines);
}

void mn_engines_queue(const struct mn_engines *engines, void *const addresses[MN_CONVOLUTION_ROLES],
                      void *workspace) {
    struct mn_gpu *gpu = engines->gpu;
    int64_t ids[] = {id_of(MN_X), id_of(MN_W), id_of(MN_Y), id_of(MN_BIAS)};
    void *pointers[] = {addresses[MN_X], addresses[MN_W], addresses[MN_Y], addresses[MN_BIAS]};
    int count = 3 + engines->problem.has_bias;
    descriptor pack;
    if (!MN_CUDNN(gpu, cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack)))
        return;
    if (MN_CUDNN(gpu, cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS,
                                               CUDNN_TYPE_INT64, count, ids)) &&
        MN_CUDNN(gpu, cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                                               CUDNN_TYPE_VOID_PTR, count, pointers)) &&
        MN_CUDNN(gpu, cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                                               CUDNN_TYPE_VOID_PTR, 1, &workspace)) &&
        MN_CUDNN(gpu, cudnnBackendFinalize(pack)))
        MN_CUDNN(gpu, cudnnBackendExecute(gpu->cudnn, engines->plan, pack));
    cudnnBackendDestroyDescriptor(pack);
}

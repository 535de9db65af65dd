#include <stdlib.h>

#include "kernels/reference/reference.h"
#include "lib/base/memory.h"

static int choose(struct mn_device *device, const struct mn_op *op, struct mn_kernel *kernel,
                  struct mn_error *err) {
    static mn_kernel_function *const loops[MN_OP_KIND_COUNT] = {
        [MN_OP_MAP] = mn_reference_map,
        [MN_OP_SUM] = mn_reference_sum,
        [MN_OP_GEMM] = mn_reference_gemm,
        [MN_OP_CONVOLUTION] = mn_reference_convolution,
        [MN_OP_CONVOLUTION_DATA_GRADIENT] = mn_reference_convolution_data_gradient,
        [MN_OP_CONVOLUTION_WEIGHT_GRADIENT] = mn_reference_convolution_weight_gradient,
        [MN_OP_POOL] = mn_reference_pool,
        [MN_OP_POOL_GRADIENT] = mn_reference_pool_gradient,
        [MN_OP_LRN] = mn_reference_lrn,
        [MN_OP_LRN_GRADIENT] = mn_reference_lrn_gradient,
        [MN_OP_BATCH_NORM] = mn_reference_batch_norm,
        [MN_OP_BATCH_NORM_GRADIENT] = mn_reference_batch_norm_gradient,
        [MN_OP_SOFTMAX] = mn_reference_softmax,
        [MN_OP_TOP_K] = mn_reference_top_k,
        [MN_OP_GATHER] = mn_reference_gather,
        [MN_OP_SCATTER] = mn_reference_scatter,
        [MN_OP_CHECK] = mn_reference_check,
        [MN_OP_IMAGE] = mn_reference_image,
    };
    (void)device, (void)err;
    kernel->run = loops[op->kind];
    return MN_OK;
}

static int open_reference(const struct mn_device_config *config, struct mn_device **out,
                          struct mn_error *err) {
    (void)config, (void)err;
    struct mn_host_device *host = mn_alloc(1, sizeof *host);
    *host = (struct mn_host_device){{&mn_reference_backend, .description = "reference loops"},
                                    .choose = choose};
    *out = &host->device;
    return MN_OK;
}

static void close_reference(struct mn_device *device) {
    mn_host_device_clear((struct mn_host_device *)device);
    free(device);
}

const struct mn_backend mn_reference_backend = {
    .open = open_reference,
    .close = close_reference,
    .load = mn_host_load,
    .unload = mn_host_unload,
    .run = mn_host_run,
};

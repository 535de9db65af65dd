#include "kernels/cpu/simd/vector.h"

static bool choose(const struct mn_op *op, struct mn_kernel *kernel) {
    switch (op->kind) {
    case MN_OP_MAP:
    case MN_OP_SUM: return MN_FOR_ISA(mn_choose_map)(op, kernel);
    case MN_OP_POOL:
    case MN_OP_POOL_GRADIENT: return MN_FOR_ISA(mn_choose_pool)(op, kernel);
    case MN_OP_LRN:
    case MN_OP_LRN_GRADIENT: return MN_FOR_ISA(mn_choose_lrn)(op, kernel);
    case MN_OP_BATCH_NORM:
    case MN_OP_BATCH_NORM_GRADIENT: return MN_FOR_ISA(mn_choose_batch_norm)(op, kernel);
    case MN_OP_SOFTMAX: return MN_FOR_ISA(mn_choose_softmax)(op, kernel);
    case MN_OP_IMAGE: return MN_FOR_ISA(mn_choose_image)(op, kernel);
    case MN_OP_CONVOLUTION:
    case MN_OP_CONVOLUTION_DATA_GRADIENT:
    case MN_OP_CONVOLUTION_WEIGHT_GRADIENT:
        return MN_FOR_ISA(mn_choose_winograd)(op, kernel) ||
               MN_FOR_ISA(mn_choose_direct)(op, kernel);
    case MN_OP_GEMM: return MN_FOR_ISA(mn_choose_gemm)(op, kernel);
    default: return false;
    }
}

const struct mn_simd MN_FOR_ISA(mn_simd) = {MN_ISA_NAME, choose};

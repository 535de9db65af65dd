#include "kernels/cpu/simd/vector.h"

static bool choose(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    switch (op->kind) {
    case MN_OP_MAP:
    case MN_OP_SUM: return MN_FOR_ISA(mn_choose_map)(op, threads, kernel);
    case MN_OP_POOL:
    case MN_OP_POOL_GRADIENT: return MN_FOR_ISA(mn_choose_pool)(op, threads, kernel);
    case MN_OP_LRN:
    case MN_OP_LRN_GRADIENT: return MN_FOR_ISA(mn_choose_lrn)(op, threads, kernel);
    case MN_OP_BATCH_NORM:
    case MN_OP_BATCH_NORM_GRADIENT: return MN_FOR_ISA(mn_choose_batch_norm)(op, threads, kernel);
    case MN_OP_SOFTMAX: return MN_FOR_ISA(mn_choose_softmax)(op, threads, kernel);
    case MN_OP_IMAGE: return MN_FOR_ISA(mn_choose_image)(op, threads, kernel);
    case MN_OP_CONVOLUTION:
    case MN_OP_CONVOLUTION_DATA_GRADIENT:
    case MN_OP_CONVOLUTION_WEIGHT_GRADIENT:
        return MN_FOR_ISA(mn_choose_winograd)(op, threads, kernel) ||
               MN_FOR_ISA(mn_choose_direct)(op, threads, kernel);
    case MN_OP_GEMM:
        return MN_FOR_ISA(mn_choose_gemm)(op, threads, kernel) ||
               MN_FOR_ISA(mn_choose_gemm_by_rows)(op, threads, kernel);
    default: return false;
    }
}

const struct mn_simd MN_FOR_ISA(mn_simd) = {MN_ISA_NAME, choose};

/* Each op as plain loops, with long sums in double precision. The CPU back end borrows the few
 * that only move data or are never hot. */
#pragma once

#include "kernels/host.h"

mn_kernel_function mn_reference_map, mn_reference_sum, mn_reference_gemm;
mn_kernel_function mn_reference_convolution, mn_reference_convolution_data_gradient,
    mn_reference_convolution_weight_gradient;
mn_kernel_function mn_reference_pool, mn_reference_pool_gradient;
mn_kernel_function mn_reference_lrn, mn_reference_lrn_gradient;
mn_kernel_function mn_reference_batch_norm, mn_reference_batch_norm_gradient;
mn_kernel_function mn_reference_softmax, mn_reference_top_k;
mn_kernel_function mn_reference_gather, mn_reference_scatter, mn_reference_check;
mn_kernel_function mn_reference_image;

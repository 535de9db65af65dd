/* All kernels are one translation unit, because nvcc's cost is mostly per file. */
#include "kernels/cuda/kernels/convolution.cuh"
#include "kernels/cuda/kernels/expression.cuh"
#include "kernels/cuda/kernels/indexing.cuh"
#include "kernels/cuda/kernels/normalization.cuh"
#include "kernels/cuda/kernels/pool.cuh"
#include "kernels/cuda/kernels/transfer.cuh"

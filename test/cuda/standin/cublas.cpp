/* cuBLAS's matrix product as its manual defines it, column-major. */
#include <cublas_v2.h>

#include <vector>

#include "standin.hpp"

using namespace standin;

struct cublasContext {
    cudaStream_t stream;
    bool has_workspace;
};

namespace {

/* Has `lines` lines of `length`, the axis that the product sums over. */
struct factor {
    const float *data;
    int leading, lines, length;
    bool lines_are_columns;

    bool is_sound() const {
        size_t rows = lines_are_columns ? length : lines, columns = lines + length - rows;
        if (leading < (int)rows) return false;
        require_device_memory(data, ((columns - 1) * leading + rows) * sizeof(float), "a matrix");
        return true;
    }

    std::vector<float> read(int bits) const {
        std::vector<float> values((size_t)lines * length);
        for (size_t line = 0; line < (size_t)lines; line++)
            for (size_t i = 0; i < (size_t)length; i++) {
                float value = data[lines_are_columns ? line * leading + i : i * leading + line];
                values[line * length + i] = bits ? round_to_bits(value, bits) : value;
            }
        return values;
    }
};

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *out) {
    *out = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, false};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    require_device_memory(workspace, bytes, "cuBLAS's workspace");
    handle->has_workspace = true;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION   ? CUBLAS_VER_MAJOR
             : type == MINOR_VERSION ? CUBLAS_VER_MINOR
                                     : CUBLAS_VER_PATCH;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_INVALID_VALUE ? "an unsupported value or parameter was passed"
                                                 : "the function failed to launch on the GPU";
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b,
                            int m, int n, int k, const void *alpha, const void *a,
                            cudaDataType a_type, int lda, const void *b, cudaDataType b_type,
                            int ldb, const void *beta, void *c, cudaDataType c_type, int ldc,
                            cublasComputeType_t arithmetic, cublasGemmAlgo_t) {
    STANDIN_CALL();
    if (a_type != CUDA_R_32F || b_type != CUDA_R_32F || c_type != CUDA_R_32F)
        die("only float32 matrices are modelled");
    factor left = {(const float *)a, lda, m, k, on_a != CUBLAS_OP_N};
    factor right = {(const float *)b, ldb, n, k, on_b == CUBLAS_OP_N};
    if (!left.is_sound() || !right.is_sound() || !factor{(float *)c, ldc, n, m, true}.is_sound())
        return CUBLAS_STATUS_INVALID_VALUE;
    if (!handle->has_workspace && forbid_in_capture()) return CUBLAS_STATUS_EXECUTION_FAILED;
    int bits = arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32   ? 10
               : arithmetic == CUBLAS_COMPUTE_32F_FAST_16BF ? 7
                                                            : 0;
    auto work = [=, gain = *(const float *)alpha, kept = *(const float *)beta] {
        std::vector<float> rows = left.read(bits), columns = right.read(bits);
        for (size_t j = 0; j < (size_t)n; j++)
            for (size_t i = 0; i < (size_t)m; i++) {
                float total = 0, &out = ((float *)c)[j * ldc + i];
#pragma omp simd reduction(+ : total)
                for (size_t l = 0; l < (size_t)k; l++)
                    total += rows[i * k + l] * columns[j * k + l];
                out = gain * total + (kept != 0 ? kept * out : 0);
            }
    };
    return queue(handle->stream, work) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

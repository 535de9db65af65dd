/* cuDNN's handle, and its softmax, LRN and batch norm as its manual defines them. */
#include <dlfcn.h>

#include <cmath>
#include <vector>

#include "real_cudnn.hpp"

using namespace standin;

void *standin::real_cudnn_symbol(const char *name) {
    static void *library = dlopen(STANDIN_REAL_CUDNN, RTLD_NOW | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) die(dlerror());
    return symbol;
}

cudnnStatus_t standin::queue_for(cudnnHandle_t handle, std::function<void()> work, int cost) {
    return queue(handle->stream, std::move(work), cost) ? CUDNN_STATUS_EXECUTION_FAILED_CUDART
                                                        : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *out) {
    *out = new cudnnContext{};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    delete handle;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetVersion() {
    return CUDNN_VERSION;
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
    return REAL(cudnnGetErrorString)(status);
}

void cudnnGetLastErrorString(char *text, size_t room) {
    REAL(cudnnGetLastErrorString)(text, room);
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t *out) {
    return REAL(cudnnCreateTensorDescriptor)(out);
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
    return REAL(cudnnDestroyTensorDescriptor)(tensor);
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
    return REAL(cudnnSetTensor4dDescriptor)(tensor, format, type, n, c, h, w);
}

cudnnStatus_t cudnnCreateLRNDescriptor(cudnnLRNDescriptor_t *out) {
    return REAL(cudnnCreateLRNDescriptor)(out);
}

cudnnStatus_t cudnnDestroyLRNDescriptor(cudnnLRNDescriptor_t lrn) {
    return REAL(cudnnDestroyLRNDescriptor)(lrn);
}

cudnnStatus_t cudnnSetLRNDescriptor(cudnnLRNDescriptor_t lrn, unsigned size, double alpha,
                                    double beta, double k) {
    return REAL(cudnnSetLRNDescriptor)(lrn, size, alpha, beta, k);
}

namespace {

/* A four-dimensional tensor, as pixels of channels. */
struct image {
    float *data;
    int n, channels, h, w, strides[4], pixels;

    image(cudnnTensorDescriptor_t tensor, const void *start) : data((float *)start) {
        cudnnDataType_t type;
        if (REAL(cudnnGetTensor4dDescriptor)(tensor, &type, &n, &channels, &h, &w, &strides[0],
                                             &strides[1], &strides[2], &strides[3]) ||
            type != CUDNN_DATA_FLOAT)
            die("a tensor descriptor is not of four float32 axes");
        pixels = n * h * w;
        require_device_memory(data, (size_t)pixels * channels * sizeof(float), "a tensor");
    }

    float &operator()(size_t pixel, size_t channel) const {
        return data[pixel / w / h * strides[0] + channel * strides[1] + pixel / w % h * strides[2] +
                    pixel % w * strides[3]];
    }
};

void require_overwrite(const void *alpha, const void *beta) {
    if (*(const float *)alpha != 1 || *(const float *)beta != 0) die("blending is not modelled");
}

struct window {
    unsigned size;
    double alpha, beta, k;

    explicit window(cudnnLRNDescriptor_t lrn) {
        if (REAL(cudnnGetLRNDescriptor)(lrn, &size, &alpha, &beta, &k)) die("a bad LRN descriptor");
    }
    int first(int channel) const {
        return std::max(0, channel - (int)(size - 1) / 2);
    }
    int end(const image &x, int channel) const {
        return std::min(x.channels, channel + (int)size / 2 + 1);
    }
    double base(const image &x, int pixel, int channel) const {
        double squares = 0;
        for (int c = first(channel); c < end(x, channel); c++) squares += pow(x(pixel, c), 2);
        return k + alpha / size * squares;
    }
};

struct moments {
    double mean = 0, variance = 0, deviation;

    moments(const image &x, int channel, double epsilon) {
        for (int p = 0; p < x.pixels; p++) mean += (double)x(p, channel) / x.pixels;
        for (int p = 0; p < x.pixels; p++) variance += pow(x(p, channel) - mean, 2) / x.pixels;
        deviation = sqrt(variance + epsilon);
    }
};

} // namespace

cudnnStatus_t cudnnSoftmaxForward(cudnnHandle_t handle, cudnnSoftmaxAlgorithm_t algorithm,
                                  cudnnSoftmaxMode_t mode, const void *alpha,
                                  cudnnTensorDescriptor_t x_layout, const void *x_data,
                                  const void *beta, cudnnTensorDescriptor_t y_layout,
                                  void *y_data) {
    STANDIN_CALL();
    require_overwrite(alpha, beta);
    if (algorithm != CUDNN_SOFTMAX_ACCURATE || mode != CUDNN_SOFTMAX_MODE_CHANNEL)
        die("only the accurate softmax over channels is modelled");
    return queue_for(handle, [x = image(x_layout, x_data), y = image(y_layout, y_data)] {
        for (int p = 0; p < x.pixels; p++) {
            float largest = -INFINITY, total = 0;
            for (int c = 0; c < x.channels; c++) largest = fmaxf(largest, x(p, c));
            for (int c = 0; c < x.channels; c++) total += y(p, c) = expf(x(p, c) - largest);
            for (int c = 0; c < x.channels; c++) y(p, c) /= total;
        }
    });
}

cudnnStatus_t cudnnLRNCrossChannelForward(cudnnHandle_t handle, cudnnLRNDescriptor_t descriptor,
                                          cudnnLRNMode_t, const void *alpha,
                                          cudnnTensorDescriptor_t x_layout, const void *x_data,
                                          const void *beta, cudnnTensorDescriptor_t y_layout,
                                          void *y_data) {
    STANDIN_CALL();
    if (refuses("normalization")) return CUDNN_STATUS_NOT_SUPPORTED;
    require_overwrite(alpha, beta);
    image x(x_layout, x_data), y(y_layout, y_data);
    return queue_for(handle, [=, lrn = window(descriptor)] {
        for (int p = 0; p < x.pixels; p++)
            for (int c = 0; c < x.channels; c++)
                y(p, c) = x(p, c) / pow(lrn.base(x, p, c), lrn.beta);
    });
}

cudnnStatus_t cudnnLRNCrossChannelBackward(cudnnHandle_t handle, cudnnLRNDescriptor_t descriptor,
                                           cudnnLRNMode_t, const void *alpha,
                                           cudnnTensorDescriptor_t y_layout, const void *y_data,
                                           cudnnTensorDescriptor_t dy_layout, const void *dy_data,
                                           cudnnTensorDescriptor_t x_layout, const void *x_data,
                                           const void *beta, cudnnTensorDescriptor_t dx_layout,
                                           void *dx_data) {
    STANDIN_CALL();
    if (refuses("normalization")) return CUDNN_STATUS_NOT_SUPPORTED;
    require_overwrite(alpha, beta);
    image x(x_layout, x_data), y(y_layout, y_data), dx(dx_layout, dx_data), dy(dy_layout, dy_data);
    return queue_for(handle, [=, lrn = window(descriptor)] {
        for (int p = 0; p < x.pixels; p++)
            for (int c = 0; c < x.channels; c++) {
                double total = dy(p, c) / pow(lrn.base(x, p, c), lrn.beta);
                for (int near = lrn.first(c); near < lrn.end(x, c); near++)
                    total -= 2 * lrn.alpha * lrn.beta / lrn.size * x(p, c) * dy(p, near) *
                             y(p, near) / lrn.base(x, p, near);
                dx(p, c) = total;
            }
    });
}

cudnnStatus_t cudnnBatchNormalizationForwardTraining(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void *alpha, const void *beta,
    cudnnTensorDescriptor_t x_layout, const void *x_data, cudnnTensorDescriptor_t y_layout,
    void *y_data, cudnnTensorDescriptor_t per_channel, const void *scale_data,
    const void *bias_data, double factor, void *mean_data, void *variance_data, double epsilon,
    void *saved_mean, void *saved_inverse) {
    STANDIN_CALL();
    if (refuses("normalization")) return CUDNN_STATUS_NOT_SUPPORTED;
    require_overwrite(alpha, beta);
    if (mode != CUDNN_BATCHNORM_SPATIAL || saved_mean || saved_inverse) die("not modelled");
    image x(x_layout, x_data), y(y_layout, y_data);
    image scale(per_channel, scale_data), bias(per_channel, bias_data);
    image mean(per_channel, mean_data), variance(per_channel, variance_data);
    if (scale.pixels != 1 || scale.channels != x.channels) return CUDNN_STATUS_BAD_PARAM;
    return queue_for(handle, [=] {
        for (int c = 0; c < x.channels; c++) {
            moments batch(x, c, epsilon);
            double unbiased = batch.variance * x.pixels / (x.pixels - 1);
            mean(0, c) = (1 - factor) * mean(0, c) + factor * batch.mean;
            variance(0, c) = (1 - factor) * variance(0, c) + factor * unbiased;
            for (int p = 0; p < x.pixels; p++)
                y(p, c) = scale(0, c) * (x(p, c) - batch.mean) / batch.deviation + bias(0, c);
        }
    });
}

cudnnStatus_t cudnnBatchNormalizationBackward(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void *alpha, const void *beta,
    const void *parameter_alpha, const void *parameter_beta, cudnnTensorDescriptor_t x_layout,
    const void *x_data, cudnnTensorDescriptor_t dy_layout, const void *dy_data,
    cudnnTensorDescriptor_t dx_layout, void *dx_data, cudnnTensorDescriptor_t per_channel,
    const void *scale_data, void *dscale_data, void *dbias_data, double epsilon,
    const void *saved_mean, const void *saved_inverse) {
    STANDIN_CALL();
    if (refuses("normalization")) return CUDNN_STATUS_NOT_SUPPORTED;
    require_overwrite(alpha, beta);
    require_overwrite(parameter_alpha, parameter_beta);
    if (mode != CUDNN_BATCHNORM_SPATIAL || saved_mean || saved_inverse) die("not modelled");
    image x(x_layout, x_data), dy(dy_layout, dy_data), dx(dx_layout, dx_data);
    image scale(per_channel, scale_data), dscale(per_channel, dscale_data);
    image dbias(per_channel, dbias_data);
    return queue_for(handle, [=] {
        for (int c = 0; c < x.channels; c++) {
            moments batch(x, c, epsilon);
            auto normalized = [&](int p) { return (x(p, c) - batch.mean) / batch.deviation; };
            double plain = 0, weighted = 0;
            for (int p = 0; p < x.pixels; p++)
                plain += dy(p, c), weighted += dy(p, c) * normalized(p);
            dbias(0, c) = plain, dscale(0, c) = weighted;
            for (int p = 0; p < x.pixels; p++)
                dx(p, c) = scale(0, c) / batch.deviation *
                           (dy(p, c) - (plain + weighted * normalized(p)) / x.pixels);
        }
    });
}

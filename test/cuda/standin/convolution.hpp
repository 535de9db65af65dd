/* What a convolution's operation graph computes. */
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace standin {

/* Axes are n, c and three spatial ones. */
struct tensor {
    void *data;
    bool is_bf16;
    std::array<int64_t, 5> dims, strides;
};

struct convolution {
    enum { FORWARD, DATA_GRADIENT, FILTER_GRADIENT } direction;
    tensor x, w, y;
    std::array<int64_t, 3> pad, stride, dilation;
    float alpha, beta;
    bool is_tf32;
    std::optional<tensor> bias;
    bool relu, keeps_nan; /* in the ReLU */

    void run() const;
};

} // namespace standin

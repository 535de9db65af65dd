/* The real cuDNN, which checks descriptors and builds plans without a GPU. */
#pragma once

#include <cudnn.h>

#include "standin.hpp"

struct cudnnContext {
    cudaStream_t stream;
};

namespace standin {

void *real_cudnn_symbol(const char *name);

cudnnStatus_t queue_for(cudnnHandle_t handle, std::function<void()> work, int cost = 1);

} // namespace standin

#define REAL(function) ((decltype(&function))standin::real_cudnn_symbol(#function))

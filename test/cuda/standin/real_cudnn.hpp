/* The real cuDNN, which checks descriptors and builds plans without a GPU. */
#pragma once

#include <cudnn.h>

#include "standin.hpp"

struct cudnnContext {
    cudaStream_t stream;
};

extern "C" [[gnu::weak]] void __lsan_disable();
extern "C" [[gnu::weak]] void __lsan_enable();

namespace standin {

void *real_cudnn_symbol(const char *name);

/* Without a driver cuDNN leaks memory, which LeakSanitizer is told to overlook. */
template <typename Function> struct real_call {
    Function function;

    template <typename... Arguments> auto operator()(Arguments... arguments) const {
        struct pause {
            pause() {
                if (__lsan_disable) __lsan_disable();
            }
            ~pause() {
                if (__lsan_enable) __lsan_enable();
            }
        } paused;
        return function(arguments...);
    }
};

cudnnStatus_t queue_for(cudnnHandle_t handle, std::function<void()> work, int cost = 1);

} // namespace standin

#define REAL(function)                                                                             \
    standin::real_call<decltype(&function)> {                                                      \
        (decltype(&function))standin::real_cudnn_symbol(#function)                                 \
    }

/* A host stand-in for the NVIDIA driver, the CUDA runtime, cuBLAS, and cuDNN's execution calls.
 * With its folder on LD_LIBRARY_PATH, the real CUDA module runs with no GPU. It is as strict as
 * CUDA's rules allow, so that a mistake gives a wrong answer or a crash. For one thread.
 *
 * Device memory faults when the host touches it, and ends at a guard page. Work runs only when the
 * host waits for it. A capture freezes arguments, and fails on an allocation, a wait or a stream
 * that was not joined. Pinning holds on to shared pages, whatever is mapped at their address later.
 * TF32 and bfloat16 engines round their inputs, and a fused ReLU makes 0 of NaN unless its engine
 * promises otherwise.
 *
 *   STANDIN_SCHEDULE   lazy (the default) or eager; see is_eager
 *   STANDIN_GPUS       a list of h100 (the default), a100 and t4
 *   STANDIN_REFUSE     a list of pinning, capture, graphs, fusion, channels-last, convolution and
 *                      normalization, to force the other paths
 *   STANDIN_MEMORY_MB  the device's memory
 *   STANDIN_DRIVER     the driver's version
 *   STANDIN_FAULT_AT   the number of a graph launch that faults
 *   STANDIN_DRY        skips the arithmetic
 *   STANDIN_TRACE      a folder for a list of each process's calls */
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace standin {

/* The value of STANDIN_<name>. */
std::string setting(const char *name, const char *otherwise = "");

/* Whether STANDIN_REFUSE names this. */
bool refuses(const char *feature);

/* The lazy schedule runs only what a wait needs, as late as it can. The eager one runs everything
 * that is queued, side streams first, and blocks and threads backwards. */
bool is_eager();

/* Whether arithmetic is skipped, for nets that would take too long. */
bool is_dry();

/* Adds a line to this process's file in the folder STANDIN_TRACE. */
void trace(const std::string &line);

[[noreturn]] void die(const std::string &why);

struct model {
    const char *key, *name;
    int capability, multiprocessors, shared_kb, cache_mb;
    size_t memory_mb;
};
const model &current_gpu();

/* Queues work that takes `cost` ticks of the clock that events read. */
cudaError_t queue(cudaStream_t stream, std::function<void()> work, int cost = 1);
cudaError_t finish_everything();

bool is_capturing();

/* For a call that a capture forbids: spoils the capture, and returns the error, if there is one. */
cudaError_t forbid_in_capture();

/* Device memory can be touched only while it is open. */
void open_device_memory(bool is_open);
bool is_device_memory(const void *start, size_t bytes);
bool is_pinned_memory(const void *start, size_t bytes); /* at its address for kernels */
void require_device_memory(const void *start, size_t bytes, const std::string &what);

/* To nearest, with this many bits after the point: 10 for TF32, 7 for bfloat16. */
float round_to_bits(float value, int bits);

} // namespace standin

#define STANDIN_CALL() standin::trace(__func__)

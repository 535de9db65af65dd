/* Settings, and the GPUs that the stand-in pretends to have. */
#include <cuda.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "standin.hpp"

namespace standin {

std::string setting(const char *name, const char *otherwise) {
    const char *value = getenv((std::string("STANDIN_") + name).c_str());
    return value ? value : otherwise;
}

bool refuses(const char *feature) {
    return setting("REFUSE").find(feature) != std::string::npos;
}

bool is_eager() {
    return setting("SCHEDULE") == "eager";
}

bool is_dry() {
    return !setting("DRY").empty();
}

void trace(const std::string &line) {
    static const std::string folder = setting("TRACE");
    if (folder.empty()) return;
    static FILE *file = fopen((folder + "/" + std::to_string(getpid())).c_str(), "a");
    if (!file) die("cannot write a trace in " + folder);
    fprintf(file, "%s\n", line.c_str());
    fflush(file);
}

void die(const std::string &why) {
    fprintf(stderr, "CUDA stand-in: %s\n", why.c_str());
    abort();
}

float round_to_bits(float value, int bits) {
    uint32_t word, unit = 1u << (23 - bits);
    memcpy(&word, &value, sizeof word);
    if (value == value) word = (word + unit / 2 - 1 + (word / unit & 1)) & ~(unit - 1);
    memcpy(&value, &word, sizeof word);
    return value;
}

static std::vector<std::string> split(const std::string &list) {
    std::vector<std::string> items;
    std::istringstream stream(list);
    for (std::string item; getline(stream, item, ',');) items.push_back(item);
    return items;
}

static std::vector<const model *> visible_gpus() {
    static const model models[] = {
        {"h100", "NVIDIA H100 80GB HBM3", 90, 132, 227, 50, 81090},
        {"a100", "NVIDIA A100-SXM4-40GB", 80, 108, 163, 40, 40326},
        {"t4", "Tesla T4", 75, 40, 64, 4, 14930},
    };
    std::vector<const model *> installed, visible;
    for (const std::string &key : split(setting("GPUS", "h100")))
        for (const model &known : models)
            if (key == known.key) installed.push_back(&known);
    const char *chosen = getenv("CUDA_VISIBLE_DEVICES");
    if (!chosen) return installed;
    for (const std::string &item : split(chosen)) {
        size_t number = strtoul(item.c_str(), nullptr, 10);
        if (number >= installed.size()) break;
        visible.push_back(installed[number]);
    }
    return visible;
}

static const model *current;

const model &current_gpu() {
    if (!current) die("no device has been set");
    return *current;
}

static int driver_version() {
    return std::stoi(setting("DRIVER", "13000"));
}

} // namespace standin

using namespace standin;

CUresult cuInit(unsigned) {
    return visible_gpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = driver_version();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = (int)visible_gpus().size();
    return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = driver_version();
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (driver_version() / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
    *count = (int)visible_gpus().size();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    int count = 0;
    if (cudaError_t status = cudaGetDeviceCount(&count)) return status;
    if (device < 0 || device >= count) return cudaErrorInvalidDevice;
    const model &gpu = *visible_gpus()[device];
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "stand-in for %s", gpu.name);
    properties->major = gpu.capability / 10;
    properties->minor = gpu.capability % 10;
    properties->multiProcessorCount = gpu.multiprocessors;
    properties->totalGlobalMem = gpu.memory_mb << 20;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= (int)visible_gpus().size()) return cudaErrorInvalidDevice;
    current = visible_gpus()[device];
    trace(std::string("cudaSetDevice ") + current->key);
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t status) {
    switch (status) {
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorNotSupported: return "operation not supported";
    case cudaErrorInsufficientDriver: return "the driver is older than the runtime";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorStreamCaptureUnsupported: return "not permitted during a capture";
    case cudaErrorStreamCaptureInvalidated: return "the capture was spoilt";
    case cudaErrorStreamCaptureUnjoined: return "a captured stream was not joined";
    case cudaErrorStreamCaptureIsolation: return "a capture waits for work outside it";
    case cudaErrorCapturedEvent: return "the event was last recorded in a capture";
    default: return "error in the CUDA stand-in";
    }
}

/* Stands in for libnvidia-ml.so.1: a busy GPU, and one that gives no rates, as under MIG. */
#include <stdint.h>
#include <stdio.h>

enum { NOT_SUPPORTED = 3 };
static int devices[2];

int nvmlInit_v2(void) {
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = &devices[index];
    return 0;
}

int nvmlDeviceGetName(void *device, char *name, unsigned room) {
    snprintf(name, room, "Stand-in %d", device != devices);
    return 0;
}

int nvmlDeviceGetUtilizationRates(void *device, unsigned gpu_and_memory[2]) {
    gpu_and_memory[0] = 75;
    gpu_and_memory[1] = 10;
    return device == devices ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(void *device, uint64_t total_free_and_used[3]) {
    (void)device;
    total_free_and_used[0] = UINT64_C(80) << 30;
    total_free_and_used[1] = UINT64_C(60) << 30;
    total_free_and_used[2] = UINT64_C(20) << 30;
    return 0;
}

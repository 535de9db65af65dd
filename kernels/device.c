#include "kernels/device.h"

#include <stdio.h>

#include "kernels/cuda_loader.h"

const char *const mn_device_kind_names[] = {"auto", "cpu", "gpu", NULL};

static int open_gpu(const struct mn_device_config *config, const struct mn_cuda_module **module,
                    struct mn_device **out, struct mn_error *err) {
    struct mn_cuda_driver driver;
    MN_TRY(mn_cuda_find_gpus(&driver, err));
    MN_TRY(mn_cuda_load_module(module, err));
    return (*module)->backend->open(config, out, err);
}

int mn_device_open(const struct mn_device_config *config, struct mn_device **out,
                   struct mn_error *err) {
    const struct mn_cuda_module *module = NULL;
    struct mn_error no_gpu = {0};
    if (config->kind != MN_DEVICE_CPU && open_gpu(config, &module, out, &no_gpu) == MN_OK)
        return MN_OK;
    if (config->kind == MN_DEVICE_GPU) {
        *err = no_gpu;
        return mn_error_prefix(err, "--device gpu");
    }
    MN_TRY(mn_cpu_backend.open(config, out, err));
    snprintf((*out)->why_no_gpu, sizeof(*out)->why_no_gpu, "%s", no_gpu.text);
    (*out)->gpu_would_not_open = module != NULL;
    return MN_OK;
}

void mn_device_close(struct mn_device *device) {
    if (device) device->backend->close(device);
}

const char *mn_device_description(const struct mn_device *device) {
    return device->description;
}

bool mn_device_is_gpu(const struct mn_device *device) {
    return device->is_gpu;
}

const char *mn_device_why_no_gpu(const struct mn_device *device) {
    return device->why_no_gpu[0] ? device->why_no_gpu : NULL;
}

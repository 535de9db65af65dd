#include "kernels/device.h"

#include <stdio.h>

#include "kernels/cuda_loader.h"

const char *const mn_device_kind_names[] = {"auto", "cpu", "gpu", NULL};

static int open_gpu(const struct mn_device_config *config, struct mn_device **out,
                    struct mn_error *err) {
    struct mn_cuda_driver driver;
    const struct mn_cuda_module *module;
    MN_TRY(mn_cuda_find_gpus(&driver, err));
    MN_TRY(mn_cuda_load_module(&module, err));
    return module->backend->open(config, out, err);
}

int mn_device_open(const struct mn_device_config *config, struct mn_device **out,
                   struct mn_error *err) {
    if (config->kind == MN_DEVICE_GPU)
        return open_gpu(config, out, err) == MN_OK ? MN_OK : mn_error_prefix(err, "--device gpu");
    struct mn_error no_gpu = {0};
    if (config->kind == MN_DEVICE_AUTO && open_gpu(config, out, &no_gpu) == MN_OK) return MN_OK;
    MN_TRY(mn_cpu_backend.open(config, out, err));
    snprintf((*out)->why_no_gpu, sizeof(*out)->why_no_gpu, "%s", no_gpu.text);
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

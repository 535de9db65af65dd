#include "kernels/device.h"

#include "kernels/backend.h"

const char *const mn_device_kind_names[] = {"auto", "cpu", "gpu", NULL};

int mn_device_open(const struct mn_device_config *config, struct mn_device **out,
                   struct mn_error *err) {
    if (config->kind == MN_DEVICE_GPU)
        return mn_fail(err, MN_EDEVICE,
                       "--device gpu: this build has no CUDA module; use --device cpu");
    return mn_cpu_backend.open(config, out, err);
}

void mn_device_close(struct mn_device *device) {
    if (device) device->backend->close(device);
}

const char *mn_device_description(const struct mn_device *device) {
    return device->description;
}

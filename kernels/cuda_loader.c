#include "kernels/cuda_loader.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/text.h"

/* Here, so that the module can link them without the CPU back end. */
const char *const mn_precision_names[] = {"f32", "tf32", "bf16", NULL};

/* From the driver's cuda.h, which a build without the toolkit lacks. */
enum { DRIVER_IS_STUB = 34, DRIVER_NO_DEVICE = 100 };

static int fail_without_gpu(struct mn_error *err) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible)
        return mn_fail(err, MN_EDEVICE, "no GPU is visible with CUDA_VISIBLE_DEVICES=\"%s\"",
                       visible);
    return mn_fail(err, MN_EDEVICE, "no GPU: the NVIDIA driver finds none");
}

int mn_cuda_find_gpus(struct mn_cuda_driver *out, struct mn_error *err) {
    *out = (struct mn_cuda_driver){0};
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!driver) return mn_fail(err, MN_EDEVICE, "no NVIDIA driver: libcuda.so.1 was not found");
    int (*start)(unsigned) = (int (*)(unsigned))dlsym(driver, "cuInit");
    int (*get_version)(int *) = (int (*)(int *))dlsym(driver, "cuDriverGetVersion");
    int (*get_count)(int *) = (int (*)(int *))dlsym(driver, "cuDeviceGetCount");
    int status = start && get_version && get_count ? start(0) : DRIVER_IS_STUB;
    if (status == DRIVER_IS_STUB)
        return mn_fail(err, MN_EDEVICE, "no NVIDIA driver: libcuda.so.1 is only a stub");
    get_version(&out->version);
    if (status == 0) status = get_count(&out->gpu_count);
    if (status != 0 && status != DRIVER_NO_DEVICE)
        return mn_fail(err, MN_EDEVICE,
                       "the NVIDIA driver does not start (CUDA error %d); see nvidia-smi", status);
    return out->gpu_count > 0 ? MN_OK : fail_without_gpu(err);
}

/* Beside the program, as in a build folder, or else where an installation has it. */
static char *module_path(void) {
    const char *chosen = getenv("MONSOON_CUDA_MODULE");
    if (chosen && *chosen) return mn_copy_text(chosen);
    char *program = realpath("/proc/self/exe", NULL);
    char *folder = mn_path_folder(program ? program : ".");
    char *path = mn_format("%s/libmonsoon_cuda.so", folder);
    if (access(path, F_OK) != 0) {
        free(path);
        path = mn_path_absolute(MN_MODULE_FOLDER "/libmonsoon_cuda.so", folder);
    }
    free(folder);
    free(program);
    return path;
}

static int load(const char *path, const struct mn_cuda_module **out, struct mn_error *err) {
    if (access(path, F_OK) != 0)
        return mn_fail(err, MN_EDEVICE,
                       "no CUDA module at %s; build monsoon with the CUDA 13 toolkit and cuDNN 9 "
                       "installed, or give --device cpu",
                       path);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return mn_fail(err, MN_EDEVICE, "the CUDA module does not load: %s", dlerror());
    const struct mn_cuda_module *module = dlsym(library, "mn_cuda_module");
    if (!module || strcmp(module->version, MN_VERSION) != 0 ||
        module->layout != MN_CUDA_MODULE_LAYOUT)
        return mn_fail(err, MN_EDEVICE, "the CUDA module %s is from another build", path);
    *out = module;
    return MN_OK;
}

int mn_cuda_load_module(const struct mn_cuda_module **out, struct mn_error *err) {
    char *path = module_path();
    int code = load(path, out, err);
    free(path);
    return code;
}

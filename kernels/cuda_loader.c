#include "kernels/cuda_loader.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/library.h"
#include "lib/base/text.h"

/* Here, so that the module can link them without the CPU back end. */
const char *const mn_precision_names[] = {"f32", "tf32", "bf16", NULL};

/* From the driver's cuda.h, which a build without the toolkit lacks. */
enum { DRIVER_IS_STUB = 34, DRIVER_NO_DEVICE = 100 };
int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuDeviceGetCount(int *count);

#define SYMBOLS(X) X(cuInit) X(cuDriverGetVersion) X(cuDeviceGetCount)
MN_LIBRARY(driver, "libcuda.so.1", SYMBOLS, NULL);

static int fail_without_gpu(struct mn_error *err) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible)
        return mn_fail(err, MN_EDEVICE, "no GPU is visible with CUDA_VISIBLE_DEVICES=\"%s\"",
                       visible);
    return mn_fail(err, MN_EDEVICE, "no GPU: the NVIDIA driver finds none");
}

int mn_cuda_find_gpus(struct mn_cuda_driver *out, struct mn_error *err) {
    *out = (struct mn_cuda_driver){0};
    int code = mn_library_load(&driver_library, err);
    if (code == MN_EIO)
        return mn_fail(err, MN_EDEVICE, "no NVIDIA driver: libcuda.so.1 was not found");
    int status = code == MN_OK ? driver.cuInit(0) : DRIVER_IS_STUB;
    if (status == DRIVER_IS_STUB)
        return mn_fail(err, MN_EDEVICE, "no NVIDIA driver: libcuda.so.1 is only a stub");
    driver.cuDriverGetVersion(&out->version);
    if (status == 0) status = driver.cuDeviceGetCount(&out->gpu_count);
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
    const struct mn_cuda_module *module = NULL;
    struct mn_library library = {path, (const char *[]){"mn_cuda_module", NULL},
                                 .addresses = &module};
    struct mn_error why;
    if (mn_library_load(&library, &why) == MN_EIO)
        return mn_fail(err, MN_EDEVICE, "the CUDA module does not load: %s", why.text);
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

/* monsoon doctor: what this host can compute on, and with which libraries. */
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "kernels/cuda_loader.h"
#include "lib/base/file.h"
#include "lib/base/library.h"
#include "lib/base/memory.h"

static void print_row(const char *title, const char *text) {
    printf("%-15s%s\n", title, text);
}

/* A library's version is in the name of the file that it was loaded from. */
static int print_library(struct dl_phdr_info *loaded, size_t size, void *unused) {
    static const char *const stems[] = {
        "libzmq",     "libsodium",  "libprotobuf-c", "liblmdb",         "libdnnl",
        "libgomp",    "libjpeg",    "libpng",        "libjansson",      "libcuda.",
        "libcudart",  "libcublas.", "libcudnn.",     "libmonsoon_cuda", "libcurl",
        "libarchive", "libhdf5",    "libmicrohttpd", "libssl"};
    (void)size, (void)unused;
    for (size_t i = 0; i < MN_COUNT(stems); i++) {
        if (strncmp(mn_path_name(loaded->dlpi_name), stems[i], strlen(stems[i])) != 0) continue;
        char *path = realpath(loaded->dlpi_name, NULL);
        printf("  %s\n", path ? path : loaded->dlpi_name);
        free(path);
    }
    return 0;
}

/* Jobs load these only when they need them, which is late to learn that one is missing. */
static int load_libraries(struct mn_error *err) {
    static const char *const names[] = {MN_LOADED_LIBRARIES};
    int code = MN_OK;
    for (size_t i = 0; i < MN_COUNT(names); i++)
        if (mn_library_load(&(struct mn_library){.file = names[i]}, err) != MN_OK) code = err->code;
    return code;
}

static void print_gpus(const struct mn_cuda_module *module, int count) {
    for (int i = 0; i < count; i++) {
        struct mn_gpu_info gpu;
        struct mn_error err;
        printf("GPU %-11d", i);
        if (module->describe(i, &gpu, &err) == MN_OK)
            printf("%s, compute capability %d.%d, %.0f GB\n", gpu.name, gpu.capability_major,
                   gpu.capability_minor, (double)gpu.memory_bytes / 1e9);
        else
            puts(err.text);
    }
}

static void print_cuda(void) {
    struct mn_cuda_driver driver;
    struct mn_error no_gpu, no_module;
    const struct mn_cuda_module *module;
    bool has_gpu = mn_cuda_find_gpus(&driver, &no_gpu) == MN_OK;
    if (driver.version)
        printf("%-15sfor CUDA %d.%d\n", "NVIDIA driver", driver.version / 1000,
               driver.version % 1000 / 10);
    if (!has_gpu) print_row("GPU", no_gpu.text);
    if (mn_cuda_load_module(&module, &no_module) != MN_OK) {
        if (has_gpu) printf("%-15s%d visible\n", "GPU", driver.gpu_count);
        print_row("CUDA module", no_module.text);
        return;
    }
    print_gpus(module, driver.gpu_count);
    struct mn_cuda_versions found = module->versions();
    printf("%-15sCUDA %d.%d, cuBLAS %d.%d.%d, cuDNN %d.%d.%d\n", "CUDA module",
           found.runtime / 1000, found.runtime % 1000 / 10, found.cublas / 10000,
           found.cublas / 100 % 100, found.cublas % 100, found.cudnn / 10000,
           found.cudnn / 100 % 100, found.cudnn % 100);
    struct mn_error no_pinning;
    if (has_gpu)
        print_row("Pinning", module->try_pinning(&no_pinning) == MN_OK ? "works" : no_pinning.text);
}

static int print_device(const char *title, enum mn_device_kind kind, struct mn_error *err) {
    struct mn_device *device;
    MN_TRY(mn_device_open(&(struct mn_device_config){.kind = kind}, &device, err));
    const char *why = mn_device_why_no_gpu(device);
    printf("%-15s%s%s%s\n", title, mn_device_description(device), why ? "; " : "", why ? why : "");
    mn_device_close(device);
    return MN_OK;
}

int mn_command_doctor(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "doctor",
        .synopsis = "",
        .about = "Reports this host's devices, the one that --device auto takes, and the libraries "
                 "in use.",
        .example = "monsoon doctor",
    };
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    print_row("monsoon", MN_VERSION);
    MN_TRY(print_device("--device cpu", MN_DEVICE_CPU, err));
    print_cuda();
    MN_TRY(print_device("--device auto", MN_DEVICE_AUTO, err));
    int code = load_libraries(err);
    puts("Libraries");
    dl_iterate_phdr(print_library, NULL);
    return code;
}

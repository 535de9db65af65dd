#include "cli/daemons/host.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/cuda_loader.h"
#include "lib/base/cgroup.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "proto/message.h"

enum { DRIVER_MS = 60000, LOOK_US = 500 };

/* A child asks, because the driver would cost a daemon hundreds of megabytes for good. */
int mn_host_gpus(void) {
    pid_t child = fork();
    if (child == 0) {
        struct mn_cuda_driver driver;
        struct mn_error err;
        _exit(mn_cuda_find_gpus(&driver, &err) == MN_OK ? MN_MIN(driver.gpu_count, MN_MAX_GPUS)
                                                        : 0);
    }
    int status = 0;
    for (int64_t deadline_ms = mn_now_ms() + DRIVER_MS;
         child > 0 && waitpid(child, &status, WNOHANG) == 0; usleep(LOOK_US)) {
        if (mn_now_ms() < deadline_ms) continue;
        mn_log("the NVIDIA driver does not answer, so no GPU is offered; see nvidia-smi");
        kill(child, SIGKILL);
        return 0;
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

size_t mn_host_memory_bytes(void) {
    size_t physical = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t limit = mn_cgroup_limits("").memory_bytes;
    return MN_MIN(physical, limit);
}

#include "cli/daemons/host.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/cuda_loader.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "proto/message.h"

enum { DRIVER_MS = 60000, LOOK_US = 500, LIMIT_BYTES = 1 << 16 };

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

static size_t lower_to_limit(size_t bytes, const char *path) {
    char *text;
    size_t length;
    int64_t limit;
    struct mn_error ignored;
    if (mn_file_read(path, LIMIT_BYTES, &text, &length, &ignored) != MN_OK) return bytes;
    text[strcspn(text, "\n")] = '\0';
    if (mn_parse_integer(text, &limit) && limit > 0) bytes = MN_MIN(bytes, (size_t)limit);
    free(text);
    return bytes;
}

size_t mn_host_memory_bytes(void) {
    size_t bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE), length;
    bytes = lower_to_limit(bytes, "/sys/fs/cgroup/memory/memory.limit_in_bytes");
    char *groups;
    struct mn_error ignored;
    if (mn_file_read("/proc/self/cgroup", LIMIT_BYTES, &groups, &length, &ignored) != MN_OK)
        return bytes;
    /* Each group above ours may have a limit too. */
    char *group = strstr(groups, "0::/");
    if (group) group[strcspn(group, "\n")] = '\0';
    for (char *end = group ? group + strlen(group) : NULL; end; end = strrchr(group, '/')) {
        *end = '\0';
        char *path = mn_format("/sys/fs/cgroup%s/memory.max", group + strlen("0::"));
        bytes = lower_to_limit(bytes, path);
        free(path);
    }
    free(groups);
    return bytes;
}

#include "lib/base/usage.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

double mn_cpu_seconds(pid_t pid) {
    clockid_t clock = CLOCK_PROCESS_CPUTIME_ID;
    struct timespec spent;
    if ((pid && clock_getcpuclockid(pid, &clock) != 0) || clock_gettime(clock, &spent) != 0)
        return 0;
    return (double)spent.tv_sec + (double)spent.tv_nsec * 1e-9;
}

/* getrusage's figure would include what the process held before its exec. */
uint64_t mn_peak_bytes(pid_t pid) {
    static const char label[] = "VmHWM:";
    char path[40] = "/proc/self/status", line[256];
    if (pid) snprintf(path, sizeof path, "/proc/%d/status", (int)pid);
    FILE *status = fopen(path, "re");
    if (!status) return 0;
    uint64_t bytes = 0;
    while (!bytes && fgets(line, sizeof line, status))
        if (strncmp(line, label, strlen(label)) == 0)
            bytes = 1024 * strtoull(line + strlen(label), NULL, 10);
    fclose(status);
    return bytes;
}

#include "lib/node/gauge.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/usage.h"
#include "lib/node/gpu_gauge.h"

enum { PERIOD_MS = 950 /* just under two heartbeats */ };

struct mn_gauge {
    Mn__Usage usage;
    struct mn_gpu_gauge *gpus;
    int64_t measured_ms; /* 0 at first */
    uint64_t busy_ticks, all_ticks;
    double process_ms;
};

struct mn_gauge *mn_gauge_new(bool reads_gpus) {
    struct mn_gauge *gauge = mn_alloc(1, sizeof *gauge);
    gauge->usage = (Mn__Usage){MN_MESSAGE(usage), .has_cores = true,
                               .cores = (uint32_t)sysconf(_SC_NPROCESSORS_ONLN)};
    if (reads_gpus) gauge->gpus = mn_gpu_gauge_new();
    return gauge;
}

void mn_gauge_free(struct mn_gauge *gauge) {
    if (gauge) mn_gpu_gauge_free(gauge->gpus);
    free(gauge);
}

Mn__Usage *mn_gauge_usage(struct mn_gauge *gauge) {
    return &gauge->usage;
}

/* The start of a file in /proc, which has all that we need. */
struct head {
    char text[512];
};

static bool read_head(const char *path, struct head *head) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t bytes = fd < 0 ? -1 : read(fd, head->text, sizeof head->text - 1);
    if (fd >= 0) close(fd);
    head->text[MN_MAX(bytes, 0)] = '\0';
    return bytes > 0;
}

static void measure_cpu(struct mn_gauge *gauge) {
    enum { IDLE = 3, IO_WAIT = 4, COLUMNS = 8 };
    struct head head;
    if (!read_head("/proc/stat", &head) || strncmp(head.text, "cpu ", 4) != 0) return;
    uint64_t busy = 0, all = 0;
    char *next = head.text + 4;
    for (int column = 0; column < COLUMNS; column++) {
        uint64_t ticks = strtoull(next, &next, 10);
        all += ticks;
        if (column != IDLE && column != IO_WAIT) busy += ticks;
    }
    gauge->usage.has_cpu_busy =
        gauge->all_ticks > 0 && all > gauge->all_ticks && busy >= gauge->busy_ticks;
    if (gauge->usage.has_cpu_busy)
        gauge->usage.cpu_busy =
            MN_MIN((float)(busy - gauge->busy_ticks) / (float)(all - gauge->all_ticks), 1.0f);
    gauge->busy_ticks = busy;
    gauge->all_ticks = all;
}

static bool find_kilobytes(const struct head *head, const char *label, uint64_t *bytes) {
    const char *line = strstr(head->text, label);
    if (line) *bytes = strtoull(line + strlen(label), NULL, 10) * 1024;
    return line != NULL;
}

static void measure_memory(Mn__Usage *usage) {
    struct head head;
    uint64_t available = 0;
    usage->has_memory_used_bytes = usage->has_memory_bytes =
        read_head("/proc/meminfo", &head) &&
        find_kilobytes(&head, "MemTotal:", &usage->memory_bytes) &&
        find_kilobytes(&head, "MemAvailable:", &available);
    usage->memory_used_bytes = usage->memory_bytes - MN_MIN(available, usage->memory_bytes);

    const char *resident = read_head("/proc/self/statm", &head) ? strchr(head.text, ' ') : NULL;
    usage->has_process_memory_bytes = resident != NULL;
    if (!resident) return;
    /* Mapped pages are left out: those of a server's cold rows are the system's page cache. */
    char *mapped;
    uint64_t pages = strtoull(resident, &mapped, 10), mapped_pages = strtoull(mapped, NULL, 10);
    usage->process_memory_bytes =
        (pages - MN_MIN(pages, mapped_pages)) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static void measure_process(struct mn_gauge *gauge, int64_t now_ms) {
    double process_ms = 1e3 * mn_cpu_seconds(0);
    gauge->usage.has_process_cores = gauge->measured_ms != 0;
    gauge->usage.process_cores =
        (float)((process_ms - gauge->process_ms) / (double)(now_ms - gauge->measured_ms));
    gauge->process_ms = process_ms;
}

/* A few are tried, since callers that are turned away free some now and then. */
static void check_descriptors(Mn__Usage *usage) {
    enum { SPARE = 3 };
    int spares[SPARE], count = 0;
    while (count < SPARE && (spares[count] = open("/", O_PATH | O_CLOEXEC)) >= 0) count++;
    struct rlimit limit;
    bool is_reached = count < SPARE && errno == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0;
    while (count > 0) close(spares[--count]);
    if (is_reached && !usage->has_reached_file_limit)
        mn_log("this process " MN_FILE_LIMIT_FORMAT, (uint64_t)limit.rlim_cur);
    usage->has_reached_file_limit = is_reached;
    usage->reached_file_limit = is_reached ? limit.rlim_cur : 0;
}

void mn_gauge_update(struct mn_gauge *gauge, int64_t now_ms) {
    if (gauge->measured_ms && now_ms < gauge->measured_ms + PERIOD_MS) return;
    measure_cpu(gauge);
    measure_memory(&gauge->usage);
    measure_process(gauge, now_ms);
    check_descriptors(&gauge->usage);
    if (gauge->gpus) mn_gpu_gauge_read(gauge->gpus, &gauge->usage);
    gauge->measured_ms = now_ms;
}

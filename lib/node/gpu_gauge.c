#include "lib/node/gpu_gauge.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/background.h"
#include "lib/base/clock.h"
#include "lib/base/library.h"
#include "lib/base/memory.h"

enum { MAX_GPUS = 32, NAME_BYTES = 96, PERIOD_MS = 2000, STALE_MS = 5 * PERIOD_MS };

/* From nvml.h, which a build without the CUDA toolkit lacks. Each call returns 0 on success. */
struct nvml_rates {
    unsigned gpu_percent, memory_percent;
};
struct nvml_memory {
    unsigned long long total, free, used;
};
int nvmlInit_v2(void);
int nvmlDeviceGetCount_v2(unsigned *count);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device);
int nvmlDeviceGetName(void *device, char *name, unsigned name_bytes);
int nvmlDeviceGetUtilizationRates(void *device, struct nvml_rates *rates);
int nvmlDeviceGetMemoryInfo(void *device, struct nvml_memory *memory);

#define SYMBOLS(X)                                                                                 \
    X(nvmlInit_v2)                                                                                 \
    X(nvmlDeviceGetCount_v2)                                                                       \
    X(nvmlDeviceGetHandleByIndex_v2)                                                               \
    X(nvmlDeviceGetName)                                                                           \
    X(nvmlDeviceGetUtilizationRates)                                                               \
    X(nvmlDeviceGetMemoryInfo)

MN_LIBRARY(nvml, "libnvidia-ml.so.1", SYMBOLS, NULL);

struct survey {
    int64_t taken_ms;
    unsigned count;
    Mn__GpuUsage gpus[MAX_GPUS];
    char names[MAX_GPUS][NAME_BYTES];
};

/* The thread may be stuck in the driver, so whichever side lets go last frees this. */
struct mn_gpu_gauge {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int holders;
    struct survey latest;

    struct survey lent; /* the reader's own */
    Mn__GpuUsage *lent_gpus[MAX_GPUS];
};

static void take_survey(struct survey *survey) {
    memset(survey, 0, sizeof *survey);
    if (nvml.nvmlDeviceGetCount_v2(&survey->count) != 0) survey->count = 0;
    survey->count = MN_MIN(survey->count, MAX_GPUS);
    for (unsigned i = 0; i < survey->count; i++) {
        Mn__GpuUsage *gpu = &survey->gpus[i];
        mn__gpu_usage__init(gpu);
        void *device;
        struct nvml_rates rates = {0};
        struct nvml_memory memory = {0};
        if (nvml.nvmlDeviceGetHandleByIndex_v2(i, &device) != 0) continue;
        nvml.nvmlDeviceGetName(device, survey->names[i], NAME_BYTES - 1);
        gpu->has_busy = nvml.nvmlDeviceGetUtilizationRates(device, &rates) == 0; /* not under MIG */
        gpu->busy = (float)rates.gpu_percent / 100;
        gpu->has_memory_used_bytes = gpu->has_memory_bytes =
            nvml.nvmlDeviceGetMemoryInfo(device, &memory) == 0;
        gpu->memory_used_bytes = memory.used;
        gpu->memory_bytes = memory.total;
    }
    survey->taken_ms = mn_now_ms();
}

static void let_go(struct mn_gpu_gauge *gauge) {
    pthread_mutex_lock(&gauge->lock);
    bool is_last = --gauge->holders == 0;
    pthread_cond_signal(&gauge->wake);
    pthread_mutex_unlock(&gauge->lock);
    if (!is_last) return;
    pthread_mutex_destroy(&gauge->lock);
    pthread_cond_destroy(&gauge->wake);
    free(gauge);
}

static void *watch(void *context) {
    struct mn_gpu_gauge *gauge = context;
    struct mn_error err;
    bool is_wanted = mn_library_load(&nvml_library, &err) == MN_OK && nvml.nvmlInit_v2() == 0;
    while (is_wanted) {
        struct survey survey;
        take_survey(&survey);
        int64_t at_ms = survey.taken_ms + PERIOD_MS;
        struct timespec at = {at_ms / 1000, at_ms % 1000 * 1000000};
        pthread_mutex_lock(&gauge->lock);
        gauge->latest = survey;
        if (gauge->holders > 1) pthread_cond_timedwait(&gauge->wake, &gauge->lock, &at);
        is_wanted = gauge->holders > 1;
        pthread_mutex_unlock(&gauge->lock);
    }
    let_go(gauge);
    return NULL;
}

struct mn_gpu_gauge *mn_gpu_gauge_new(void) {
    struct mn_gpu_gauge *gauge = mn_alloc(1, sizeof *gauge);
    pthread_mutex_init(&gauge->lock, NULL);
    mn_condition_init(&gauge->wake);
    gauge->holders = 2;
    pthread_t thread;
    if (pthread_create(&thread, NULL, watch, gauge) == 0)
        pthread_detach(thread);
    else
        gauge->holders = 1;
    return gauge;
}

void mn_gpu_gauge_free(struct mn_gpu_gauge *gauge) {
    if (gauge) let_go(gauge);
}

void mn_gpu_gauge_read(struct mn_gpu_gauge *gauge, Mn__Usage *usage) {
    struct survey *survey = &gauge->lent;
    pthread_mutex_lock(&gauge->lock);
    *survey = gauge->latest;
    pthread_mutex_unlock(&gauge->lock);
    bool is_stale = survey->taken_ms < mn_now_ms() - STALE_MS;
    for (unsigned i = 0; i < survey->count; i++) {
        Mn__GpuUsage *gpu = gauge->lent_gpus[i] = &survey->gpus[i];
        gpu->name = survey->names[i];
        if (is_stale) gpu->has_busy = gpu->has_memory_used_bytes = false;
    }
    usage->gpus = gauge->lent_gpus;
    usage->n_gpus = survey->count;
}

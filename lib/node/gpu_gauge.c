#include "lib/node/gpu_gauge.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum { MAX_GPUS = 32, NAME_BYTES = 96, PERIOD_MS = 2000, STALE_MS = 5 * PERIOD_MS };

/* From nvml.h, which a build without the CUDA toolkit lacks. Each call returns 0 on success. */
struct nvml_rates {
    unsigned gpu_percent, memory_percent;
};
struct nvml_memory {
    unsigned long long total, free, used;
};
struct nvml {
    int (*start)(void);
    int (*count)(unsigned *);
    int (*device)(unsigned, void **);
    int (*name)(void *, char *, unsigned);
    int (*rates)(void *, struct nvml_rates *);
    int (*memory)(void *, struct nvml_memory *);
};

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

static bool load(struct nvml *nvml) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
    return library && (*(void **)&nvml->start = dlsym(library, "nvmlInit_v2")) &&
           (*(void **)&nvml->count = dlsym(library, "nvmlDeviceGetCount_v2")) &&
           (*(void **)&nvml->device = dlsym(library, "nvmlDeviceGetHandleByIndex_v2")) &&
           (*(void **)&nvml->name = dlsym(library, "nvmlDeviceGetName")) &&
           (*(void **)&nvml->rates = dlsym(library, "nvmlDeviceGetUtilizationRates")) &&
           (*(void **)&nvml->memory = dlsym(library, "nvmlDeviceGetMemoryInfo")) &&
           nvml->start() == 0;
}

static void take_survey(const struct nvml *nvml, struct survey *survey) {
    memset(survey, 0, sizeof *survey);
    if (nvml->count(&survey->count) != 0) survey->count = 0;
    survey->count = MN_MIN(survey->count, MAX_GPUS);
    for (unsigned i = 0; i < survey->count; i++) {
        Mn__GpuUsage *gpu = &survey->gpus[i];
        mn__gpu_usage__init(gpu);
        void *device;
        struct nvml_rates rates = {0};
        struct nvml_memory memory = {0};
        if (nvml->device(i, &device) != 0) continue;
        nvml->name(device, survey->names[i], NAME_BYTES - 1);
        gpu->has_busy = nvml->rates(device, &rates) == 0; /* not under MIG */
        gpu->busy = (float)rates.gpu_percent / 100;
        gpu->has_memory_used_bytes = gpu->has_memory_bytes = nvml->memory(device, &memory) == 0;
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
    struct nvml nvml;
    for (bool is_wanted = load(&nvml); is_wanted;) {
        struct survey survey;
        take_survey(&nvml, &survey);
        int64_t at_ms = survey.taken_ms + PERIOD_MS;
        struct timespec at = {at_ms / 1000, at_ms % 1000 * 1000000};
        pthread_mutex_lock(&gauge->lock);
        gauge->latest = survey;
        if (gauge->holders > 1)
            pthread_cond_clockwait(&gauge->wake, &gauge->lock, CLOCK_MONOTONIC, &at);
        is_wanted = gauge->holders > 1;
        pthread_mutex_unlock(&gauge->lock);
    }
    let_go(gauge);
    return NULL;
}

struct mn_gpu_gauge *mn_gpu_gauge_new(void) {
    struct mn_gpu_gauge *gauge = mn_alloc(1, sizeof *gauge);
    pthread_mutex_init(&gauge->lock, NULL);
    pthread_cond_init(&gauge->wake, NULL);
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

/* Choosing and opening the device that a process computes on. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"

struct mn_device;

enum mn_device_kind { MN_DEVICE_AUTO, MN_DEVICE_CPU, MN_DEVICE_GPU };

/* The values of --device, in the order of the enum, ending with NULL. */
extern const char *const mn_device_kind_names[];

/* Of a GPU's convolutions and matrix products. Everything else, and the CPU, is float32. */
enum mn_precision { MN_PRECISION_F32, MN_PRECISION_TF32, MN_PRECISION_BF16 };
extern const char *const mn_precision_names[];

struct mn_device_config {
    enum mn_device_kind kind;
    enum mn_precision precision;
    int threads;        /* for the CPU; 0 means every core that the process may use */
    bool deterministic; /* kernel choice follows from shape, hardware and threads, never timing */
};

/* Use the device only on the thread that opened it. Of several GPUs, a task takes the one that its
 * MONSOON_LOCAL_RANK counts to. */
int mn_device_open(const struct mn_device_config *config, struct mn_device **out,
                   struct mn_error *err);
void mn_device_close(struct mn_device *device);

/* For people: "CPU (oneDNN 2.6.3, AVX2, 2 threads)". */
const char *mn_device_description(const struct mn_device *device);

bool mn_device_is_gpu(const struct mn_device *device);

/* Why MN_DEVICE_AUTO settled for the CPU, or NULL. */
const char *mn_device_why_no_gpu(const struct mn_device *device);

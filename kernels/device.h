/* Choosing and opening the device that a process computes on. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

struct mn_device;

enum mn_device_kind { MN_DEVICE_AUTO, MN_DEVICE_CPU, MN_DEVICE_GPU };

/* The values of --device, in the order of the enum, ending with NULL. */
extern const char *const mn_device_kind_names[];

struct mn_device_config {
    enum mn_device_kind kind;
    int threads;        /* for the CPU; 0 means every core that the process may use */
    bool deterministic; /* kernel choice follows from shape, hardware and threads, never timing */
};

/* Use the device only on the thread that opened it. */
int mn_device_open(const struct mn_device_config *config, struct mn_device **out,
                   struct mn_error *err);
void mn_device_close(struct mn_device *device);

/* For people: "CPU (oneDNN 2.6.3, AVX2, 2 threads)". */
const char *mn_device_description(const struct mn_device *device);

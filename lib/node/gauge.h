/* Measures a host's CPU, memory and GPUs for a node's reports. Part of a daemon's shell. */
#pragma once

#include "proto/message.h"

/* Of a process whose Usage has `reached_file_limit`. */
#define MN_FILE_LIMIT_FORMAT                                                                       \
    "has reached its limit of %" PRIu64 " open files, so new connections wait; raise the hard "    \
    "limit (ulimit -Hn, or systemd's LimitNOFILE)"

struct mn_gauge;

/* GPUs are read through NVML if it is installed, on a thread, since a driver can hang. Call it
 * after mn_signals_open. */
struct mn_gauge *mn_gauge_new(bool reads_gpus);
void mn_gauge_free(struct mn_gauge *gauge);

/* The same address for the gauge's life. What cannot be measured is left out. */
Mn__Usage *mn_gauge_usage(struct mn_gauge *gauge);

/* Call it on every turn of the loop: it measures about once a second. */
void mn_gauge_update(struct mn_gauge *gauge, int64_t now_ms);

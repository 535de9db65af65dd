/* The jobs' charts on disk: FOLDER/job-N holds "MNCHART", a version byte, the XXH3-64 of the rest
 * (little-endian), and a Chart (telemetry.proto). A thread writes them, so that the scheduler does
 * not wait for the disk; a crash costs a running job the last two seconds of its chart. */
#pragma once

#include "scheduler/charts/charts.h"

enum { MN_CHART_VERSION = 1 };

struct mn_chart_store;

int mn_chart_store_open(const char *folder, struct mn_chart_store **out, struct mn_error *err);

/* Writes what is pending. Accepts NULL. */
void mn_chart_store_close(struct mn_chart_store *store);

/* After each step of the core: gives the charts what they want, and takes what has changed. */
void mn_chart_store_exchange(struct mn_chart_store *store, struct mn_charts *charts,
                             int64_t now_ms);

void mn_chart_store_forget(struct mn_chart_store *store, uint64_t job);

/* From any thread: the latest, for mn_message_free. `*out` is NULL if the job has none. */
int mn_chart_store_read(struct mn_chart_store *store, uint64_t job, Mn__Chart **out,
                        struct mn_error *err);

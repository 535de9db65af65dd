/* One job's chart (telemetry.proto), kept to a bounded size by merging its older parts. */
#pragma once

#include "proto/message.h"

enum { MN_CHART_STRETCHES = 512, MN_CHART_FINDINGS = 512, MN_CHART_SCORES = 32 };

/* Release it with mn_message_free. */
Mn__Chart *mn_chart_new(uint64_t first_iteration);

/* Where the chart ends. */
uint64_t mn_chart_end_iteration(const Mn__Chart *chart);

/* The iterations that a new stretch should cover to be as fine as the older ones. */
uint64_t mn_chart_grain(const Mn__Chart *chart);

/* These copy what they are given. A finding replaces one of the same iteration. */
void mn_chart_add_stretch(Mn__Chart *chart, const Mn__Stretch *stretch);
void mn_chart_add_test(Mn__Chart *chart, const Mn__Finding *test);
void mn_chart_add_save(Mn__Chart *chart, const Mn__Finding *save);
void mn_chart_add_times(Mn__Chart *chart, uint32_t rank, const Mn__StepTimes *times);

/* Drops what a rollback to this iteration undoes. Saved models stay, as their files do. */
void mn_chart_rewind(Mn__Chart *chart, uint64_t iteration);

void mn_stretch_extend(Mn__Stretch *stretch, const Mn__Stretch *next);

/* The courses of the running jobs: loss, speed, staleness and tests, in bounded memory. No I/O: the
 * core feeds it, and the shell (chart_store.h) loads and stores it. The core's calls accept NULL.
 */
#pragma once

#include "proto/message.h"

struct mn_charts;

/* `epoch_ms` added to an event's time gives the time since 1970. */
struct mn_charts *mn_charts_new(int64_t epoch_ms);
void mn_charts_free(struct mn_charts *charts);

/* Where a job stands. */
struct mn_chart_moment {
    uint64_t job;
    uint64_t first_iteration;
    uint64_t iteration;  /* if it has fallen, the chart is cut back to it */
    uint64_t elapsed_ms; /* as in the job's totals */
    int64_t now_ms;
};

/* For each report of a task whose job has a ledger, before its facts. `cursor` may be NULL. */
void mn_charts_hear(struct mn_charts *charts, struct mn_chart_moment moment, uint64_t task,
                    const Mn__ChartCursor *cursor);

/* For each fact that finishes work for the first time, after the job has counted it. */
void mn_charts_add(struct mn_charts *charts, struct mn_chart_moment moment, uint32_t rank,
                   const Mn__Fact *fact);

/* For scores that come with no work. They join any others of the same iteration. */
void mn_charts_log(struct mn_charts *charts, struct mn_chart_moment moment,
                   const Mn__Readings *readings);

/* For the orders of the one task of a job that is to write its TensorBoard file: what it lacks, or
 * NULL. Borrowed until the next call. */
Mn__ChartNews *mn_charts_news(struct mn_charts *charts, uint64_t job, uint64_t task);

/* For the shell. A job that is heard of for the first time waits to be given its stored chart
 * (taken over), or NULL. Returns that job, or 0. */
uint64_t mn_charts_next_wanted(const struct mn_charts *charts);
void mn_charts_load(struct mn_charts *charts, uint64_t job, Mn__Chart *stored);

/* A chart that has changed, each a few times a second at most; or NULL. Borrowed until the next
 * call. Jobs that have long been silent are dropped here. */
const Mn__Chart *mn_charts_next_changed(struct mn_charts *charts, int64_t now_ms, uint64_t *job,
                                        bool *is_final);

/* Its chart leaves memory once it has been given out. */
void mn_charts_end(struct mn_charts *charts, uint64_t job);

void mn_charts_forget(struct mn_charts *charts, uint64_t job);

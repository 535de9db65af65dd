/* What one process did and when, to be shown in a trace viewer. */
#pragma once

#include <jansson.h>

#include "worker/engine/net/net.h"

struct mn_timeline;

struct mn_timeline *mn_timeline_new(void);
void mn_timeline_free(struct mn_timeline *timeline); /* accepts NULL */

/* Monotonic, and finer than mn_now_us. */
double mn_timeline_now_us(void);

/* A timeline keeps its first spans only, so that a long job's trace still opens. */
bool mn_timeline_is_full(const struct mn_timeline *timeline);

/* The strings are borrowed until the timeline is freed. Spans nest, or do not overlap. */
struct mn_span {
    const char *name, *category;
    const char *detail; /* may be NULL */
    double start_us, duration_us;
};
void mn_timeline_add(struct mn_timeline *timeline, struct mn_span span);

/* Adds a pass's wait for data and its ops end to end, from the times in mn_pass's `op_seconds`. */
void mn_timeline_add_ops(struct mn_timeline *timeline, const struct mn_net *net, double start_us,
                         double data_us, const double *op_seconds);

/* Sets two fields: `spans`, an array of [name, category, detail, start_us, duration_us], and
 * `epoch_us`, which turns those starts into times since 1970. */
void mn_timeline_describe(const struct mn_timeline *timeline, json_t *record);

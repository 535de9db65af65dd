#include "worker/engine/net/timeline.h"

#include <stdlib.h>
#include <time.h>

#include "lib/base/memory.h"
#include "lib/control/job_json.h"

enum { MOST_SPANS = 100000 };

struct mn_timeline {
    struct mn_span *spans;
    size_t count;
};

struct mn_timeline *mn_timeline_new(void) {
    return mn_alloc(1, sizeof(struct mn_timeline));
}

void mn_timeline_free(struct mn_timeline *timeline) {
    if (timeline) free(timeline->spans);
    free(timeline);
}

static double clock_us(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

double mn_timeline_now_us(void) {
    return clock_us(CLOCK_MONOTONIC);
}

bool mn_timeline_is_full(const struct mn_timeline *timeline) {
    return timeline->count >= MOST_SPANS;
}

void mn_timeline_add(struct mn_timeline *timeline, struct mn_span span) {
    MN_APPEND(timeline->spans, timeline->count, span);
}

void mn_timeline_add_ops(struct mn_timeline *timeline, const struct mn_net *net, double start_us,
                         double data_us, const double *op_seconds) {
    /* The wait is counted in whole microseconds. Rounded up, it would push the last op past the
     * end of its step. */
    data_us = data_us > 2 ? data_us - 2 : 0;
    if (data_us > 0)
        mn_timeline_add(timeline, (struct mn_span){"data", "data", NULL, start_us, data_us});
    start_us += data_us;
    const struct mn_program *program = mn_net_program(net);
    for (size_t i = 0; i < program->op_count; i++) {
        const struct mn_op *op = &program->ops[i];
        struct mn_span span = {program->layer_names[op->layer],
                               op->is_backward ? "backward" : "forward", mn_op_name(op->kind),
                               start_us, op_seconds[i] * 1e6};
        if (op->kind == MN_OP_GRADIENT_READY) {
            span.name = span.category = "push";
            span.detail = mn_net_params(net)->params[op->param].layer;
        }
        if (span.duration_us > 0) mn_timeline_add(timeline, span);
        start_us += span.duration_us;
    }
}

void mn_timeline_describe(const struct mn_timeline *timeline, json_t *record) {
    json_t *spans = json_array();
    for (size_t i = 0; i < timeline->count; i++) {
        const struct mn_span *span = &timeline->spans[i];
        json_array_append_new(spans, json_pack("[o s o f f]", mn_json_text(span->name),
                                               span->category, mn_json_text(span->detail),
                                               span->start_us, span->duration_us));
    }
    json_object_set_new(record, "spans", spans);
    json_object_set_new(record, "epoch_us",
                        json_real(clock_us(CLOCK_REALTIME) - mn_timeline_now_us()));
}

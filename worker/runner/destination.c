#include "worker/runner/destination.h"

#include "lib/base/clock.h"
#include "lib/control/control.h"

enum { PATIENCE_MS = 10000 };

static bool has_successor(const Mn__JobStatus *job, const Mn__TaskOrder *order) {
    for (size_t i = 0; i < job->n_tasks; i++) {
        const Mn__TaskStatus *task = job->tasks[i];
        if (task->task > order->task &&
            (task->rank == order->rank || task->attempt > order->attempt))
            return true;
    }
    return false;
}

enum mn_route mn_route_of_stopped_task(const struct mn_cluster *cluster,
                                       const Mn__TaskOrder *order) {
    struct mn_control *control = NULL;
    struct mn_error err;
    const Mn__Response *response;
    Mn__Watch watch = {MN_MESSAGE(watch), .job = order->job, .notes_seen = UINT64_MAX,
                       .has_wants_details = true, .wants_details = true};
    enum mn_route route = MN_ASIDE;
    if (mn_control_open(cluster, &control, &err) == MN_OK &&
        mn_control_ask(control, MN_REQUEST(WATCH, watch, &watch), mn_now_ms() + PATIENCE_MS, -1,
                       &response, &err) == MN_OK)
        route = has_successor(response->job, order) ? MN_TO_ARTIFACT : MN_TO_DESTINATION;
    mn_control_close(control);
    return route;
}

#include "worker/engine/caffe/schedule.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "lib/base/memory.h"

static bool uses(const Caffe__SolverParameter *solver, const char *policy) {
    return strcmp(solver->lr_policy, policy) == 0;
}

int32_t mn_schedule_current_step(const Caffe__SolverParameter *solver,
                                 struct mn_schedule_origin origin, int64_t iterations) {
    int32_t step = origin.current_step;
    if (uses(solver, "step") && iterations > origin.iteration)
        return (int32_t)((iterations - 1) / solver->stepsize);
    if (!uses(solver, "multistep")) return step;
    /* Caffe takes at most one step in an iteration, however many are due. */
    for (int64_t earliest = origin.iteration; (size_t)step < solver->n_stepvalue; step++) {
        int64_t taken_at = MN_MAX(earliest, solver->stepvalue[step]);
        if (taken_at >= iterations) break;
        earliest = taken_at + 1;
    }
    return step;
}

static double factor(const Caffe__SolverParameter *solver, struct mn_schedule_origin origin,
                     int64_t iteration) {
    double gamma = solver->gamma, time = (double)iteration;
    if (uses(solver, "step")) return pow(gamma, floor(time / solver->stepsize));
    if (uses(solver, "multistep"))
        return pow(gamma, mn_schedule_current_step(solver, origin, iteration + 1));
    if (uses(solver, "exp")) return pow(gamma, time);
    if (uses(solver, "inv")) return pow(1 + gamma * time, -solver->power);
    if (uses(solver, "poly"))
        return pow(fmax(1 - time / MN_MAX(solver->max_iter, 1), 0), solver->power);
    if (uses(solver, "sigmoid")) return 1 / (1 + exp(-gamma * (time - solver->stepsize)));
    return 1;
}

float mn_schedule_rate(const Caffe__SolverParameter *solver, struct mn_schedule_origin origin,
                       int64_t iteration) {
    return (float)(solver->base_lr * factor(solver, origin, iteration));
}

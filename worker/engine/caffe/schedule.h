/* Caffe's seven rate policies, as pure functions of the iteration. */
#pragma once

#include <stdint.h>

#include "proto/caffe.pb-c.h"

/* Where the run began: zeros, or the counters of the .solverstate that it resumes. */
struct mn_schedule_origin {
    int64_t iteration;
    int32_t current_step;
};

/* The rate of the update numbered `iteration`, from 0. `solver` has passed mn_solver_spec_read. */
float mn_schedule_rate(const Caffe__SolverParameter *solver, struct mn_schedule_origin origin,
                       int64_t iteration);

/* The `current_step` of a .solverstate written when `iterations` updates are done. */
int32_t mn_schedule_current_step(const Caffe__SolverParameter *solver,
                                 struct mn_schedule_origin origin, int64_t iterations);

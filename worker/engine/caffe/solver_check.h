/* The checks on a solver's own settings. An error names the place where the setting was written. */
#pragma once

#include "proto/caffe.pb-c.h"
#include "worker/engine/caffe/document.h"

/* `solver` is a document's root. Sets both `type` and `solver_type` to the method. */
int mn_solver_check(Caffe__SolverParameter *solver, struct mn_error *err);

/* Fails with the text, at the place of `field`. */
#define mn_solver_refuse(solver, field, err, ...)                                                  \
    (mn_error_set(err, MN_EINVAL, __VA_ARGS__), mn_place_blame(mn_place_of(solver, field), err),   \
     MN_EINVAL)

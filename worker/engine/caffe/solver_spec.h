/* A solver file: read, overridden from the command line, checked, and with its nets found. */
#pragma once

#include <stddef.h>

#include "worker/engine/caffe/net_spec.h"

struct mn_solver_spec;

/* Each override is FIELD=VALUE, with the value in text format (a string's quotes are optional).
 * Every setting that Caffe would refuse, or that would give no usable rate, is refused here. */
int mn_solver_spec_read(const char *path, const char *const *overrides, size_t override_count,
                        struct mn_solver_spec **out, struct mn_error *err);
void mn_solver_spec_free(struct mn_solver_spec *spec);

const Caffe__SolverParameter *mn_solver_spec_settings(const struct mn_solver_spec *spec);

/* The files of its `weights`, in the form of --weights, or NULL. That flag and --snapshot win. */
const char *mn_solver_spec_weights(const struct mn_solver_spec *spec);

/* From `type` or the older `solver_type`. */
Caffe__SolverParameter__SolverType mn_solver_spec_method(const struct mn_solver_spec *spec);

/* The nets belong to the solver spec. Test net i runs test_iter[i] batches. */
const struct mn_net_spec *mn_solver_spec_train_net(const struct mn_solver_spec *spec);
size_t mn_solver_spec_test_net_count(const struct mn_solver_spec *spec);
const struct mn_net_spec *mn_solver_spec_test_net(const struct mn_solver_spec *spec, size_t index);

/* Net 0 is the one to train, and the test nets follow. */
const struct mn_net_spec *mn_solver_spec_net(const struct mn_solver_spec *spec, size_t index);

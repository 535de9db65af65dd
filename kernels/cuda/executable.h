/* The entries of the back-end table that handle programs: see kernels/backend.h. */
#pragma once

#include "kernels/backend.h"

int mn_cuda_load(struct mn_device *device, const struct mn_program *program,
                 struct mn_executable **out, struct mn_error *err);
void mn_cuda_unload(struct mn_executable *executable);
int mn_cuda_run(struct mn_executable *executable, const struct mn_step *step,
                struct mn_fault *fault, struct mn_error *err);
int mn_cuda_time_conversions(struct mn_executable *executable, double *seconds,
                             struct mn_error *err);

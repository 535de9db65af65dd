/* Carries out a `test` or `features` command, or this process's part of one. */
#pragma once

#include "cli/caffe/inference_flags.h"

int mn_inference_command(enum mn_inference_kind kind, const struct mn_usage *usage, int argc,
                         char **argv, struct mn_error *err);

/* What the forks of Caffe add to its files, so that an error can say where a word comes from. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"

/* Returns true, with an error, if that layer type is known to be a fork's. */
bool mn_fork_explain_type(const char *type, struct mn_error *err);

/* The mn_text_explainer of nets and solvers. */
bool mn_fork_explain_field(const char *layer_type, const char *field, struct mn_error *err);

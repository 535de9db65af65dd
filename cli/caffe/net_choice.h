/* The flags that say which of a file's nets a command means. */
#pragma once

#include "cli/flags.h"
#include "worker/engine/caffe/net_spec.h"

struct mn_net_choice {
    const char *model;
    int phase; /* an index into mn_phase_names, and a Caffe__Phase */
    struct mn_words stages;
    int64_t level;
};

extern const char *const mn_phase_names[];

/* clang-format off */
#define MN_NET_RULE_FLAGS(choice) \
    {"stage", "NAME", "A stage, for include and exclude rules; may be repeated", \
     .repeated = &(choice).stages}, \
    {"level", "N", "The level, for include and exclude rules", .integer = &(choice).level, \
     .min = INT32_MIN, .max = INT32_MAX}
/* clang-format on */

/* Stands for a --level that was not given, which leaves the file's own. */
#define MN_NO_LEVEL INT64_MIN

int mn_net_choice_read(const struct mn_net_choice *choice, struct mn_net_spec **out,
                       struct mn_error *err);

/* A solver and its nets, read, planned and checked. `monsoon train` opens one to find mistakes
 * before it starts a cluster, and each task opens the same again. */
#pragma once

#include "client/monsoon.h"
#include "lib/storage/spool.h"
#include "worker/engine/caffe/schedule.h"
#include "worker/engine/caffe/solver_spec.h"
#include "worker/engine/trainer/test_net.h"

struct mn_net_training_options {
    const char *solver_path;
    const char *const *overrides; /* FIELD=VALUE */
    size_t override_count;
    const char *weights_paths, *snapshot_path; /* one at most */
    const char *output_folder;                 /* NULL: that of snapshot_prefix */
    uint64_t default_seed;                     /* if the solver has no random_seed */
    const char *const *tables;                 /* names of Embed layers */
    size_t table_count;
    bool shuffle, is_sync, has_local_steps;
    uint32_t local_steps; /* 0 is auto */
    enum monsoon_codec codec;
    struct mn_device_config device;
};

struct mn_net_training {
    const struct mn_net_training_options *options;
    struct mn_solver_spec *solver;
    const Caffe__SolverParameter *settings;
    enum monsoon_method method;
    uint64_t seed;
    struct mn_schedule_origin origin;
    char *first_weights_paths; /* NULL: the fillers alone */
    char *destination;         /* of the outputs: a path or a URL */
    struct mn_spool *spool;    /* for a URL */
    char *output_folder;       /* where they are written */
    char *snapshot_stem;       /* the path up to "_iter_" */

    struct mn_net *net;
    const struct mn_param_table *params;
    struct mn_tester *test_nets;
    size_t test_net_count;
};

/* `options` outlives the training. */
int mn_net_training_open(const struct mn_net_training_options *options,
                         struct mn_net_training **out, struct mn_error *err);
void mn_net_training_free(struct mn_net_training *training);

/* The slower checks: a sample of the data, and the first weights. `*report`, to
 * be freed, says what the first weights fill, or is NULL. */
int mn_net_training_check(struct mn_net_training *training, char **report, struct mn_error *err);

enum monsoon_rule mn_net_training_rule(const struct mn_net_training *training,
                                       const struct mn_param *param);

/* Returns once the files that were written so far are where the job's outputs belong. */
int mn_net_training_deliver(struct mn_net_training *training, struct mn_error *err);

/* Where a file in the output folder, or NULL, ends up, for people to read. Free it. */
char *mn_net_training_show_output(const struct mn_net_training *training, const char *path);

/* The path of summary.json. Free it. */
char *mn_net_training_summary_path(const struct mn_net_training *training);

/* What every kind of job is told about its size and its training, as flags set it. */
#pragma once

#include "lib/base/error.h"
#include "proto/message.h"

struct mn_job_options {
    int64_t workers, least_workers, servers, least_servers, replicas, checkpoint_s;
    int64_t processes;          /* of each task */
    int64_t staleness, grace_s; /* -1 unless given */
    int is_sync, is_tcp;        /* indexes into the names below */
    bool is_plain;
};
extern const char *const mn_consistency_names[], *const mn_transport_names[];

/* The defaults, or those of a job that is run again. Neither has servers. */
struct mn_job_options mn_job_options_of(const Mn__JobSpec *earlier);

/* Refuses flags that contradict one another. */
int mn_job_options_check(const struct mn_job_options *options, struct mn_error *err);

/* Refuses GPUs for each task that its processes cannot share out. */
int mn_job_options_check_gpus(const struct mn_job_options *options, uint32_t gpus,
                              struct mn_error *err);

/* A spec with no name, user, command or files yet. */
Mn__JobSpec mn_job_options_spec(const struct mn_job_options *options);

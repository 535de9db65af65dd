/* A person's line to the scheduler: a request, sent again until it is answered. */
#pragma once

#include "proto/cluster_file.h"
#include "proto/message.h"

struct mn_control;

int mn_control_open(const struct mn_cluster *cluster, struct mn_control **out,
                    struct mn_error *err);
void mn_control_close(struct mn_control *control);

/* Each gives the job's status, valid until the next call. With no answer by the deadline, or once
 * `wake_fd` (-1 for none) is readable, they return MN_ETIMEOUT; a repeated submission that follows
 * makes no second job. */
struct mn_control_wait {
    int64_t deadline_ms;
    int wake_fd;
};
int mn_control_submit(struct mn_control *control, const Mn__JobSpec *spec,
                      struct mn_control_wait wait, const Mn__JobStatus **status,
                      struct mn_error *err);
int mn_control_watch(struct mn_control *control, uint64_t job, uint64_t notes_seen,
                     struct mn_control_wait wait, const Mn__JobStatus **status,
                     struct mn_error *err);
int mn_control_stop(struct mn_control *control, uint64_t job, struct mn_control_wait wait,
                    const Mn__JobStatus **status, struct mn_error *err);

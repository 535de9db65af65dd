/* Where the outputs of a task that is being stopped may still go. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "proto/message.h"

enum mn_route {
    MN_TO_DESTINATION,
    MN_TO_ARTIFACT, /* a later task writes the same names, and only the artifact store tells the two
                       apart */
    MN_ASIDE, /* the scheduler is silent, so to a folder of the task's own at the destination */
};

/* Asks the scheduler, for a few seconds at most. */
enum mn_route mn_route_of_stopped_task(const struct mn_cluster *cluster,
                                       const Mn__TaskOrder *order);

/* What a worker and a task's runner, two processes of one program, know of each other.
 *
 * They share a packet socket. The worker sends a TaskOrder without its spec when that changes, and
 * the runner a TaskState, the last with the task's end. The socket's end means "stop". */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "proto/cluster_file.h"
#include "proto/message.h"

/* The runner's descriptors: that socket; a file of the briefing and then the whole TaskOrder; and
 * the task's private folder, which is locked for as long as someone answers for it. */
enum { MN_WORKER_FD = 3, MN_BRIEFING_FD, MN_FOLDER_FD };

struct mn_briefing {
    struct mn_cluster cluster;
    char folder[PATH_MAX]; /* absolute, and through no link */
    uid_t user;            /* to become, or 0 */
    uint32_t slot;
    uint32_t threads; /* for a task that reserves no cores; 0 leaves that to the task */
    bool limits_gpus;
    char gpus[4096]; /* the task's CUDA_VISIBLE_DEVICES, if so */
};

/* Neither blocks. mn_packet_receive gives NULL if there is none; `*is_over` if none can come. */
bool mn_packet_send(int socket, const void *message);
void *mn_packet_receive(int socket, const ProtobufCMessageDescriptor *type, bool *is_over);

/* NAME=VALUE, ending with NULL: our defaults, the job's own, and those that say which task it is.
 * No name comes twice. */
char **mn_task_variables(const Mn__TaskOrder *order, const struct mn_briefing *briefing,
                         const char *cluster_path);
void mn_task_variables_free(char **variables);

/* What a worker and a task's runner, two processes of one program, know of each other.
 *
 * They share a packet socket. The worker sends a TaskOrder without its spec when that changes, and
 * the runner a TaskState, the last with the task's end. The socket's end means "stop". An order for
 * task 0 has one address, to which the scheduler has moved. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "lib/transport/cluster_file.h"
#include "proto/message.h"
#include "worker/runner/gpus.h"

/* The runner's descriptors: that socket; a file of the setup and then the whole TaskOrder; and
 * the lock of the task's private folder. */
enum { MN_WORKER_FD = 3, MN_SETUP_FD, MN_LOCK_FD };

enum mn_isolation { MN_ISOLATION_NONE, MN_ISOLATION_LANDLOCK, MN_ISOLATION_NAMESPACES };
enum { MN_EXCEPTIONS_BYTES = 8192, MN_MAX_GRACE_S = 3600, MN_MAX_PROCESSES = 64 };

struct mn_task_setup {
    struct mn_cluster cluster;
    char folder[PATH_MAX]; /* absolute, and through no link */
    uid_t user;            /* to become, or 0 */
    bool guards;           /* the host against the task: see sandbox.h */
    enum mn_isolation isolation;
    /* Variables' names and absolute paths, each after '+' for --share or '-' for --hide and before
     * a NUL. An empty one ends them. */
    char exceptions[MN_EXCEPTIONS_BYTES];
    uint32_t slot;
    uint32_t threads; /* for a task that reserves no cores; 0 leaves that to the task */
    bool limits_gpus;
    char gpus[MN_GPU_LIST_BYTES]; /* the task's CUDA_VISIBLE_DEVICES, if so */
};

/* From SIGTERM to SIGKILL, for a task that is stopped. */
int64_t mn_task_grace_ms(const Mn__JobSpec *spec);

/* Neither blocks. mn_runner_receive gives NULL if there is none; `*is_over` if none can come. */
bool mn_runner_send(int socket, const void *message);
void *mn_runner_receive(int socket, const ProtobufCMessageDescriptor *type, bool *is_over);

/* NAME=VALUE, ending with NULL: our defaults, the job's own, and those that say which task it is.
 * No name comes twice. */
char **mn_task_variables(const Mn__TaskOrder *order, const struct mn_task_setup *setup,
                         const char *cluster_path);

/* Frees a list that ends with NULL, and all in it. Accepts NULL. */
void mn_words_free(char **words);

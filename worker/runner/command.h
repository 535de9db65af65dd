/* Starts a task's process, once its folder is ready. */
#pragma once

#include <sys/types.h>

#include "worker/runner/workspace.h"

/* Our ends of what the task is joined to; -1 where there is none. Only `input` blocks. */
struct mn_command {
    pid_t pid;
    int output, errors;
    int input;    /* for a streamed --input */
    int delivery; /* see view.h */
};

/* Finds a port for a framework's task, and keeps it free until `*holder` is closed. */
int mn_command_reserve_address(const struct mn_cluster *cluster, struct mn_address_text *address,
                               int *holder, struct mn_error *err);

/* `order` is the workspace's, with the other tasks' addresses. The task is killed if the calling
 * thread ends. */
int mn_command_start(struct mn_workspace *workspace, const Mn__TaskOrder *order,
                     struct mn_command *command, struct mn_error *err);

/* The slow work around a task: filling its folder, and delivering its outputs. These calls block,
 * and one thread at a time may make them. A workspace lasts as long as the process.
 *
 * The private folder holds `work`, the task's working directory, and beside it `shipped`,
 * `handoff`, `tmp`, `cache`, a lock and the task's cluster file. */
#pragma once

#include <stdatomic.h>

#include "worker/runner/inputs.h"
#include "worker/runner/log_sender.h"
#include "worker/runner/outputs.h"
#include "worker/runner/task_setup.h"

struct mn_workspace {
    /* Set by the owner; the rest starts as zeros. */
    const struct mn_task_setup *setup;
    const Mn__TaskOrder *order;
    struct mn_log_sender *log_sender;

    char *work_folder;
    struct mn_staged_inputs staging;
    char **withheld; /* NAME=VALUE that are for the task alone */
    size_t withheld_count;
    const char *destination; /* of the outputs, unless the artifact store keeps them */

    struct mn_artifact_client *line;
    char *output_folder, *handoff_folder, *temporary_folder;
    char prefix[24];
    struct mn_outputs *outputs, *handoff;
    struct mn_outputs *strays; /* in the working directory, if that is apart */
    bool has_outputs, was_refused;
    enum mn_route route;

    /* For any thread. */
    atomic_bool is_stopping; /* the owner sets it */
    _Atomic int64_t due_ms;  /* a delivery that is still at the same file by then is stuck */
};

/* Enters the working directory and sets the task's variables. Call it before starting a thread. */
int mn_workspace_enter(struct mn_workspace *workspace, struct mn_error *err);

int mn_workspace_localize(struct mn_workspace *workspace, struct mn_error *err);

/* Call just before the task starts: what is made from then on is an output. */
void mn_workspace_mark_start(struct mn_workspace *workspace);

/* Sets `due_ms` for a file of that size. A delivery does so for each. */
void mn_workspace_expect(struct mn_workspace *workspace, uint64_t bytes);

int mn_workspace_deliver(struct mn_workspace *workspace, enum mn_delivery what,
                         struct mn_error *err);

/* For a task that has succeeded, after its last delivery. */
int mn_workspace_conclude(struct mn_workspace *workspace, struct mn_error *err);

/* The task's own cluster file, made from the worker's. */
int mn_workspace_write_cluster_file(const struct mn_cluster *cluster, uint64_t job,
                                    const char *folder, struct mn_error *err);

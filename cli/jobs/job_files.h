/* What a submission takes along: files are gathered here, then sent to the scheduler's artifact
 * store. */
#pragma once

#include "cli/flags.h"
#include "cli/jobs/bundle.h"
#include "cli/jobs/remote.h"
#include "worker/engine/caffe/net_spec.h"

struct mn_job_files_flags {
    struct mn_words files, archives, inputs;
    const char *input_mode;
};

/* clang-format off */
#define MN_JOB_FILES_FLAGS(flags)                                                                      \
    {"files", "PATH[#NAME]", "A file or folder for each task's folder; may be repeated",           \
     .repeated = &(flags).files},                                                                  \
    {"archives", "PATH[#NAME]", "Likewise, but unpacked there", .repeated = &(flags).archives},    \
    {"input", "URL[#NAME]", "Data for the tasks, from here or a store; may be repeated",           \
     .repeated = &(flags).inputs},                                                                 \
    {"input-mode", "MODE", "For a command: whole (default), divide, list or stream",               \
     .text = &(flags).input_mode}
/* clang-format on */

void mn_job_files_flags_release(struct mn_job_files_flags *flags);

/* Starts zeroed. */
struct mn_job_files {
    Mn__JobFiles *message; /* for the JobSpec; all its parts are from malloc */
    /* A relative --output, which a submitter who waits expects to find filled; or else NULL. */
    const char *home_folder;

    struct mn_bundle bundle;
    size_t earlier_dependencies;
    struct mn_words texts; /* that we have lent out */
};

/* `earlier` is NULL, or the files of a job that is run again. They stay as they were then,
 * but for those that are added again. `output` is the value of --output, or NULL. Release
 * `job_files` whatever this returns. */
int mn_job_files_open(struct mn_job_files *job_files, const Mn__JobFiles *earlier,
                      const struct mn_job_files_flags *flags, const char *output, bool is_builtin,
                      struct mn_error *err);
void mn_job_files_release(struct mn_job_files *job_files);

/* For one of our own tasks. `*task_path` is what the task should open, and belongs to `job_files`.
 * A URL, or a task path from an earlier job, is passed on as it is. */
int mn_job_files_add_file(struct mn_job_files *job_files, const char *path, const char **task_path,
                          struct mn_error *err);

/* Likewise for a value of --weights, which may list several files with commas between. */
int mn_job_files_add_weights(struct mn_job_files *job_files, const char *paths,
                             const char **task_paths, struct mn_error *err);

/* Adds the net's file, and the small files that it names, such as mean files. */
int mn_job_files_add_net(struct mn_job_files *job_files, const struct mn_net_spec *net,
                         struct mn_error *err);

/* Whether `path` is a task path, which means nothing on this machine. */
bool mn_job_files_is_task_path(const char *path);

/* Whether `path` is neither that, nor a URL, nor NULL. */
bool mn_path_is_here(const char *path);

/* Sends what the artifact store lacks. Call it last before submitting. */
int mn_job_files_ship(struct mn_job_files *job_files, const struct mn_remote *remote,
                      struct mn_error *err);

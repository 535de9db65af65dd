#include <pwd.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/process.h"
#include "cli/commands.h"
#include "cli/daemon_flags.h"
#include "cli/host.h"
#include "proto/message.h"
#include "worker/daemon.h"

static int find_user(const char *name, uid_t *user, struct mn_error *err) {
    const struct passwd *entry = getpwnam(name);
    if (!entry) return mn_fail(err, MN_EINVAL, "--task-user: there is no user \"%s\"", name);
    if (entry->pw_uid == geteuid()) return MN_OK;
    if (geteuid() != 0)
        return mn_fail(err, MN_EINVAL, "--task-user: only root can run tasks as another user");
    *user = entry->pw_uid;
    return MN_OK;
}

static bool can_user_access(uid_t user, const char *path, int mode) {
    pid_t child = fork();
    if (child == 0)
        _exit(mn_become_user(user, &(struct mn_error){0}) != MN_OK || access(path, mode));
    int status = 1;
    if (child > 0) waitpid(child, &status, 0);
    return status == 0;
}

static int check_user(const struct mn_worker_options *options, const char *name,
                      struct mn_error *err) {
    if (can_user_access(options->task_user, options->cluster_path, R_OK))
        return mn_fail(err, MN_EINVAL,
                       "--task-user: %s can read %s, so a task could pose as a node; give the file "
                       "to root, with mode 0600",
                       name, options->cluster_path);
    char *folder = options->state_folder ? realpath(options->state_folder, NULL) : NULL;
    int code = MN_OK;
    if (folder && !can_user_access(options->task_user, folder, X_OK))
        code =
            mn_fail(err, MN_EINVAL, "--task-user: %s cannot enter %s, where the tasks' folders go",
                    name, folder);
    free(folder);
    return code;
}

int mn_command_worker(int argc, char **argv, struct mn_error *err) {
    struct mn_node_flags node = {0};
    int64_t slots = mn_core_count(), cores = mn_core_count(), gpus = -1;
    size_t memory_bytes = 0;
    const char *user_name = NULL;
    bool is_private = false;
    const struct mn_flag flags[] = {
        MN_NODE_FLAGS(node),
        {"slots", "N", "How many tasks may run here (default: one a core)", .integer = &slots,
         .min = 1, .max = MN_MAX_WORKERS},
        {"gpus", "G", "The GPUs that tasks may reserve (default: all that are visible)",
         .integer = &gpus, .max = MN_MAX_GPUS},
        {"cores", "C", "Likewise the cores (default: all)", .integer = &cores, .min = 1,
         .max = MN_MAX_CORES},
        {"memory", "SIZE", "Likewise the memory (default: all)", .size = &memory_bytes},
        {"task-user", "NAME", "Run the tasks as this system user; the worker must be root",
         .text = &user_name},
        {"private", .present = &is_private},
        {0},
    };
    const struct mn_usage usage = {
        "worker",
        "--cluster FILE [FLAGS]",
        "Runs a worker, which starts the tasks that the scheduler places on this host.",
        "monsoon worker --cluster cluster.json --slots 4",
        flags,
        NULL};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    uid_t user = 0;
    if (user_name) MN_TRY(find_user(user_name, &user, err));
    struct mn_attendant *attendant;
    MN_TRY(mn_node_open("worker", &node, &attendant, err));
    struct mn_worker_options options = {
        &attendant->cluster,
        attendant->cluster.path,
        (uint32_t)slots,
        .attendant = attendant,
        .quiet = node.quiet,
        .state_folder = node.state_folder,
        .task_user = user,
        .is_private = is_private,
        .capacity = mn_resources((uint32_t)(gpus < 0 ? mn_host_gpus() : gpus), (uint32_t)cores,
                                 memory_bytes ? memory_bytes : mn_host_memory_bytes())};
    if (user) MN_TRY(check_user(&options, user_name, err));
    return mn_worker_run(&options, err);
}

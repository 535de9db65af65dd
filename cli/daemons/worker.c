#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/daemons/daemon_flags.h"
#include "cli/daemons/host.h"
#include "lib/base/log.h"
#include "lib/base/process.h"
#include "proto/message.h"
#include "worker/daemon.h"
#include "worker/runner/isolation/sandbox.h"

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

static int add_exceptions(const struct mn_worker_options *options, char **end, char mark,
                          const struct mn_words *words, struct mn_error *err) {
    const char *flag = mark == '+' ? "--share" : "--hide";
    for (size_t i = 0; i < words->count; i++) {
        const char *word = words->items[i];
        char path[PATH_MAX];
        if (strchr(word, '/') && !realpath(word, path))
            return mn_fail_errno(err, "%s %s", flag, word);
        if (!strchr(word, '/') && !getenv(word))
            return mn_fail(err, MN_EUSAGE,
                           "%s %s: no such variable is set; write a path with a slash", flag, word);
        size_t room = (size_t)(options->exceptions + sizeof options->exceptions - 1 - *end);
        size_t bytes = (size_t)snprintf(*end, room, "%c%s", mark, strchr(word, '/') ? path : word);
        if (bytes >= room)
            return mn_fail(err, MN_EUSAGE, "--share and --hide take %d bytes in all",
                           MN_EXCEPTIONS_BYTES);
        *end += bytes + 1;
    }
    return MN_OK;
}

/* With --task-user the operator has chosen another way to keep tasks from the keys. */
static void choose_isolation(struct mn_worker_options *options) {
    static char own_name[256];
    struct mn_error why;
    options->isolation = mn_sandbox_probe(options->task_user, &why);
    if (options->isolation == MN_ISOLATION_LANDLOCK && !options->quiet)
        mn_log("isolating tasks with Landlock alone (%s)", why.text);
    if (options->isolation != MN_ISOLATION_NONE) return;
    const struct passwd *own = getpwuid(geteuid());
    snprintf(own_name, sizeof own_name, "%s", own ? own->pw_name : "");
    options->sole_user = options->task_user ? NULL : own_name;
    if (options->task_user)
        mn_log("tasks can read one another's files: %s, and there is no Landlock", why.text);
    else
        mn_log("taking only the jobs of \"%s\", since tasks cannot be isolated here: %s, and there "
               "is no Landlock; --trust-tasks takes everyone's",
               own_name, why.text);
}

int mn_command_worker(int argc, char **argv, struct mn_error *err) {
    struct mn_node_flags node = {0};
    int64_t slots = mn_core_count(), cores = mn_core_count(), gpus = -1;
    size_t memory_bytes = 0;
    const char *user_name = NULL;
    bool is_private = false, trusts_tasks = false;
    struct mn_words shared = {0}, hidden = {0};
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
        {"share", "NAME|PATH",
         "A secret variable, or a hidden path with a slash, that tasks may have",
         .repeated = &shared},
        {"hide", "NAME|PATH", "One more that they may not; both may be repeated",
         .repeated = &hidden},
        {"trust-tasks", NULL,
         "Do not isolate tasks: whoever can submit can read all that this user can",
         .present = &trusts_tasks},
        {"private", .present = &is_private},
        {0},
    };
    const struct mn_usage usage = {
        .command = "worker",
        .synopsis = "--cluster FILE [FLAGS]",
        .about = "Runs a worker, which starts the tasks that the scheduler places on this host.",
        .example = "monsoon worker --cluster cluster.json --slots 4",
        .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    if (trusts_tasks && hidden.count)
        return mn_fail(err, MN_EUSAGE, "--hide has no effect with --trust-tasks");
    uid_t user = 0;
    if (user_name) MN_TRY(find_user(user_name, &user, err));
    struct mn_lifecycle *lifecycle;
    MN_TRY(mn_node_open("worker", &node, &lifecycle, err));
    struct mn_worker_options options = {
        &lifecycle->cluster,
        lifecycle->cluster.path,
        (uint32_t)slots,
        .lifecycle = lifecycle,
        .quiet = node.quiet,
        .state_folder = node.state_folder,
        .task_user = user,
        .is_private = is_private,
        .guards = !is_private && !trusts_tasks,
        .capacity = mn_resources((uint32_t)(gpus < 0 ? mn_host_gpus() : gpus), (uint32_t)cores,
                                 memory_bytes ? memory_bytes : mn_host_memory_bytes())};
    char *end = options.exceptions;
    int code = add_exceptions(&options, &end, '+', &shared, err);
    if (code == MN_OK) code = add_exceptions(&options, &end, '-', &hidden, err);
    free(shared.items);
    free(hidden.items);
    MN_TRY(code);
    if (user) MN_TRY(check_user(&options, user_name, err));
    if (options.guards) choose_isolation(&options);
    return mn_worker_run(&options, err);
}

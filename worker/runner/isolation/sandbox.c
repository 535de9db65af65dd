#include "worker/runner/isolation/sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <pwd.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/cache_folder.h"
#include "lib/storage/settings.h"
#include "lib/storage/url.h"
#include "lib/transport/digest.h"
#include "worker/runner/isolation/landlock.h"
#include "worker/runner/isolation/namespaces.h"
#include "worker/runner/isolation/private_paths.h"
#include "worker/runner/isolation/secrets.h"

/* What a task of root's keeps: the use of all users' files, and no power over the sandbox. */
enum {
    KEPT_CAPABILITIES = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER | 1 << CAP_FSETID |
                        1 << CAP_SETUID | 1 << CAP_SETGID
};

static struct {
    const struct mn_task_setup *setup; /* NULL unless it guards */
    const Mn__JobSpec *spec;
    struct mn_path_rules runner_rules, task_rules;
    struct mn_path_rules withheld; /* what the runner can reach, and a command cannot */
    char **task_variables;         /* as for mn_process_spec */
    size_t task_variable_count;
    char *notice;
    bool shares_cache;
    int ruleset, *fds; /* for the task's layer */
} sandbox = {.shares_cache = true};

/* Some hosts let a namespace be made, and then refuse every mount in it. */
static int try_namespaces(uid_t user, struct mn_error *err) {
    signal(SIGCHLD, SIG_DFL);
    if (user) MN_TRY(mn_become_user(user, err));
    prctl(PR_SET_DUMPABLE, 1);
    MN_TRY(mn_namespaces_enter(err));
    return unshare(CLONE_NEWNS) == 0 && mount("none", "/dev", "tmpfs", 0, NULL) == 0
               ? MN_OK
               : mn_fail_errno(err, "cannot mount in a user namespace");
}

enum mn_isolation mn_sandbox_probe(uid_t user, struct mn_error *why) {
    int answer[2];
    mn_error_set(why, MN_EIO, "cannot make a user namespace");
    if (pipe2(answer, O_CLOEXEC) == 0) {
        pid_t child = fork();
        if (child == 0) {
            why->code = try_namespaces(user, why);
            _exit(write(answer[1], why, sizeof *why) < 0);
        }
        close(answer[1]);
        if (read(answer[0], why, sizeof *why) != sizeof *why) why->code = MN_EIO;
        close(answer[0]);
        if (child > 0) waitpid(child, NULL, 0);
    }
    return why->code == MN_OK             ? MN_ISOLATION_NAMESPACES
           : mn_landlock_can_hide_files() ? MN_ISOLATION_LANDLOCK
                                          : MN_ISOLATION_NONE;
}

/* What the operator has said of a variable, with --share or --hide: '+', '-' or 0. */
static char exception_for(const char *variable) {
    size_t bytes = strcspn(variable, "=");
    for (const char *word = sandbox.setup->exceptions; *word; word += strlen(word) + 1)
        if (strncmp(word + 1, variable, bytes) == 0 && !word[1 + bytes]) return *word;
    return 0;
}

/* Ends with NULL. */
static char **name_secret_variables(void) {
    char **names = NULL;
    size_t count = 0;
    for (char **variable = environ; *variable; variable++) {
        char exception = exception_for(*variable);
        if (exception ? exception == '-' : mn_variable_is_secret(*variable))
            MN_APPEND(names, count, mn_format("%.*s", (int)strcspn(*variable, "="), *variable));
    }
    MN_APPEND(names, count, NULL);
    return names;
}

static const char *find_job_variable(bool (*is_wanted)(const char *)) {
    for (size_t i = 0; i < sandbox.spec->n_variables; i++)
        if (is_wanted(sandbox.spec->variables[i])) return sandbox.spec->variables[i];
    return NULL;
}

static bool job_sets(const char *name) {
    for (size_t i = 0; i < sandbox.spec->n_variables; i++) {
        const char *variable = sandbox.spec->variables[i];
        if (strncmp(variable, name, strlen(name)) == 0 && variable[strlen(name)] == '=')
            return true;
    }
    return false;
}

static bool could_run_code(const char *variable) {
    return !mn_variable_is_harmless(variable);
}

/* Such a file may be any in the cache, or have the runner start a program. */
static bool names_settings_file(const char *variable) {
    return mn_variable_steers_stores(variable) && strstr(variable, "_FILE=") &&
           strncmp(variable, "SSL_", strlen("SSL_")) != 0;
}

/* Any of our commands can be a job's, and some of them run programs. */
static bool runs_only_our_code(void) {
    const Mn__JobSpec *spec = sandbox.spec;
    return spec->is_builtin && !find_job_variable(could_run_code) &&
           (strcmp(spec->command[0], "trainer") == 0 || strcmp(spec->command[0], "test") == 0 ||
            strcmp(spec->command[0], "features") == 0);
}

/* A job that says where requests go would get the credentials sent to itself. A net can name any
 * file as its data and have lines of it quoted in an error, so our own tasks get those in files
 * only for the user who could read them anyway. */
static void plan_credentials(bool is_own_users) {
    const char *steering = find_job_variable(mn_variable_steers_stores);
    char **names = name_secret_variables();
    mn_rule_store_credentials(&sandbox.runner_rules, names, steering ? MN_HIDDEN : MN_READ_ONLY);
    mn_rule_store_credentials(&sandbox.withheld, names, MN_HIDDEN);
    if (!is_own_users || !runs_only_our_code())
        mn_rule_store_credentials(&sandbox.task_rules, names, MN_HIDDEN);
    bool has_store_secrets = false;
    for (char **name = names; *name; free(*name++)) {
        has_store_secrets |= strncmp(*name, "AWS_", 4) == 0 || strstr(*name, "WEBHDFS");
        if (steering) unsetenv(*name);
        if (!runs_only_our_code() && !job_sets(*name))
            MN_APPEND(sandbox.task_variables, sandbox.task_variable_count, mn_copy_text(*name));
    }
    free(names);
    if (!steering) setenv(MN_LENT_CREDENTIALS, "1", 1);
    if (!runs_only_our_code())
        MN_APPEND(sandbox.task_variables, sandbox.task_variable_count,
                  mn_copy_text(MN_LENT_CREDENTIALS));
    if (steering && has_store_secrets)
        sandbox.notice = mn_format("the job sets %.*s, so the worker's credentials are not used",
                                   (int)strcspn(steering, "="), steering);
}

/* Libraries keep what they download under XDG_CACHE_HOME, so each person has one of their own. */
static void plan_persons_cache(const char *root, bool is_own_users) {
    const char *user = sandbox.spec->user;
    char *all = mn_format("%s/people", root);
    char *own =
        mn_format("%s/%.32s", all, mn_digest_text(mn_digest_of(user, strlen(user)).bytes).text);
    mkdir(all, 0700);
    mn_path_rules_set(&sandbox.runner_rules, all, MN_HIDDEN);
    bool needs_own = !is_own_users || sandbox.setup->isolation == MN_ISOLATION_LANDLOCK;
    if (needs_own && (mkdir(own, 0700) == 0 || errno == EEXIST)) {
        mn_path_rules_set(&sandbox.runner_rules, own, MN_OPEN);
        if (!job_sets("XDG_CACHE_HOME"))
            MN_APPEND(sandbox.task_variables, sandbox.task_variable_count,
                      mn_format("XDG_CACHE_HOME=%s", own));
    }
    free(own);
    free(all);
}

/* The cache has what other jobs fetched with their credentials. Our own code asks the store, with
 * this job's, before it takes anything from there. */
static void plan_cache(bool is_own_users) {
    char *cache;
    if (mn_cache_folder_find(&cache, &(struct mn_error){0}) != MN_OK) return;
    char *root = mn_path_folder(cache), *own = mn_format("%s/cache", sandbox.setup->folder);
    bool runner_has_it = !find_job_variable(names_settings_file);
    sandbox.shares_cache = runs_only_our_code();
    mn_path_rules_set(&sandbox.runner_rules, cache, runner_has_it ? MN_OPEN : MN_HIDDEN);
    mn_path_rules_set(&sandbox.withheld, cache, MN_HIDDEN);
    setenv("MONSOON_CACHE", runner_has_it ? root : own, 1);
    if (!sandbox.shares_cache) mn_path_rules_set(&sandbox.task_rules, cache, MN_HIDDEN);
    if (!sandbox.shares_cache && !job_sets("MONSOON_CACHE"))
        MN_APPEND(sandbox.task_variables, sandbox.task_variable_count,
                  mn_format("MONSOON_CACHE=%s", own));
    plan_persons_cache(root, is_own_users);
    free(own);
    free(root);
    free(cache);
}

static void open_in_both_layers(const char *path) {
    mn_path_rules_set(&sandbox.runner_rules, path, MN_OPEN);
    mn_path_rules_set(&sandbox.task_rules, path, MN_OPEN);
    mn_path_rules_set(&sandbox.withheld, path, MN_OPEN);
}

static void plan_exceptions(void) {
    for (const char *word = sandbox.setup->exceptions; *word; word += strlen(word) + 1) {
        if (word[1] == '/' && *word == '+') open_in_both_layers(word + 1);
        if (word[1] == '/' && *word == '-')
            mn_path_rules_set(&sandbox.runner_rules, word + 1, MN_HIDDEN);
    }
}

/* The runner keeps its capabilities, to make the task's layer, and hands none of them on. */
static void limit_inheritance(void) {
    for (int capability = 0; capability < 64; capability++)
        if (!((uint64_t)KEPT_CAPABILITIES >> capability & 1)) prctl(PR_CAPBSET_DROP, capability);
}

static int isolate_runner(const char *tasks_folder, struct mn_error *err) {
    const struct mn_path_rules *rules = &sandbox.runner_rules;
    bool uses_namespaces = sandbox.setup->isolation == MN_ISOLATION_NAMESPACES;
    if (uses_namespaces) {
        prctl(PR_SET_DUMPABLE, 1); /* or our ids could not be mapped */
        MN_TRY(mn_namespaces_enter(err));
        int *fds = mn_alloc(rules->count, sizeof *fds);
        const char *path = mn_namespaces_apply(rules, tasks_folder, fds);
        int code = path ? mn_fail_errno(err, "cannot keep %s from the task", path) : MN_OK;
        free(fds);
        MN_TRY(code);
    }
    prctl(PR_SET_DUMPABLE, 0); /* a job's own credential_process runs in this layer */
    limit_inheritance();
    int ruleset;
    MN_TRY(mn_landlock_make(uses_namespaces ? NULL : rules, &ruleset, err));
    if (!mn_landlock_enforce(ruleset)) return mn_fail_errno(err, "cannot isolate the task");
    if (ruleset >= 0) close(ruleset);
    return MN_OK;
}

/* Landlock lets nothing be made beside a hidden path, but opens a folder that is there already. A
 * failure shows later, when the runner tries the folder. */
static void make_output_folder(const char *output) {
    struct mn_error err;
    if (output && *output == '/' && !strstr(output, "/..") &&
        mn_sandbox_check_location(output, &err) == MN_OK)
        mn_make_writable_folder(output, &err);
}

int mn_sandbox_enter(const struct mn_task_setup *setup, const Mn__JobSpec *spec,
                     struct mn_error *err) {
    if (!setup->guards) return setup->user ? mn_become_user(setup->user, err) : MN_OK;
    sandbox.setup = setup;
    sandbox.spec = spec;
    const struct passwd *own = getpwuid(geteuid());
    bool is_own_users = own && strcmp(own->pw_name, spec->user) == 0;
    char *tasks_folder = mn_path_folder(setup->folder);
    mn_conceal_secret_variables();
    struct mn_path_rules nodes = {0};
    mn_hide_nodes(&nodes, setup->cluster.path, tasks_folder);
    int code = setup->user ? mn_become_user(setup->user, err) : MN_OK;
    if (code == MN_OK) {
        /* Of two rules for one path the later holds, so the keys come after what might name them.
         */
        plan_credentials(is_own_users);
        mn_hide_user(&sandbox.runner_rules);
        for (size_t i = 0; i < nodes.count; i++)
            mn_path_rules_set(&sandbox.runner_rules, nodes.items[i].path, MN_HIDDEN);
        plan_cache(is_own_users);
        plan_exceptions();
        mn_path_rules_set(&sandbox.runner_rules, tasks_folder, MN_HIDDEN);
        open_in_both_layers(setup->folder);
        make_output_folder(spec->job_files->output);
    }
    if (code == MN_OK && setup->isolation != MN_ISOLATION_NONE)
        code = isolate_runner(tasks_folder, err);
    mn_path_rules_release(&nodes);
    free(tasks_folder);
    return code;
}

const char *mn_sandbox_notice(void) {
    return sandbox.notice;
}

bool mn_sandbox_shares_cache(void) {
    return sandbox.shares_cache;
}

int mn_sandbox_check_file(int fd, struct mn_error *err) {
    if (!sandbox.setup) return MN_OK;
    char link[40], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && !mn_path_is_within(path, "/proc") &&
        mn_path_rules_access(&sandbox.withheld, path) != MN_HIDDEN &&
        mn_path_rules_access(&sandbox.runner_rules, path) != MN_HIDDEN)
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s is hidden from tasks; see `monsoon worker --share`", path);
}

int mn_sandbox_check_location(const char *location, struct mn_error *err) {
    if (mn_url_is_remote(location)) return MN_OK;
    char *way = mn_url_local_path(location);
    int fd;
    while ((fd = open(way, O_PATH | O_CLOEXEC)) < 0 && strrchr(way, '/')) *strrchr(way, '/') = '\0';
    int code = fd >= 0 ? mn_sandbox_check_file(fd, err) : MN_OK;
    if (fd >= 0) close(fd);
    free(way);
    return code;
}

/* In the task's folder such an input is only a link to its owner's files. */
static void protect_inputs(void) {
    const Mn__JobFiles *job_files = sandbox.spec->job_files;
    for (size_t i = 0; !sandbox.spec->is_builtin && i < job_files->n_dependencies; i++) {
        const Mn__Dependency *dependency = job_files->dependencies[i];
        if (dependency->is_shipped || mn_url_is_remote(dependency->location)) continue;
        char *path = mn_url_local_path(dependency->location);
        if (mn_sandbox_check_location(path, &(struct mn_error){0}) == MN_OK)
            mn_path_rules_set(&sandbox.task_rules, path, MN_READ_ONLY);
        free(path);
    }
}

/* After the fork. Without its capabilities, the task cannot take the mounts away, nor look into the
 * runner, which has more. */
static bool isolate_task(void) {
    if (sandbox.fds && mn_namespaces_apply(&sandbox.task_rules, NULL, sandbox.fds)) return false;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    if (syscall(SYS_capget, &header, sets) != 0) return false;
    uint32_t kept = geteuid() == 0 ? sets[0].permitted & KEPT_CAPABILITIES : 0;
    sets[0] = (struct __user_cap_data_struct){kept, kept, 0};
    sets[1] = (struct __user_cap_data_struct){0};
    return syscall(SYS_capset, &header, sets) == 0 && mn_landlock_enforce(sandbox.ruleset);
}

int mn_sandbox_start(struct mn_process_spec process, pid_t *pid, struct mn_error *err) {
    if (!sandbox.setup) return mn_process_start(&process, pid, err);
    enum mn_isolation isolation = sandbox.setup->isolation;
    if (isolation != MN_ISOLATION_NONE) {
        protect_inputs();
        const struct mn_path_rules *rules = &sandbox.task_rules;
        MN_TRY(mn_landlock_make(isolation == MN_ISOLATION_LANDLOCK ? rules : NULL, &sandbox.ruleset,
                                err));
        if (isolation == MN_ISOLATION_NAMESPACES) sandbox.fds = mn_alloc(rules->count, sizeof(int));
        process.prepare = isolate_task;
    }
    for (const char *const *variable = process.variables; *variable; variable++)
        MN_APPEND(sandbox.task_variables, sandbox.task_variable_count, mn_copy_text(*variable));
    MN_APPEND(sandbox.task_variables, sandbox.task_variable_count, NULL);
    process.variables = (const char *const *)sandbox.task_variables;
    return mn_process_start(&process, pid, err);
}

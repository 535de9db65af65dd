#include "worker/runner/isolation/private_paths.h"

#include <glob.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/node/key_files.h"

enum { PROCESS_BYTES = 1 << 20, CLUSTER_FILE_BYTES = 4096 };

#define NODE_FILES "{scheduler.json,jobs.mdb*,checkpoints-*,monsoon-task-*}"

/* `folder` is plain text, and `pattern` may have braces. Release the result with globfree. */
static glob_t find(const char *folder, const char *pattern) {
    char *whole = mn_alloc(2 * strlen(folder) + strlen(pattern) + 2, 1), *end = whole;
    for (; *folder; *end++ = *folder++)
        if (strchr("\\*?[{}", *folder)) *end++ = '\\';
    stpcpy(stpcpy(end, "/"), pattern);
    glob_t found = {0};
    glob(whole, GLOB_BRACE | GLOB_NOSORT, NULL, &found);
    free(whole);
    return found;
}

static void set_all(struct mn_path_rules *rules, const char *folder, const char *pattern,
                    enum mn_access access) {
    glob_t found = find(folder, pattern);
    for (size_t i = 0; i < found.gl_pathc; i++) mn_path_rules_set(rules, found.gl_pathv[i], access);
    globfree(&found);
}

/* A task may have closed a folder on the way for a moment, so that we find nothing behind it. */
static void hide_closed_way(struct mn_path_rules *rules, const char *path) {
    char *way = mn_format("%s/", path);
    for (char *slash = way; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        struct stat info;
        if (stat(way, &info) == 0 && S_ISDIR(info.st_mode) && access(way, X_OK) != 0)
            mn_path_rules_set(rules, way, MN_HIDDEN);
    }
    free(way);
}

/* $HOME and the account's own may differ. */
static const char *home(int which) {
    const struct passwd *user = which ? getpwuid(geteuid()) : NULL;
    const char *path = which ? (user ? user->pw_dir : NULL) : getenv("HOME");
    return path && *path ? path : "/nonexistent";
}

static void set_in_homes(struct mn_path_rules *rules, const char *pattern, enum mn_access access) {
    for (int which = 0; which < 2; which++) set_all(rules, home(which), pattern, access);
}

bool mn_is_common_folder(const char *path) {
    struct stat info, other;
    if (stat(path, &info) != 0) return false;
    for (int which = 0; which < 3; which++)
        if (stat(which < 2 ? home(which) : "/", &other) == 0 && other.st_dev == info.st_dev &&
            other.st_ino == info.st_ino)
            return true;
    return (info.st_mode & S_ISVTX) != 0;
}

/* The whole folder if possible, since a rule for a file ends when that file is replaced. */
static void hide_state(struct mn_path_rules *rules, const char *folder) {
    hide_closed_way(rules, folder);
    if (mn_is_common_folder(folder))
        set_all(rules, folder, "{" NODE_FILES ",cluster.json,secrets,vault,charts,monsoon-tasks-*}",
                MN_HIDDEN);
    else
        mn_path_rules_set(rules, folder, MN_HIDDEN);
}

static void hide_states_beside(struct mn_path_rules *rules, const char *path) {
    char *parent = mn_path_folder(path);
    glob_t found = find(parent, "*/" NODE_FILES);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char *folder = mn_path_folder(found.gl_pathv[i]);
        hide_state(rules, folder);
        free(folder);
    }
    globfree(&found);
    free(parent);
}

static char *read_text(const char *path, size_t limit_bytes, size_t *bytes) {
    char *text = NULL;
    return mn_file_read(path, limit_bytes, &text, bytes, &(struct mn_error){0}) == MN_OK ? text
                                                                                         : NULL;
}

static void hide_if_keys(void *rules, const char *path) {
    struct stat info;
    size_t bytes;
    bool is_plain =
        stat(path, &info) == 0 && S_ISREG(info.st_mode) && info.st_size <= CLUSTER_FILE_BYTES;
    char *text = is_plain ? read_text(path, CLUSTER_FILE_BYTES, &bytes) : NULL;
    if (text && strstr(text, "\"monsoon-cluster\"")) mn_path_rules_set(rules, path, MN_HIDDEN);
    free(text);
}

/* Beside it may lie the scheduler's own, and people's credentials. */
static void hide_cluster_file(struct mn_path_rules *rules, const char *path) {
    struct stat info;
    hide_closed_way(rules, path);
    if (stat(path, &info) != 0) return;
    char *folder = S_ISDIR(info.st_mode) ? mn_copy_text(path) : mn_path_folder(path);
    if (S_ISREG(info.st_mode)) mn_path_rules_set(rules, path, MN_HIDDEN);
    glob_t found = find(folder, "*.json");
    for (size_t i = 0; i < found.gl_pathc; i++) hide_if_keys(rules, found.gl_pathv[i]);
    globfree(&found);
    /* The second is how Kubernetes keeps a Secret. */
    found = find(folder, "{jobs.mdb*,..data}");
    if (found.gl_pathc) hide_state(rules, folder);
    globfree(&found);
    free(folder);
}

/* Where an operator is likely to have left a copy. In the folders below, only the usual names are
 * tried, since one of them may be a data set of a million files. */
static void hide_copies(struct mn_path_rules *rules) {
    const char *const places[] = {home(0),    home(1), ".",    "/tmp",
                                  "/var/tmp", "/etc",  "/srv", "/opt"};
    const char *const patterns[] = {"*.json*", "{*,.[!.]*,.config/*}/{cluster,scheduler}.json"};
    for (size_t i = 0; i < MN_COUNT(places) * MN_COUNT(patterns); i++) {
        glob_t found = find(places[i / MN_COUNT(patterns)], patterns[i % MN_COUNT(patterns)]);
        for (size_t j = 0; j < found.gl_pathc; j++) hide_if_keys(rules, found.gl_pathv[j]);
        globfree(&found);
    }
}

/* One of the files in /proc that hold words ended by NULs. */
struct words {
    char *text;
    size_t bytes;
};

static struct words read_words(const char *process, const char *name) {
    char *path = mn_format("%s/%s", process, name);
    struct words words = {0};
    words.text = read_text(path, PROCESS_BYTES, &words.bytes);
    if (!words.text) words.bytes = 0;
    free(path);
    return words;
}

/* The path after `name` or `name=`, as that process meant it; or else NULL. Free it. */
static char *find_path(const char *process, struct words words, const char *name) {
    char *path = NULL;
    size_t bytes = strlen(name);
    for (size_t at = 0; at < words.bytes; at += strlen(words.text + at) + 1) {
        const char *word = words.text + at + strspn(words.text + at, "-");
        if (strncmp(word, name, bytes) != 0 || !strchr("=", word[bytes]) ||
            word + bytes + 1 >= words.text + words.bytes || !word[bytes + 1])
            continue;
        const char *value = word + bytes + 1;
        free(path);
        path = *value == '/' ? mn_copy_text(value) : mn_format("%s/cwd/%s", process, value);
    }
    return path;
}

static void hide_process(struct mn_path_rules *rules, const char *process) {
    struct words arguments = read_words(process, "cmdline");
    size_t second = arguments.bytes ? strlen(arguments.text) + 1 : 0;
    const char *role = second < arguments.bytes ? arguments.text + second : "";
    if (strcmp(role, "scheduler") == 0 || strcmp(role, "server") == 0 ||
        strcmp(role, "worker") == 0) {
        struct words variables = read_words(process, "environ");
        char *state = find_path(process, arguments, "state");
        if (state) hide_state(rules, state);
        char *files[] = {find_path(process, arguments, "cluster"),
                         find_path(process, arguments, "keys"),
                         find_path(process, variables, "MONSOON_CLUSTER")};
        for (size_t i = 0; i < MN_COUNT(files); free(files[i++]))
            if (files[i]) hide_cluster_file(rules, files[i]);
        free(state);
        free(variables.text);
    }
    free(arguments.text);
}

/* A task may run a cluster of its own, in a namespace where paths mean other things. */
static bool is_node_here(const char *process, const struct stat *own_namespace) {
    struct words name = read_words(process, "comm");
    char *path = mn_format("%s/ns/user", process);
    struct stat info;
    bool is_node =
        name.text && strncmp(name.text, "monsoon", strlen("monsoon")) == 0 &&
        (!own_namespace || (stat(path, &info) == 0 && info.st_ino == own_namespace->st_ino));
    free(path);
    free(name.text);
    return is_node;
}

void mn_hide_nodes(struct mn_path_rules *rules, const char *cluster_path,
                   const char *tasks_folder) {
    hide_states_beside(rules, tasks_folder);
    hide_cluster_file(rules, cluster_path);
    set_all(rules, "",
            "{etc/monsoon,var/lib/monsoon/{scheduler,server,worker},tmp/monsoon-tasks-*}",
            MN_HIDDEN);
    set_in_homes(rules, ".config/monsoon", MN_HIDDEN);
    hide_copies(rules);
    for (int which = 0; which < 2; which++) mn_key_files_visit(home(which), hide_if_keys, rules);
    const char *settings = getenv("XDG_CONFIG_HOME");
    if (settings && *settings) set_all(rules, settings, "monsoon", MN_HIDDEN);

    struct stat own;
    bool has_namespaces = stat("/proc/self/ns/user", &own) == 0;
    glob_t processes = find("/proc", "[0-9]*");
    for (size_t i = 0; i < processes.gl_pathc; i++)
        if (is_node_here(processes.gl_pathv[i], has_namespaces ? &own : NULL))
            hide_process(rules, processes.gl_pathv[i]);
    globfree(&processes);
}

void mn_hide_user(struct mn_path_rules *rules) {
    static const char *const ways[] = {".config/git", ".cache/huggingface", ".local/share"};
    for (size_t i = 0; i < 2 * MN_COUNT(ways); i++) {
        char *way = mn_format("%s/%s", home(i % 2 != 0), ways[i / 2]);
        hide_closed_way(rules, way);
        free(way);
    }
    set_in_homes(rules,
                 ".{ssh,gnupg,azure,oci,kube,docker,kaggle,huggingface,mc,password-store,env,"
                 "git-credentials,pgpass,my.cnf,s3cfg,passwd-s3fs,boto,pypirc,npmrc,vault-token,"
                 "databrickscfg,*_history,config/{gcloud,gh,rclone,git/credentials},"
                 "cache/huggingface/{token,stored_tokens},local/share/keyrings}",
                 MN_HIDDEN);
    set_in_homes(rules, ".{bashrc,bash_profile,profile,zshrc,zshenv,zprofile,config/systemd}",
                 MN_READ_ONLY);
    char *sockets =
        mn_format("{run/{user/%u,docker.sock,containerd,podman,screen},tmp/{ssh,tmux}-*}",
                  (unsigned)geteuid());
    set_all(rules, "", sockets, MN_HIDDEN);
    free(sockets);
    if (access("/proc/self/exe", W_OK) == 0 || geteuid() == 0)
        mn_path_rules_set(rules, "/proc/self/exe", MN_READ_ONLY);
    /* A disk's device has every file on it. */
    glob_t devices = find("/dev", "*");
    struct stat info;
    for (size_t i = 0; i < devices.gl_pathc; i++)
        if (stat(devices.gl_pathv[i], &info) == 0 && S_ISBLK(info.st_mode) &&
            access(devices.gl_pathv[i], R_OK) == 0)
            mn_path_rules_set(rules, devices.gl_pathv[i], MN_HIDDEN);
    globfree(&devices);
}

void mn_rule_store_credentials(struct mn_path_rules *rules, char *const *variables,
                               enum mn_access access) {
    /* Otherwise a task could make it, with a profile that sends other jobs' keys elsewhere. */
    char *settings = mn_format("%s/.aws", home(0));
    mkdir(settings, 0700);
    free(settings);
    set_in_homes(rules, ".{aws,netrc}", access);
    set_all(rules, "", "{{run,var/run}/{secrets,credentials},tmp/krb5cc_*}", access);
    for (; *variables; variables++) {
        const char *value = getenv(*variables);
        if (value && strncmp(value, "FILE:", strlen("FILE:")) == 0) value += strlen("FILE:");
        if (value && *value == '/') hide_closed_way(rules, value);
        if (value && *value == '/' && strcmp(value, "/dev/null") != 0 &&
            !mn_is_common_folder(value))
            mn_path_rules_set(rules, value, access);
    }
}

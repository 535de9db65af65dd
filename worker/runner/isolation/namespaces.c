#include "worker/runner/isolation/namespaces.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/text.h"

static bool write_setting(pid_t pid, const char *name, const char *text) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, name);
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    bool is_written = fd >= 0 && write(fd, text, strlen(text)) > 0;
    if (fd >= 0) close(fd);
    return is_written;
}

static bool map_own_id(pid_t pid, const char *name, unsigned id) {
    char text[40];
    snprintf(text, sizeof text, "%u %u 1", id, id);
    return write_setting(pid, name, text);
}

/* Each id that we know keeps its number, so root still reads other users' data. */
static bool map_all_ids(pid_t pid, const char *name) {
    char path[40], text[4000] = "", line[80];
    snprintf(path, sizeof path, "/proc/self/%s", name);
    FILE *own = fopen(path, "re");
    while (own && fgets(line, sizeof line, own)) {
        char *rest;
        unsigned long first = strtoul(line, &rest, 10);
        strtoul(rest, &rest, 10);
        size_t used = strlen(text);
        snprintf(text + used, sizeof text - used, "%lu %lu %lu\n", first, first,
                 strtoul(rest, NULL, 10));
    }
    if (own) fclose(own);
    return write_setting(pid, name, text);
}

static bool map_ids(pid_t pid) {
    return (map_all_ids(pid, "uid_map") || map_own_id(pid, "uid_map", geteuid())) &&
           (map_all_ids(pid, "gid_map") ||
            (write_setting(pid, "setgroups", "deny") && map_own_id(pid, "gid_map", getegid())));
}

/* Only a process that has stayed outside can map more ids than its own. */
int mn_namespaces_enter(struct mn_error *err) {
    int go[2], status = 1;
    if (pipe2(go, O_CLOEXEC) != 0) return mn_fail_errno(err, "cannot make a user namespace");
    pid_t self = getpid(), mapper = fork();
    if (mapper == 0) {
        close(go[1]);
        _exit(read(go[0], &(char){0}, 1) != 1 || !map_ids(self));
    }
    int code = mapper > 0 && unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && write(go[1], "", 1) == 1
                   ? MN_OK
                   : mn_fail_errno(err, "cannot make a user namespace");
    close(go[0]);
    close(go[1]);
    if (mapper > 0) waitpid(mapper, &status, 0);
    if (code != MN_OK) return code;
    if (status != 0) return mn_fail(err, MN_EIO, "cannot map ids in a user namespace");
    /* What the host mounts later, as an automounter does, still arrives. */
    return mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) == 0
               ? MN_OK
               : mn_fail_errno(err, "cannot mount in a user namespace");
}

/* A path may have gone since its rule was made, or be out of this user's reach anyway. */
static bool is_out_of_reach(void) {
    return errno == ENOENT || errno == EACCES || errno == ENOTDIR;
}

/* The kernel renames no folder on which something is mounted, wherever in the namespace. So the
 * mounts go on a second view of the tree: on the first, they would make a rename from one folder
 * to another cross file systems. That view is at `spare`, and so is covered afterwards. */
static bool pin_folders(const struct mn_path_rules *rules, const char *spare) {
    struct mn_path_rules folders = {0};
    for (size_t i = 0; i < rules->count; i++) {
        char *way = mn_copy_text(rules->items[i].path);
        for (char *end = way + strlen(way); end > way; end = strrchr(way, '/')) {
            *end = '\0';
            char *parent = mn_path_folder(way);
            if (access(parent, W_OK) == 0) mn_path_rules_set(&folders, way, MN_OPEN);
            free(parent);
        }
        free(way);
    }
    bool is_done = mount("/", spare, NULL, MS_BIND | MS_REC, NULL) == 0;
    for (size_t i = folders.count; is_done && i-- > 0;) {
        char *path = mn_format("%s%s", spare, folders.items[i].path);
        is_done = !folders.items[i].is_folder ||
                  mount("none", path, "tmpfs", MS_RDONLY, NULL) == 0 || is_out_of_reach();
        free(path);
    }
    mn_path_rules_release(&folders);
    return is_done;
}

/* The flags that a mount came into the namespace with cannot be dropped. */
static bool make_read_only(const char *path, unsigned long flags) {
    struct statvfs info;
    if (statvfs(path, &info) != 0) return false;
    flags |= (info.f_flag & ST_NOSUID ? MS_NOSUID : 0) | (info.f_flag & ST_NODEV ? MS_NODEV : 0) |
             (info.f_flag & ST_NOEXEC ? MS_NOEXEC : 0);
    return mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | flags, NULL) == 0;
}

/* A hidden file becomes a device that cannot be opened, so reading it fails even for root. */
static bool cover(const struct mn_path_rule *rule) {
    if (rule->is_folder) return mount("none", rule->path, "tmpfs", 0, "mode=755") == 0;
    return mount("/dev/null", rule->path, NULL, MS_BIND, NULL) == 0 &&
           make_read_only(rule->path, MS_NODEV);
}

/* Inside a cover there is nothing yet to mount on. */
static void make_mount_point(const struct mn_path_rule *rule) {
    char way[PATH_MAX];
    snprintf(way, sizeof way, "%s", rule->path);
    for (char *slash = way; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(way, 0755);
    }
    if (rule->is_folder)
        mkdir(way, 0755);
    else
        mknod(way, S_IFREG | 0600, 0);
}

static enum mn_access access_around(const struct mn_path_rules *rules, size_t index) {
    return mn_path_rules_access(&(struct mn_path_rules){rules->items, index},
                                rules->items[index].path);
}

static bool apply(const struct mn_path_rule *rule, enum mn_access around, int fd) {
    if (rule->access == MN_HIDDEN) return cover(rule);
    char source[40];
    snprintf(source, sizeof source, "/proc/self/fd/%d", fd);
    if (around == MN_HIDDEN) make_mount_point(rule);
    return mount(source, rule->path, NULL, MS_BIND | MS_REC, NULL) == 0 &&
           (rule->access == MN_OPEN || make_read_only(rule->path, 0));
}

const char *mn_namespaces_apply(const struct mn_path_rules *rules, const char *spare, int *fds) {
    if (unshare(CLONE_NEWNS) != 0) return "/";
    /* What is to stay in view is opened before anything is covered. */
    for (size_t i = 0; i < rules->count; i++) {
        bool changes = rules->items[i].access != access_around(rules, i);
        fds[i] = changes ? open(rules->items[i].path, O_PATH | O_CLOEXEC) : -1;
        if (changes && fds[i] < 0 && !is_out_of_reach()) return rules->items[i].path;
    }
    if (spare && !pin_folders(rules, spare)) return spare;
    for (size_t i = 0; i < rules->count; i++) {
        if (fds[i] < 0) continue;
        if (!apply(&rules->items[i], access_around(rules, i), fds[i]) && !is_out_of_reach())
            return rules->items[i].path;
        close(fds[i]);
    }
    /* A write into a cover would otherwise seem to succeed, and be lost. */
    for (size_t i = 0; i < rules->count; i++) {
        const struct mn_path_rule *rule = &rules->items[i];
        if (fds[i] >= 0 && rule->access == MN_HIDDEN && rule->is_folder &&
            !make_read_only(rule->path, 0) && !is_out_of_reach())
            return rule->path;
    }
    return NULL;
}

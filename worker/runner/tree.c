#include "worker/runner/tree.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

struct process {
    pid_t pid, parent;
};

struct processes {
    struct process *items;
    size_t count;
};

void mn_tree_adopt_orphans(void) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

static FILE *open_proc(pid_t pid, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, name);
    return fopen(path, "re");
}

/* The line reads "PID (NAME) STATE PARENT ...", and the name may hold anything. */
static pid_t parent_of(pid_t pid) {
    char line[256] = "";
    FILE *file = open_proc(pid, "stat");
    if (!file) return 0;
    line[fread(line, 1, sizeof line - 1, file)] = '\0';
    fclose(file);
    const char *name_end = strrchr(line, ')');
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

static struct processes list_all(void) {
    struct processes all = {0};
    DIR *folder = opendir("/proc");
    int64_t pid;
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (mn_parse_integer(entry->d_name, &pid) && pid != getpid())
            MN_APPEND(all.items, all.count, (struct process){(pid_t)pid, parent_of((pid_t)pid)});
    if (folder) closedir(folder);
    return all;
}

/* Parents come before their children. */
static struct processes list_descendants(void) {
    struct processes all = list_all();
    size_t found = 0;
    for (size_t done = 0; done <= found; done++) {
        pid_t parent = done == 0 ? getpid() : all.items[done - 1].pid;
        for (size_t i = found; i < all.count; i++) {
            struct process process = all.items[i];
            if (process.parent != parent) continue;
            all.items[i] = all.items[found];
            all.items[found++] = process;
        }
    }
    all.count = found;
    return all;
}

void mn_tree_signal(int number) {
    struct processes tree = list_descendants();
    for (size_t i = 0; i < tree.count; i++) kill(tree.items[i].pid, number);
    free(tree.items);
}

bool mn_tree_reap(pid_t *pid, int *status) {
    int ending;
    pid_t ended;
    while ((ended = waitpid(-1, &ending, WNOHANG | __WALL | __WNOTHREAD)) > 0) {
        if (ended != *pid) continue;
        *status = ending;
        *pid = 0;
    }
    return ended == 0;
}

/* Adds up the named lines, which are in kilobytes. Returns whether the first was there. */
static bool add_lines(pid_t pid, const char *name, const char *const keys[3], uint64_t *bytes) {
    FILE *file = open_proc(pid, name);
    if (!file) return false;
    bool is_known = false;
    uint64_t sum = 0;
    for (char line[256]; fgets(line, sizeof line, file);)
        for (size_t i = 0; i < 3; i++) {
            if (strncmp(line, keys[i], strlen(keys[i])) != 0) continue;
            sum += 1024 * strtoull(line + strlen(keys[i]), NULL, 10);
            is_known |= i == 0;
        }
    fclose(file);
    if (is_known) *bytes += sum;
    return is_known;
}

uint64_t mn_tree_memory_over(uint64_t limit_bytes) {
    static const char *const whole[] = {"RssAnon:", "RssShmem:", "VmSwap:"};
    static const char *const share[] = {"Pss_Anon:", "Pss_Shmem:", "SwapPss:"};
    struct processes tree = list_descendants();
    uint64_t bytes = 0;
    for (size_t i = 0; i < tree.count; i++) add_lines(tree.items[i].pid, "status", whole, &bytes);
    /* The exact count walks every page, so it is made only when it can matter. */
    if (bytes > limit_bytes) {
        bytes = 0;
        for (size_t i = 0; i < tree.count; i++)
            if (!add_lines(tree.items[i].pid, "smaps_rollup", share, &bytes))
                add_lines(tree.items[i].pid, "status", whole, &bytes);
    }
    free(tree.items);
    return bytes > limit_bytes ? bytes : 0;
}

static bool is_marked(pid_t pid, const char *variable) {
    FILE *file = open_proc(pid, "environ");
    if (!file) return false;
    struct stat info;
    bool is_ours = fstat(fileno(file), &info) == 0 && info.st_uid == geteuid(), is_found = false;
    char *entry = NULL;
    for (size_t room = 0; is_ours && !is_found && getdelim(&entry, &room, '\0', file) > 0;)
        is_found = strcmp(entry, variable) == 0;
    free(entry);
    fclose(file);
    return is_found;
}

bool mn_kill_marked(const char *variable) {
    struct processes all = list_all();
    bool were_any = false;
    for (size_t i = 0; i < all.count; i++)
        if (is_marked(all.items[i].pid, variable)) were_any |= kill(all.items[i].pid, SIGKILL) == 0;
    free(all.items);
    return were_any;
}

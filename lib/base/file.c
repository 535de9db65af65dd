#include "lib/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

struct mn_path mn_path(const char *format, ...) {
    struct mn_path path;
    va_list args;
    va_start(args, format);
    vsnprintf(path.text, sizeof path.text, format, args);
    va_end(args);
    return path;
}

static int read_all(int fd, const char *path, size_t limit_bytes, char **data, size_t *bytes,
                    struct mn_error *err) {
    struct stat info;
    if (fstat(fd, &info) != 0) return mn_fail_errno(err, "cannot read %s", path);
    size_t expected = (size_t)info.st_size, capacity = 0;
    while (expected <= limit_bytes && *bytes <= limit_bytes) {
        if (*bytes + 1 >= capacity) {
            capacity = MN_MAX(capacity * 2, expected + 4096);
            char *grown = realloc(*data, capacity);
            if (!grown) return mn_fail(err, MN_ENOMEM, "out of memory reading %s", path);
            *data = grown;
        }
        ssize_t got = read(fd, *data + *bytes, capacity - *bytes - 1);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return mn_fail_errno(err, "cannot read %s", path);
        *bytes += (size_t)got;
        (*data)[*bytes] = '\0';
        if (got == 0) return MN_OK;
    }
    return mn_fail(err, MN_EINVAL, "%s is larger than the limit of %zu bytes", path, limit_bytes);
}

int mn_file_read(const char *path, size_t limit_bytes, char **data, size_t *bytes,
                 struct mn_error *err) {
    *data = NULL;
    *bytes = 0;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return mn_fail_errno(err, "cannot open %s", path);
    int code = read_all(fd, path, limit_bytes, data, bytes, err);
    close(fd);
    if (code != MN_OK) {
        free(*data);
        *data = NULL;
    }
    return code;
}

int mn_file_write(const char *path, const void *data, size_t bytes, mode_t mode,
                  struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_output_open(&output, path, mode, err));
    fwrite(data, 1, bytes, output.stream);
    return mn_output_commit(&output, err);
}

int mn_output_open(struct mn_output *output, const char *path, mode_t mode, struct mn_error *err) {
    *output = (struct mn_output){.path = mn_copy_text(path),
                                 .temporary_path = mn_format("%s.%d.tmp", path, (int)getpid())};
    unlink(output->temporary_path);
    int fd = open(output->temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd >= 0) output->stream = fdopen(fd, "w");
    if (output->stream) return MN_OK;
    mn_error_set_errno(err, "cannot write %s", path);
    if (fd >= 0) close(fd);
    mn_output_discard(output);
    return MN_EIO;
}

void mn_sync_folder_of(const char *path) {
    char *folder = mn_path_folder(path);
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    free(folder);
    if (fd < 0) return;
    fsync(fd);
    close(fd);
}

int mn_output_commit(struct mn_output *output, struct mn_error *err) {
    bool written = fflush(output->stream) == 0 && !ferror(output->stream) &&
                   (output->is_scratch || fsync(fileno(output->stream)) == 0) &&
                   rename(output->temporary_path, output->path) == 0;
    int code = written ? MN_OK : mn_fail_errno(err, "cannot write %s", output->path);
    if (written && !output->is_scratch) mn_sync_folder_of(output->path);
    mn_output_discard(output);
    return code;
}

void mn_output_discard(struct mn_output *output) {
    if (output->stream) fclose(output->stream);
    if (output->temporary_path) unlink(output->temporary_path);
    free(output->path);
    free(output->temporary_path);
    *output = (struct mn_output){0};
}

int mn_make_writable_folder(const char *path, struct mn_error *err) {
    if (!*path) return mn_fail(err, MN_EINVAL, "the name of a folder cannot be empty");
    char *probe = mn_format("%s/.monsoon-XXXXXX", path);
    int code = MN_OK;
    for (char *slash = strchr(probe + 1, '/'); slash && !code; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(probe, 0777) != 0 && errno != EEXIST)
            code = mn_fail_errno(err, "cannot create the folder %s", path);
        *slash = '/';
    }
    int fd = code == MN_OK ? mkostemp(probe, O_CLOEXEC) : -1;
    if (fd >= 0) {
        unlink(probe);
        close(fd);
    } else if (code == MN_OK) {
        code = mn_fail_errno(err, "cannot write in the folder %s", path);
    }
    free(probe);
    return code;
}

static bool is_in_memory(const char *folder) {
    struct statfs disk;
    return statfs(folder, &disk) == 0 && (disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC);
}

/* What goes there may be larger than memory: checkpoints, cold rows and downloads. */
static const char *default_temporary_root(void) {
    bool has_better =
        is_in_memory("/tmp") && !is_in_memory("/var/tmp") && access("/var/tmp", W_OK) == 0;
    return has_better ? "/var/tmp" : "/tmp";
}

int mn_make_temporary_folder(const char *stem, char **path, struct mn_error *err) {
    const char *root = getenv("TMPDIR");
    if (!root || !*root) root = default_temporary_root();
    *path = mn_format("%s/%s-XXXXXX", root, stem);
    if (mkdtemp(*path)) return MN_OK;
    mn_error_set_errno(err, "cannot create a temporary folder in %s", root);
    free(*path);
    *path = NULL;
    return MN_EIO;
}

void mn_refresh_folder_of(const char *path) {
    char *folder = mn_path_folder(path);
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) close(fd);
    free(folder);
}

int mn_lock_folder(const char *path, int *fd, struct mn_error *err) {
    enum { TRIES = 200, PAUSE_US = 10000 };
    MN_TRY(mn_make_writable_folder(path, err));
    *fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*fd < 0) return mn_fail_errno(err, "cannot open %s", path);
    /* A predecessor that was just killed keeps its lock until its memory has been freed. */
    for (int tries = 0; tries < TRIES; tries++, usleep(PAUSE_US))
        if (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return MN_OK;
    close(*fd);
    *fd = -1;
    return mn_fail(err, MN_EIO, "another process is using %s", path);
}

bool mn_folder_is_locked(const char *path) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_locked = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (fd >= 0) close(fd);
    return is_locked;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

static int open_up(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)walk;
    if (kind == FTW_D || kind == FTW_DNR) chmod(path, info->st_mode | S_IRWXU);
    return 0;
}

bool mn_remove_tree(const char *path) {
    enum { PASSES = 8 }; /* each gets one level further into folders that cannot be read */
    for (int pass = 0; pass < PASSES; pass++) {
        nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
        if (access(path, F_OK) != 0) break;
        nftw(path, open_up, 16, FTW_PHYS | FTW_MOUNT);
    }
    return access(path, F_OK) != 0;
}

const char *mn_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *mn_path_folder(const char *path) {
    const char *slash = strrchr(path, '/');
    if (!slash) return mn_format(".");
    return mn_format("%.*s", slash == path ? 1 : (int)(slash - path), path);
}

char *mn_path_absolute(const char *path, const char *folder) {
    char *joined = mn_format("%s/%s", path[0] == '/' ? "" : folder, path), *rest;
    char *clean = mn_alloc(strlen(joined) + 2, 1), *end = clean;
    for (char *part = strtok_r(joined, "/", &rest); part; part = strtok_r(NULL, "/", &rest)) {
        if (strcmp(part, "..") == 0)
            while (end > clean && *--end != '/') continue;
        else if (strcmp(part, ".") != 0)
            end = stpcpy(stpcpy(end, "/"), part);
    }
    stpcpy(end, end == clean ? "/" : "");
    free(joined);
    return clean;
}

int mn_make_folder_of(const char *path, struct mn_error *err) {
    char *way = mn_copy_text(path);
    int code = MN_OK;
    for (char *slash = strchr(way + !!*way, '/'); slash && !code; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(way, 0777) != 0 && errno != EEXIST)
            code = mn_fail_errno(err, "cannot create the folder %s", way);
        *slash = '/';
    }
    free(way);
    return code;
}

static struct { const char *origin, *copies; } stand_in;

void mn_path_stand_in(const char *origin, const char *copies) {
    stand_in.origin = origin;
    stand_in.copies = copies;
}

static char *copy_of(const char *path, const char *folder) {
    char *absolute = mn_path_absolute(path, folder);
    char *copy = mn_format("%s%s", stand_in.copies, absolute);
    free(absolute);
    return copy;
}

static char *resolve_as_stand_in(const char *path, const char *named_in) {
    size_t root_bytes = strlen(stand_in.copies);
    bool is_copy = named_in && strncmp(named_in, stand_in.copies, root_bytes) == 0;
    char *folder = mn_path_folder(is_copy ? named_in + root_bytes : named_in ? named_in : "");
    bool is_absolute = path[0] == '/';
    char *choices[] = {copy_of(path, stand_in.origin),
                       copy_of(path, is_copy ? folder : stand_in.origin), mn_copy_text(path),
                       is_absolute ? mn_copy_text(path) : mn_format("%s/%s", stand_in.origin, path),
                       is_absolute ? mn_copy_text(path) : mn_format("%s/%s", folder, path)};
    enum { AT_ORIGIN = 3 };
    size_t found = 0;
    while (found < MN_COUNT(choices) && access(choices[found], F_OK) != 0) found++;
    char *resolved = mn_copy_text(choices[found < MN_COUNT(choices) ? found : AT_ORIGIN]);
    for (size_t i = 0; i < MN_COUNT(choices); i++) free(choices[i]);
    free(folder);
    return resolved;
}

char *mn_path_resolve(const char *path, const char *named_in) {
    if (stand_in.origin) return resolve_as_stand_in(path, named_in);
    if (path[0] == '/' || !named_in || access(path, F_OK) == 0) return mn_copy_text(path);
    char *folder = mn_path_folder(named_in);
    char *beside = mn_format("%s/%s", folder, path);
    free(folder);
    if (access(beside, F_OK) == 0) return beside;
    free(beside);
    return mn_copy_text(path);
}

int mn_check_output_path(const char *path, struct mn_error *err) {
    if (!path) return MN_OK;
    struct stat status;
    if (!*path || (stat(path, &status) == 0 && S_ISDIR(status.st_mode)))
        return mn_fail(err, MN_EINVAL, "cannot write \"%s\": give the name of a file", path);
    struct mn_output output;
    MN_TRY(mn_output_open(&output, path, 0666, err));
    mn_output_discard(&output);
    return MN_OK;
}

#include "worker/runner/outputs.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "lib/storage/store.h"
#include "lib/storage/url.h"
#include "worker/runner/isolation/sandbox.h"

enum { MAX_DEPTH = 64, MAX_FILES = 100000 };

struct file {
    char *name;
    struct version {
        uint64_t inode, bytes;
        struct timespec modified;
    } version;
};

struct mn_outputs {
    struct mn_outputs_config config;
    void *known; /* a search tree of files */

    struct file *changed;
    size_t changed_count;
};

static int compare_names(const void *a, const void *b) {
    return strcmp(((const struct file *)a)->name, ((const struct file *)b)->name);
}

static bool is_known(const struct mn_outputs *outputs, const struct file *file) {
    struct file **found = tfind(file, &outputs->known, compare_names);
    return found && memcmp(&(*found)->version, &file->version, sizeof file->version) == 0;
}

static void remember(struct mn_outputs *outputs, const struct file *file) {
    struct file **found = tfind(file, &outputs->known, compare_names);
    if (found) {
        (*found)->version = file->version;
        return;
    }
    struct file *copy = mn_copy_bytes(file, sizeof *file);
    copy->name = mn_copy_text(file->name);
    if (!tsearch(copy, &outputs->known, compare_names)) abort();
}

static bool is_left_out(const struct mn_outputs_config *config, const char *name,
                        const char *leaf) {
    for (size_t i = 0; config->job_files && i < config->job_files->n_dependencies; i++) {
        const Mn__Dependency *dependency = config->job_files->dependencies[i];
        if (dependency->kind == MN__DEPENDENCY__KIND__INPUT && strcmp(dependency->name, name) == 0)
            return true;
    }
    if (config->apart && strcmp(config->apart, name) == 0) return true;
    if (config->is_builtin && (leaf[0] == '.' || fnmatch("*.[0-9]*.tmp", leaf, 0) == 0))
        return true;
    return strcmp(leaf, ".") == 0 || strcmp(leaf, "..") == 0 || strcmp(leaf, "__pycache__") == 0;
}

/* A link may lead to what only the runner can read. */
static bool is_for_task(const struct mn_outputs *outputs, const char *name,
                        const struct dirent *entry) {
    if (entry->d_type == DT_REG) return true;
    char *path = mn_format("%s/%s", outputs->config.folder, name);
    bool is_allowed = mn_sandbox_check_location(path, &(struct mn_error){0}) == MN_OK;
    free(path);
    return is_allowed;
}

/* A link to a file counts as that file; a link to a folder is not followed. */
static int scan(struct mn_outputs *outputs, const char *within, int depth, struct mn_error *err) {
    char *path = mn_format("%s/%s", outputs->config.folder, within);
    DIR *folder = opendir(path);
    int code = folder || errno == ENOENT ? MN_OK : mn_fail_errno(err, "cannot read %s", path);
    if (depth > MAX_DEPTH) code = mn_fail(err, MN_EINVAL, "%s lies too deep", within);
    for (const struct dirent *entry; folder && code == MN_OK && (entry = readdir(folder));) {
        struct file file = {.name = mn_format("%s%s%s", within, depth ? "/" : "", entry->d_name)};
        struct stat info;
        bool is_there = !is_left_out(&outputs->config, file.name, entry->d_name) &&
                        fstatat(dirfd(folder), entry->d_name, &info, AT_SYMLINK_NOFOLLOW) == 0;
        if (is_there && S_ISDIR(info.st_mode)) {
            if (!outputs->config.is_in_place) code = scan(outputs, file.name, depth + 1, err);
        } else if (is_there && fstatat(dirfd(folder), entry->d_name, &info, 0) == 0 &&
                   S_ISREG(info.st_mode)) {
            file.version = (struct version){info.st_ino, (uint64_t)info.st_size, info.st_mtim};
            if (!is_known(outputs, &file) && is_for_task(outputs, file.name, entry)) {
                MN_APPEND(outputs->changed, outputs->changed_count, file);
                continue;
            }
        }
        free(file.name);
    }
    if (folder) closedir(folder);
    free(path);
    return code;
}

static void forget_changes(struct mn_outputs *outputs) {
    while (outputs->changed_count > 0) free(outputs->changed[--outputs->changed_count].name);
}

struct mn_outputs *mn_outputs_new(const struct mn_outputs_config *config) {
    struct mn_outputs *outputs = mn_alloc(1, sizeof *outputs);
    outputs->config = *config;
    struct mn_error ignored; /* a delivery meets it again */
    scan(outputs, "", 0, &ignored);
    for (size_t i = 0; i < outputs->changed_count; i++) remember(outputs, &outputs->changed[i]);
    forget_changes(outputs);
    return outputs;
}

/* From the descriptor, since the task may be changing the links that led to it. */
static int upload(int fd, const char *location, struct mn_error *err) {
    char *path = mn_format("/proc/self/fd/%d", fd);
    int code = mn_sandbox_check_location(location, err);
    if (code == MN_OK) code = mn_store_upload(path, location, err);
    free(path);
    return code;
}

static int send_aside(const struct mn_outputs_config *config, int fd, const char *name,
                      struct mn_error *err) {
    char *aside = mn_format("stopped-task-%" PRIu64 "/%s", config->task, name);
    char *location = mn_url_join(config->destination, aside);
    int code = upload(fd, location, err);
    free(location);
    free(aside);
    return code;
}

/* With `refusal`, the artifact store stands in for a destination that fails. */
static int send_open_file(const struct mn_outputs_config *config, struct mn_artifact_client *line,
                          int fd, Mn__KeptFile kept, struct mn_error *refusal,
                          struct mn_error *err) {
    enum mn_route route = config->begin_file(config->context, kept.bytes);
    if (config->destination && route == MN_ASIDE) return send_aside(config, fd, kept.name, err);
    int code = MN_OK;
    struct mn_digest digest;
    if (config->destination && route == MN_TO_DESTINATION &&
        (config->is_in_place || !refusal || !refusal->code)) {
        char *location = mn_url_join(config->destination, kept.name);
        if (!config->is_in_place) code = upload(fd, location, err);
        if (code == MN_OK) {
            kept.location = mn_redact(location);
            kept.has_digest = mn_digest_of_file(fd, &digest, &kept.bytes);
            kept.digest = (ProtobufCBinaryData){MN_DIGEST_BYTES, digest.bytes};
        } else if (refusal) {
            *refusal = *err;
            refusal->code = code;
            mn_error_prefix(refusal, "cannot save the output %s", kept.name);
            code = MN_OK;
        }
        free(location);
    }
    if (code == MN_OK) code = mn_artifacts_put(line, config->place, &kept, fd, err);
    free(kept.location);
    return code;
}

static int send_file(const struct mn_outputs_config *config, struct mn_artifact_client *line,
                     const char *path, Mn__KeptFile kept, struct mn_error *refusal,
                     struct mn_error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat info;
    int code;
    if (fd < 0 || fstat(fd, &info) != 0) {
        code = errno == ENOENT ? MN_EWITHDRAWN : MN_EIO;
        mn_error_set_errno(err, "cannot read it");
    } else if ((code = mn_sandbox_check_file(fd, err)) == MN_OK) {
        kept.bytes = (uint64_t)info.st_size;
        kept.has_is_executable = kept.is_executable = (info.st_mode & S_IXUSR) != 0;
        code = send_open_file(config, line, fd, kept, refusal, err);
    }
    if (fd >= 0) close(fd);
    return code;
}

/* The files of the folder that is sent apart have the first claim to their names. Free it. */
static char *name_output(const struct mn_outputs_config *config, const char *name) {
    char *rival = config->apart ? mn_format("%s/%s/%.*s", config->folder, config->apart,
                                            (int)strcspn(name, "/"), name)
                                : NULL;
    bool is_taken = rival && lstat(rival, &(struct stat){0}) == 0;
    free(rival);
    return mn_format("%s%s%s", config->prefix, is_taken ? "task-folder/" : "", name);
}

static bool is_snapshot(const char *name) {
    return fnmatch("*_iter_*.caffemodel", name, 0) == 0 ||
           fnmatch("*_iter_*.solverstate", name, 0) == 0;
}

static int deliver_file(struct mn_outputs *outputs, struct mn_artifact_client *line,
                        const struct file *file, struct mn_error *refusal, struct mn_error *err) {
    const struct mn_outputs_config *config = &outputs->config;
    char *path = mn_format("%s/%s", config->folder, file->name);
    Mn__KeptFile kept = {MN_MESSAGE(kept_file), .name = name_output(config, file->name),
                         .has_attempt = true,   .attempt = config->attempt,
                         .has_task = true,      .task = config->task};
    int code = send_file(config, line, path, kept, refusal, err);
    if (code == MN_OK) remember(outputs, file);
    if (code != MN_OK) mn_error_prefix(err, "cannot save the output %s", file->name);
    /* A long job's snapshots would fill the worker's disk. */
    if (code == MN_OK && config->is_builtin && !config->is_in_place && is_snapshot(file->name))
        unlink(path);
    free(kept.name);
    free(path);
    return code;
}

/* The like of a Python environment, which a command that has a folder for its outputs may well make
 * beside that. Returns how many files that leaves out. */
static size_t forget_subfolders(struct mn_outputs *outputs) {
    size_t count = outputs->changed_count;
    outputs->changed_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (strchr(outputs->changed[i].name, '/'))
            free(outputs->changed[i].name);
        else
            outputs->changed[outputs->changed_count++] = outputs->changed[i];
    }
    return count - outputs->changed_count;
}

int mn_outputs_deliver(struct mn_outputs *outputs, struct mn_artifact_client *line,
                       enum mn_delivery what, struct mn_receipt *receipt, struct mn_error *err) {
    int code = scan(outputs, "", 0, err);
    if (outputs->config.apart && outputs->changed_count > MAX_FILES)
        receipt->left_out = forget_subfolders(outputs);
    if (code == MN_OK && outputs->changed_count > MAX_FILES)
        code = mn_fail(err, MN_EINVAL,
                       "the task made %zu files, and a job may keep %d; name a folder with "
                       "--output, or pack them",
                       outputs->changed_count, MAX_FILES);
    /* By name, a .caffemodel goes before the .solverstate that needs it. */
    if (outputs->changed_count)
        qsort(outputs->changed, outputs->changed_count, sizeof *outputs->changed, compare_names);
    for (size_t i = 0; code == MN_OK && i < outputs->changed_count; i++) {
        if (what == MN_DELIVER_EVENTS && !strstr(outputs->changed[i].name, "tfevents")) continue;
        code = deliver_file(outputs, line, &outputs->changed[i],
                            what == MN_DELIVER_EVENTS ? NULL : &receipt->refusal, err);
        receipt->count += code == MN_OK;
        if (code == MN_EWITHDRAWN && what != MN_DELIVER_ALL) code = MN_OK;
    }
    forget_changes(outputs);
    return code;
}

size_t mn_outputs_count(struct mn_outputs *outputs) {
    scan(outputs, "", 0, &(struct mn_error){0});
    size_t count = outputs->changed_count;
    forget_changes(outputs);
    return count;
}

int mn_outputs_catch_up(struct mn_outputs *outputs, struct mn_artifact_client *line,
                        const char *scratch, struct mn_receipt *receipt, struct mn_error *err) {
    const struct mn_outputs_config *config = &outputs->config;
    struct mn_outputs_config uploading = *config;
    uploading.is_in_place = false;
    struct mn_artifact_listing listing;
    int code = mn_artifacts_list(line, config->place, &listing, err);
    for (size_t i = 0; code == MN_OK && !receipt->refusal.code && i < listing.count; i++) {
        const Mn__KeptFile *file = listing.files[i];
        if (file->location || !file->has_task || file->task != config->task) continue;
        Mn__KeptFile kept = {MN_MESSAGE(kept_file),      .name = file->name, .has_attempt = true,
                             .attempt = config->attempt, .has_task = true,   .task = config->task};
        code = mn_artifacts_get(line, config->place, file, scratch, err);
        if (code == MN_OK)
            code = send_file(&uploading, line, scratch, kept, &receipt->refusal, err);
        /* Another task may have done the same meanwhile. */
        if (code == MN_EWITHDRAWN || (code != MN_OK && strstr(err->text, "went straight to")))
            code = MN_OK;
        unlink(scratch);
    }
    mn_artifact_listing_release(&listing);
    return code;
}

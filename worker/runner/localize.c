#include "worker/runner/localize.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/archive.h"
#include "lib/storage/cache.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "worker/runner/isolation/path_rules.h"
#include "worker/runner/isolation/sandbox.h"
#include "worker/runner/isolation/view.h"

/* What follows `location` in the path of a file that is it, or lies under it; or else NULL. */
static const char *path_within(const Mn__ShippedFile *file, const char *location) {
    size_t bytes = strlen(location);
    if (strncmp(file->path, location, bytes) != 0) return NULL;
    return file->path[bytes] == '\0' || file->path[bytes] == '/' ? file->path + bytes : NULL;
}

static bool is_unchanged_here(const Mn__ShippedFile *file) {
    struct stat info;
    return stat(file->path, &info) == 0 && access(file->path, R_OK) == 0 &&
           (uint64_t)info.st_size == file->bytes &&
           info.st_mtim.tv_sec * INT64_C(1000000000) + info.st_mtim.tv_nsec == file->modified_ns;
}

/* Our own tasks only read an input, so on a shared disk a link does as well as a copy, and costs
 * nothing. */
static bool is_only_input(const Mn__JobFiles *job_files, const Mn__ShippedFile *file) {
    bool is_input = false;
    for (size_t i = 0; i < job_files->n_dependencies; i++) {
        const Mn__Dependency *dependency = job_files->dependencies[i];
        if (!dependency->is_shipped || !path_within(file, dependency->location)) continue;
        if (dependency->kind != MN__DEPENDENCY__KIND__INPUT) return false;
        is_input = true;
    }
    return is_input;
}

static int download(struct mn_artifact_client *line, struct mn_artifact_place place,
                    const Mn__KeptFile *file, const char *folder, struct mn_error *err) {
    if (!mn_is_inner_path(file->name))
        return mn_fail(err, MN_EINVAL, "\"%s\" would lie outside the task's folder", file->name);
    char *path = mn_format("%s/%s", folder, file->name);
    int code = mn_make_folder_of(path, err);
    if (code == MN_OK) code = mn_artifacts_get(line, place, file, path, err);
    free(path);
    return code;
}

static int bring(const Mn__TaskOrder *order, const Mn__ShippedFile *file,
                 struct mn_artifact_client *line, struct mn_error *err) {
    if (file->path[0] != '/' || !mn_is_inner_path(file->path + 1))
        return mn_fail(err, MN_EINVAL, "\"%s\" would lie outside the task's folder", file->path);
    if (order->spec->is_builtin && is_only_input(order->spec->job_files, file) &&
        is_unchanged_here(file)) {
        char *path = mn_format(MN_SHIPPED_ROOT "%s", file->path);
        bool is_linked = mn_make_folder_of(path, err) == MN_OK && symlink(file->path, path) == 0;
        free(path);
        if (is_linked) return MN_OK;
    }
    Mn__KeptFile kept = {MN_MESSAGE(kept_file),  .name = file->path + 1,
                         .bytes = file->bytes,   .has_digest = true,
                         .digest = file->digest, .is_executable = file->is_executable};
    return download(line, (struct mn_artifact_place){order->job, MN__SHELF__SHIPPED}, &kept,
                    MN_SHIPPED_ROOT, err);
}

static bool is_same_file(const char *first, const char *second) {
    struct stat a, b;
    return stat(first, &a) == 0 && stat(second, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

/* As with `--files . --input data`, where the input decides what the task finds there. */
static bool is_within_input(const Mn__JobFiles *job_files, const char *name) {
    if (strncmp(name, "./", 2) == 0) name += 2;
    for (size_t i = 0; i < job_files->n_dependencies; i++) {
        const Mn__Dependency *dependency = job_files->dependencies[i];
        if (dependency->kind == MN__DEPENDENCY__KIND__INPUT &&
            mn_path_is_within(name, dependency->name))
            return true;
    }
    return false;
}

static int place_shipped(const Mn__JobFiles *job_files, const Mn__Dependency *dependency,
                         struct mn_error *err) {
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < job_files->n_files; i++) {
        const char *rest = path_within(job_files->files[i], dependency->location);
        if (!rest) continue;
        char *to = mn_format("%s%s", dependency->name, rest);
        if (*rest && is_within_input(job_files, to)) {
            free(to);
            continue;
        }
        char *from = mn_format(MN_SHIPPED_ROOT "%s", job_files->files[i]->path);
        code = mn_make_folder_of(to, err);
        /* A file may be named on its own and also lie in a folder that is sent. */
        if (code == MN_OK && !is_same_file(from, to) && link(from, to) != 0 &&
            (errno == EEXIST || rename(from, to) != 0))
            code = mn_fail_errno(err, "cannot put %s in the task's folder", to);
        free(from);
        free(to);
    }
    return code;
}

/* Free it. */
static char *location_here(const Mn__Dependency *dependency, const char *folder) {
    if (!dependency->is_shipped) return mn_copy_text(dependency->location);
    char *root = mn_path_absolute(MN_SHIPPED_ROOT, folder);
    char *location = mn_format("%s%s", root, dependency->location);
    free(root);
    return location;
}

/* An earlier archive may have put a link where this one is to go. */
static int check_way(const char *name, const char *folder, struct mn_error *err) {
    char *meant = mn_path_absolute(name, folder), *real = realpath(name, NULL);
    bool is_direct = real && strcmp(real, meant) == 0;
    free(meant);
    free(real);
    if (is_direct) return MN_OK;
    return mn_fail(err, MN_EINVAL, "cannot unpack into %s, which is behind a link", name);
}

static int unpack(const Mn__Dependency *dependency, const char *folder, struct mn_error *err) {
    MN_TRY(check_way(dependency->name, folder, err));
    char *location = location_here(dependency, folder), *path = NULL;
    char *shown = mn_redact(dependency->location);
    int code = mn_sandbox_check_location(location, err);
    if (code == MN_OK) code = mn_cache_localize(location, &path, NULL, err);
    if (code == MN_OK) code = mn_archive_extract(path, shown, dependency->name, err);
    free(shown);
    free(path);
    free(location);
    return code;
}

static int stage(const Mn__TaskOrder *order, Mn__Dependency__Kind kind, enum mn_input_mode mode,
                 const char *folder, struct mn_staged_inputs *staging, struct mn_error *err) {
    const Mn__JobFiles *job_files = order->spec->job_files;
    struct mn_input *inputs = mn_alloc(job_files->n_dependencies, sizeof *inputs);
    struct mn_inputs_request request = {inputs,
                                        0,
                                        mode,
                                        folder,
                                        order->rank,
                                        order->has_workers ? order->workers : order->spec->workers,
                                        order->spec->is_builtin && mn_sandbox_shares_cache()};
    for (size_t i = 0; i < job_files->n_dependencies; i++) {
        const Mn__Dependency *dependency = job_files->dependencies[i];
        if (dependency->kind == kind &&
            (kind == MN__DEPENDENCY__KIND__INPUT || !dependency->is_shipped))
            inputs[request.input_count++] =
                (struct mn_input){location_here(dependency, folder), dependency->name};
    }
    int code = mn_inputs_stage(&request, staging, err);
    for (size_t i = 0; i < request.input_count; i++) free(inputs[i].location);
    free(inputs);
    return code;
}

/* Archives go last, and each into a folder that was made before any was unpacked, so that a link
 * in one cannot lead another dependency out of the task's folder. */
int mn_localize(const Mn__TaskOrder *order, const char *folder, struct mn_artifact_client *line,
                struct mn_staged_inputs *staging, struct mn_error *err) {
    const Mn__JobFiles *job_files = order->spec->job_files;
    enum mn_input_mode mode = MN_INPUT_WHOLE;
    if (job_files->input_mode) MN_TRY(mn_input_mode_parse(job_files->input_mode, &mode, err));
    for (size_t i = 0; i < job_files->n_files; i++)
        MN_TRY(bring(order, job_files->files[i], line, err));
    for (size_t i = 0; i < job_files->n_dependencies; i++) {
        const Mn__Dependency *dependency = job_files->dependencies[i];
        bool is_archive = dependency->kind == MN__DEPENDENCY__KIND__ARCHIVE;
        if (!mn_is_inner_path(dependency->name) && strcmp(dependency->name, ".") != 0)
            return mn_fail(err, MN_EINVAL, "\"%s\" would lie outside the task's folder",
                           dependency->name);
        if (is_archive) MN_TRY(mn_make_writable_folder(dependency->name, err));
        if (dependency->kind == MN__DEPENDENCY__KIND__FILE && dependency->is_shipped)
            MN_TRY(place_shipped(job_files, dependency, err));
    }
    struct mn_staged_inputs files = {0};
    MN_TRY(stage(order, MN__DEPENDENCY__KIND__FILE, MN_INPUT_WHOLE, folder, &files, err));
    MN_TRY(stage(order, MN__DEPENDENCY__KIND__INPUT, mode, folder, staging, err));
    for (size_t i = 0; i < job_files->n_dependencies; i++)
        if (job_files->dependencies[i]->kind == MN__DEPENDENCY__KIND__ARCHIVE)
            MN_TRY(unpack(job_files->dependencies[i], folder, err));
    return MN_OK;
}

int mn_localize_handoff(const Mn__TaskOrder *order, const char *folder,
                        struct mn_artifact_client *line, struct mn_error *err) {
    struct mn_artifact_place place = {order->job, MN__SHELF__HANDOFF};
    struct mn_artifact_listing listing;
    int code = mn_artifacts_list(line, place, &listing, err);
    for (size_t i = 0; code == MN_OK && i < listing.count; i++)
        code = download(line, place, listing.files[i], folder, err);
    mn_artifact_listing_release(&listing);
    return code;
}

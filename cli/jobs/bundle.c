#include "cli/jobs/bundle.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/jobs/git_ignores.h"
#include "cli/jobs/link_targets.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum {
    /* The list is part of the job's record, and of each order to start a task. */
    MAX_FILES = 4096,
    MAX_DATA_GB = 4,
    MAX_DEPTH = 32,
    NAMES_SHOWN = 5,
    /* The artifact store drops a file that no job has claimed within ten minutes of its last offer.
     */
    OFFER_AGAIN_MS = 300000,
};

struct mn_bundle_item {
    char *path;            /* as it was given; a ".." after a link may make the other wrong */
    Mn__ShippedFile *file; /* the job's, once it is listed */
};

struct walk {
    const char *top, *folder;
    bool is_data;
    struct mn_bundle_item *items;
    size_t count, room;
    uint64_t bytes;

    struct mn_git_ignores ignores;
    bool is_git_asked; /* about the folder at hand, or one above it */
    struct mn_link_targets links;
    bool is_behind_link;
    char left_out[200];
    size_t left_out_count;
};

static int walk_into(struct walk *walk, const char *path, int depth, struct mn_error *err);

/* An answer about a folder holds below it, but not in another repository or behind a link. Data is
 * seldom in need of one, and git may not be installed where only data is. */
static int ask_git(struct walk *walk, const char *path, int depth, struct mn_error *err) {
    struct stat info;
    bool is_apart = depth == 0 || (lstat(path, &info) == 0 && S_ISLNK(info.st_mode));
    if (is_apart || mn_folder_has(path, ".git")) walk->is_git_asked = false;
    if (walk->is_git_asked || !(mn_folder_has(path, ".git") || mn_folder_has(path, ".gitignore") ||
                                (is_apart && mn_git_has_repository(path))))
        return MN_OK;
    walk->is_git_asked = true;
    int code = mn_git_ignores_add(&walk->ignores, path, err);
    return walk->is_data && !mn_folder_has(path, ".git") ? MN_OK : code;
}

/* Data is often ignored just because it is data, so there only the likes of .env stay behind. */
static int walk_entry(struct walk *walk, const char *path, int depth, struct mn_error *err) {
    const char *name = mn_path_name(path);
    if (strcmp(name, ".git") == 0) return MN_OK;
    bool is_ignored = (!walk->is_data || *name == '.') && mn_git_ignores_has(&walk->ignores, path);
    struct stat info;
    bool was_behind_link = walk->is_behind_link;
    walk->is_behind_link |= lstat(path, &info) == 0 && S_ISLNK(info.st_mode);
    int code = walk->is_behind_link && !is_ignored
                   ? mn_link_leads_to_ignored(&walk->links, path, &is_ignored, err)
                   : MN_OK;
    if (code == MN_OK && !is_ignored) code = walk_into(walk, path, depth, err);
    walk->is_behind_link = was_behind_link;
    size_t used = strlen(walk->left_out);
    if (is_ignored && walk->left_out_count++ < NAMES_SHOWN)
        snprintf(walk->left_out + used, sizeof walk->left_out - used, "%s%s", used ? ", " : "",
                 path + strlen(walk->top) + 1);
    return code;
}

static int walk_folder(struct walk *walk, const char *path, int depth, struct mn_error *err) {
    if (depth > MAX_DEPTH) return mn_fail(err, MN_EINVAL, "%s has a loop of links", walk->top);
    DIR *listing = opendir(path);
    if (!listing) return mn_fail_errno(err, "cannot read %s", path);
    bool was_git_asked = walk->is_git_asked;
    int code = ask_git(walk, path, depth, err);
    for (const struct dirent *entry; code == MN_OK && (entry = readdir(listing));) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
        char *inner = mn_format("%s/%s", path, entry->d_name);
        code = walk_entry(walk, inner, depth + 1, err);
        free(inner);
    }
    walk->is_git_asked = was_git_asked;
    closedir(listing);
    return code;
}

static int walk_into(struct walk *walk, const char *path, int depth, struct mn_error *err) {
    struct stat info;
    if (stat(path, &info) != 0 || access(path, R_OK) != 0)
        return mn_fail_errno(err, "cannot read %s", path);
    if (S_ISDIR(info.st_mode)) return walk_folder(walk, path, depth, err);
    if (!S_ISREG(info.st_mode))
        return depth ? MN_OK : mn_fail(err, MN_EINVAL, "%s is not a plain file", path);
    if (walk->count == walk->room)
        return mn_fail(err, MN_ENOMEM, "%s takes the job past %d files (an archive counts as one)",
                       walk->top, MAX_FILES);
    Mn__ShippedFile file = {MN_MESSAGE(shipped_file),
                            .path = mn_path_absolute(path, walk->folder),
                            .digest = {MN_DIGEST_BYTES, (uint8_t[MN_DIGEST_BYTES]){0}},
                            .bytes = (uint64_t)info.st_size,
                            .is_executable = (info.st_mode & S_IXUSR) != 0,
                            .modified_ns =
                                info.st_mtim.tv_sec * INT64_C(1000000000) + info.st_mtim.tv_nsec};
    MN_APPEND(walk->items, walk->count,
              (struct mn_bundle_item){mn_copy_text(path), mn_message_copy(&file)});
    walk->bytes += file.bytes;
    free(file.path);
    return MN_OK;
}

/* Unlists what an earlier job had at `top` or under it. */
static void drop_earlier(struct mn_bundle *bundle, const char *top) {
    Mn__JobFiles *job_files = bundle->job_files;
    size_t earlier = job_files->n_files - bundle->count, kept = 0, bytes = strlen(top);
    for (size_t i = 0; i < job_files->n_files; i++) {
        const char *path = job_files->files[i]->path;
        if (i < earlier && strncmp(path, top, bytes) == 0 && (!path[bytes] || path[bytes] == '/'))
            mn_message_free(job_files->files[i]);
        else
            job_files->files[kept++] = job_files->files[i];
    }
    job_files->n_files = kept;
}

static bool is_listed(const struct mn_bundle *bundle, const char *path) {
    for (size_t i = 0; i < bundle->count; i++)
        if (strcmp(bundle->items[i].file->path, path) == 0) return true;
    return false;
}

int mn_bundle_add(struct mn_bundle *bundle, const char *path, enum mn_ship what,
                  struct mn_error *err) {
    struct stat info;
    if (what == MN_SHIP_FILE && stat(path, &info) == 0 && S_ISDIR(info.st_mode))
        return mn_fail(err, MN_EINVAL, "%s is a folder, not a file", path);
    struct walk walk = {path, bundle->folder, what == MN_SHIP_DATA,
                        .room = MAX_FILES - bundle->count,
                        .links = {path, .is_data = what == MN_SHIP_DATA}};
    int code = walk_into(&walk, path, 0, err);
    mn_git_ignores_release(&walk.ignores);
    mn_link_targets_release(&walk.links);
    mn_make_printable(walk.left_out);
    if (code == MN_OK && walk.left_out_count)
        mn_log(
            "Not sending what git ignores in %s (%s%s); name any that the job needs with --files",
            path, walk.left_out, walk.left_out_count > NAMES_SHOWN ? " and more" : "");
    if (code == MN_OK && walk.count == 0) code = mn_fail(err, MN_EINVAL, "%s holds no file", path);
    if (code == MN_OK && what == MN_SHIP_DATA && walk.bytes > (uint64_t)MAX_DATA_GB << 30)
        code = mn_fail(err, MN_ENOMEM, "%s is over %d GiB", path, MAX_DATA_GB);
    char *top = mn_path_absolute(path, bundle->folder);
    if (code == MN_OK) drop_earlier(bundle, top);
    for (size_t i = 0; i < walk.count; i++) {
        struct mn_bundle_item item = walk.items[i];
        if (code == MN_OK && !is_listed(bundle, item.file->path)) {
            MN_APPEND(bundle->items, bundle->count, item);
            MN_APPEND(bundle->job_files->files, bundle->job_files->n_files, item.file);
        } else {
            free(item.path);
            mn_message_free(item.file);
        }
    }
    free(top);
    free(walk.items);
    return code;
}

static int send_item(const struct mn_bundle_item *item, bool needs_digest,
                     struct mn_artifact_client *line, struct mn_error *err) {
    Mn__ShippedFile *file = item->file;
    int fd = open(item->path, O_RDONLY | O_CLOEXEC);
    struct mn_digest digest;
    int code = MN_OK;
    if (fd < 0 || (needs_digest && !mn_digest_of_file(fd, &digest, &file->bytes)))
        code = mn_fail_errno(err, "cannot read %s", item->path);
    else if (needs_digest)
        memcpy(file->digest.data, digest.bytes, MN_DIGEST_BYTES);
    Mn__KeptFile kept = {MN_MESSAGE(kept_file), .name = item->path, .bytes = file->bytes,
                         .has_digest = true, .digest = file->digest};
    if (code == MN_OK)
        code = mn_artifacts_put(line, (struct mn_artifact_place){0, MN__SHELF__SHIPPED}, &kept, fd,
                                err);
    if (fd >= 0) close(fd);
    return code;
}

int mn_bundle_send(struct mn_bundle *bundle, struct mn_artifact_client *line,
                   struct mn_error *err) {
    int64_t start_ms = mn_now_ms();
    uint64_t bytes = 0;
    for (size_t i = 0; i < bundle->count; i++) bytes += bundle->items[i].file->bytes;
    struct mn_transfer transfer;
    mn_transfer_begin(&transfer, line, "MB sent", bytes);
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < bundle->count; i++) {
        code = send_item(&bundle->items[i], true, line, err);
        if (code == MN_OK) mn_transfer_count_file(&transfer, bundle->items[i].file->bytes);
    }
    mn_transfer_end(&transfer);
    bool took_long = mn_now_ms() > start_ms + OFFER_AGAIN_MS;
    for (size_t i = 0; code == MN_OK && took_long && i < bundle->count; i++)
        code = send_item(&bundle->items[i], false, line, err);
    return code;
}

void mn_bundle_release(struct mn_bundle *bundle) {
    for (size_t i = 0; i < bundle->count; i++) free(bundle->items[i].path);
    free(bundle->items);
}

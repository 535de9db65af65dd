#include "scheduler/artifacts/file_store.h"

#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/url.h"
#include "lib/transport/digest.h"

#define LETTERS "monsoonF"

enum {
    CONTENTS_OFFSET = MN_PREAMBLE_BYTES + sizeof(uint64_t),
    MAX_UPLOADS = 256,
    MAX_NAME_BYTES = 4096,
    PAGE_FILES = 256,
    ABANDONED_MS = 60000,
    GRACE_MS = 600000, /* from a shipped file's last offer to the submission that holds it */
};

/* A sender has one at a time. A finished one is remembered, in case its last chunk comes again. */
struct upload {
    uint64_t sender, number, received;
    int64_t heard_ms;
    bool is_kept;
    struct mn_digester digester;
};

struct mn_file_store {
    const struct mn_artifact_disk *disk;
    struct upload *uploads;
    size_t upload_count;
    int64_t sweep_ms;
};

struct mn_file_store *mn_file_store_new(const struct mn_artifact_disk *disk) {
    struct mn_file_store *store = mn_alloc(1, sizeof *store);
    *store = (struct mn_file_store){disk, .sweep_ms = mn_now_ms() + GRACE_MS};
    mn_remove_tree(mn_path("%s/incoming", disk->folder).text);
    return store;
}

void mn_file_store_free(struct mn_file_store *store) {
    if (store) free(store->uploads);
    free(store);
}

static struct mn_path folder_of(const struct mn_file_store *store, uint64_t job, Mn__Shelf shelf) {
    if (shelf == MN__SHELF__SHIPPED) return mn_path("%s/shipped", store->disk->folder);
    return mn_artifacts_job_path(store->disk, job,
                                 shelf == MN__SHELF__HANDOFF ? "handoff" : "outputs");
}

static int locate(const struct mn_file_store *store, uint64_t job, Mn__Shelf shelf,
                  const Mn__KeptFile *file, struct mn_path *path, struct mn_error *err) {
    struct mn_digest key = mn_digest_of(file->name, strlen(file->name));
    if (strlen(file->name) + (file->location ? strlen(file->location) : 0) > 2 * MAX_NAME_BYTES ||
        (shelf != MN__SHELF__SHIPPED && !mn_is_inner_path(file->name)))
        return mn_fail(err, MN_EINVAL, "\"%.200s\" cannot be the name of a job's file", file->name);
    if (shelf == MN__SHELF__SHIPPED) {
        if (file->digest.len != MN_DIGEST_BYTES || file->location)
            return mn_fail(err, MN_EINVAL, "a shipped file needs its digest and its contents");
        memcpy(key.bytes, file->digest.data, MN_DIGEST_BYTES);
    }
    *path = mn_path("%s/%s", folder_of(store, job, shelf).text, mn_digest_text(key.bytes).text);
    return MN_OK;
}

static int read_entry(int fd, const char *path, Mn__KeptFile **entry, struct mn_error *err) {
    MN_TRY(mn_preamble_check(fd, LETTERS, path, err));
    uint64_t bytes = 0;
    mn_read_at(fd, &bytes, sizeof bytes, MN_PREAMBLE_BYTES);
    uint64_t offset = CONTENTS_OFFSET + le64toh(bytes);
    *entry = mn_record_read(fd, &mn__kept_file__descriptor, &offset);
    return *entry ? MN_OK : mn_fail(err, MN_EIO, "%s is damaged", path);
}

static int load_entry(const char *path, Mn__KeptFile **entry, struct mn_error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return mn_fail_errno(err, "cannot open %s", path);
    int code = read_entry(fd, path, entry, err);
    close(fd);
    return code;
}

static struct mn_path incoming_path(const struct mn_file_store *store,
                                    const struct upload *upload) {
    return mn_path("%s/incoming/%016" PRIx64, store->disk->folder, upload->sender);
}

static void drop_upload(struct mn_file_store *store, struct upload *upload) {
    if (!upload->is_kept) mn_remove_tree(incoming_path(store, upload).text);
    *upload = store->uploads[--store->upload_count];
}

/* NULL if there are too many. */
static struct upload *find_upload(struct mn_file_store *store, uint64_t sender) {
    struct upload *finished = NULL;
    for (size_t i = 0; i < store->upload_count; i++) {
        if (store->uploads[i].sender == sender) return &store->uploads[i];
        if (store->uploads[i].is_kept) finished = &store->uploads[i];
    }
    if (store->upload_count == MAX_UPLOADS && !finished) return NULL;
    if (store->upload_count == MAX_UPLOADS) drop_upload(store, finished);
    MN_APPEND(store->uploads, store->upload_count, (struct upload){.sender = sender});
    return &store->uploads[store->upload_count - 1];
}

/* A shipped file is the same whoever sends it. A task that was given up may still be running,
 * and must not spoil what a later one made. */
static bool needs_no_change(const char *path, const Mn__Put *put) {
    Mn__KeptFile *entry = NULL;
    struct mn_error ignored;
    bool is_there = load_entry(path, &entry, &ignored) == MN_OK &&
                    (put->shelf == MN__SHELF__SHIPPED || entry->attempt > put->file->attempt ||
                     entry->task > put->file->task);
    if (is_there) utimensat(AT_FDCWD, path, NULL, 0);
    mn_message_free(entry);
    return is_there;
}

static int seal(const struct mn_file_store *store, struct upload *upload, const Mn__Put *put,
                int fd, const char *path, struct mn_error *err) {
    Mn__KeptFile entry = *put->file;
    struct mn_digest digest = mn_digester_result(&upload->digester);
    if (!entry.location && !mn_digest_is(&digest, entry.digest))
        return mn_fail(err, MN_EINVAL, "%s changed or was damaged while it was being sent",
                       entry.name);
    if (put->shelf == MN__SHELF__SHIPPED) entry.name = "";
    entry.has_time_ms = true;
    entry.time_ms = mn_wall_clock_ms();
    uint64_t bytes = htole64(upload->received), offset = CONTENTS_OFFSET + upload->received;
    MN_TRY(mn_preamble_write(fd, LETTERS, path, err));
    MN_TRY(mn_write_at(fd, &bytes, sizeof bytes, MN_PREAMBLE_BYTES, path, err));
    MN_TRY(mn_record_write(fd, &entry, &offset, path, err));
    if (store->disk->is_durable && fsync(fd) != 0)
        return mn_fail_errno(err, "cannot write %s", path);
    return MN_OK;
}

static int take_chunk(struct mn_file_store *store, struct upload *upload, const Mn__Put *put,
                      const char *partial, const char *path, struct mn_error *err) {
    uint64_t bytes = put->file->location ? 0 : put->file->bytes;
    if (put->offset > bytes || put->data.len > bytes - put->offset)
        return mn_fail(err, MN_EINVAL, "more of %s came than was announced", put->file->name);
    MN_TRY(mn_artifacts_check_room(store->disk, bytes - put->offset, err));
    if (put->offset == 0) {
        mn_digester_start(&upload->digester);
        mn_artifacts_make_way(store->disk, partial);
    }
    int fd = open(partial, O_WRONLY | O_CLOEXEC | (put->offset ? 0 : O_CREAT | O_TRUNC), 0600);
    if (fd < 0) return mn_fail_errno(err, "cannot write %s", partial);
    int code =
        mn_write_at(fd, put->data.data, put->data.len, CONTENTS_OFFSET + put->offset, partial, err);
    /* Otherwise the sync of one large file would hold up every log. */
    if (store->disk->is_durable) sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
    mn_digester_add(&upload->digester, put->data.data, put->data.len);
    upload->received += put->data.len;
    if (code == MN_OK && upload->received == bytes)
        code = seal(store, upload, put, fd, partial, err);
    close(fd);
    if (code != MN_OK || upload->received < bytes) return code;

    mn_artifacts_make_way(store->disk, path);
    if (needs_no_change(path, put) ? unlink(partial) != 0 : rename(partial, path) != 0)
        return mn_fail_errno(err, "cannot write %s", path);
    if (store->disk->is_durable) mn_sync_folder_of(path);
    upload->is_kept = true;
    return MN_OK;
}

static int put_at(struct mn_file_store *store, uint64_t sender, const Mn__Put *put,
                  const char *path, Mn__ArtifactResponse *response, struct mn_error *err) {
    response->has_received = response->has_is_kept = true;
    response->is_kept = put->offset == 0 && needs_no_change(path, put);
    if (response->is_kept || (!put->has_data && !put->file->location)) return MN_OK;
    struct upload *upload = find_upload(store, sender);
    if (!upload || put->upload < upload->number) return MN_ETIMEOUT;
    if (put->upload > upload->number) *upload = (struct upload){sender, .number = put->upload};
    upload->heard_ms = mn_now_ms();
    int code = MN_OK;
    if (!upload->is_kept && put->offset == upload->received)
        code = take_chunk(store, upload, put, incoming_path(store, upload).text, path, err);
    response->received = upload->received;
    response->is_kept = upload->is_kept;
    if (code != MN_OK) drop_upload(store, upload);
    return code;
}

static void plan_sweep(struct mn_file_store *store) {
    store->sweep_ms = MN_MIN(store->sweep_ms, mn_now_ms() + GRACE_MS);
}

int mn_file_store_put(struct mn_file_store *store, uint64_t sender, uint64_t job,
                      const Mn__Put *put, Mn__ArtifactResponse *response, struct mn_error *err) {
    struct mn_path path;
    MN_TRY(locate(store, job, put->shelf, put->file, &path, err));
    int code = put_at(store, sender, put, path.text, response, err);
    if (put->shelf == MN__SHELF__SHIPPED) plan_sweep(store);
    return code;
}

static int read_chunk(int fd, const char *path, const Mn__Get *get, Mn__ArtifactResponse *response,
                      struct mn_error *err) {
    Mn__KeptFile *entry;
    MN_TRY(read_entry(fd, path, &entry, err));
    MN_APPEND(response->files, response->n_files, entry);
    if (entry->location)
        return mn_fail(err, MN_EINVAL, "%s went straight to %s", entry->name, entry->location);
    size_t bytes = MN_MIN(entry->bytes - MN_MIN(get->offset, entry->bytes), MN_BATCH_BYTES);
    response->has_data = true;
    response->data = (ProtobufCBinaryData){bytes, mn_resize(NULL, bytes + 1, 1)};
    if (mn_read_at(fd, response->data.data, bytes, CONTENTS_OFFSET + get->offset)) return MN_OK;
    return mn_fail(err, MN_EIO, "cannot read %s", path);
}

int mn_file_store_get(struct mn_file_store *store, uint64_t job, const Mn__Get *get,
                      Mn__ArtifactResponse *response, struct mn_error *err) {
    struct mn_path path;
    MN_TRY(locate(store, job, get->shelf, get->file, &path, err));
    int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0 && errno != ENOENT) return mn_fail_errno(err, "cannot open %s", path.text);
    if (fd < 0)
        return mn_fail(err, MN_EINVAL, "the cluster keeps no file %s for job %" PRIu64,
                       get->file->name, job);
    int code = read_chunk(fd, path.text, get, response, err);
    close(fd);
    return code;
}

static int is_stored_file(const struct dirent *entry) {
    return strlen(entry->d_name) == 2 * (size_t)MN_DIGEST_BYTES;
}

int mn_file_store_list(struct mn_file_store *store, uint64_t job, const Mn__List *list,
                       Mn__ArtifactResponse *response, struct mn_error *err) {
    if (list->shelf == MN__SHELF__SHIPPED)
        return mn_fail(err, MN_EINVAL, "shipped files are not listed");
    struct mn_path folder = folder_of(store, job, list->shelf);
    struct dirent **found = NULL;
    int count = scandir(folder.text, &found, is_stored_file, alphasort), code = MN_OK;
    if (count < 0 && errno != ENOENT) code = mn_fail_errno(err, "cannot read %s", folder.text);
    for (int i = 0; i < count; free(found[i++])) {
        const char *name = found[i]->d_name;
        if (code || response->next_page || (list->after && strcmp(name, list->after) <= 0))
            continue;
        Mn__KeptFile *entry;
        code = load_entry(mn_path("%s/%s", folder.text, name).text, &entry, err);
        /* One file's damage must not keep the others from their owner. */
        if (code == MN_EIO) {
            char *stand_in = mn_format("damaged-%.16s", name);
            entry = mn_message_copy(&(Mn__KeptFile){MN_MESSAGE(kept_file), .name = stand_in});
            free(stand_in);
            code = MN_OK;
        }
        if (code == MN_OK) MN_APPEND(response->files, response->n_files, entry);
        if (response->n_files == PAGE_FILES) response->next_page = mn_copy_text(name);
    }
    free(found);
    return code;
}

void mn_file_store_discard_before(struct mn_file_store *store, uint64_t job, uint32_t attempt,
                                  uint64_t task) {
    struct mn_path folder = folder_of(store, job, MN__SHELF__OUTPUTS);
    DIR *listing = opendir(folder.text);
    for (const struct dirent *found; listing && (found = readdir(listing));) {
        struct mn_path path = mn_path("%s/%s", folder.text, found->d_name);
        Mn__KeptFile *entry = NULL;
        if (is_stored_file(found) &&
            load_entry(path.text, &entry, &(struct mn_error){0}) == MN_OK &&
            (entry->attempt < attempt || (entry->task && entry->task < task)))
            unlink(path.text);
        mn_message_free(entry);
    }
    if (listing) closedir(listing);
}

void mn_file_store_hold(struct mn_file_store *store, uint64_t job, const Mn__JobFiles *job_files) {
    struct mn_path folder = mn_artifacts_job_path(store->disk, job, "shipped/");
    mn_artifacts_make_way(store->disk, folder.text);
    for (size_t i = 0; job_files && i < job_files->n_files; i++) {
        if (job_files->files[i]->digest.len != MN_DIGEST_BYTES) continue;
        struct mn_digest_text name = mn_digest_text(job_files->files[i]->digest.data);
        struct mn_path shared = mn_path("%s/shipped/%s", store->disk->folder, name.text);
        struct mn_path held = mn_path("%s%s", folder.text, name.text);
        /* A file with too many links, or on a disk with none, is kept for good instead. */
        if (link(shared.text, held.text) != 0 && errno != EEXIST) chmod(shared.text, 0400);
    }
    if (store->disk->is_durable && job_files && job_files->n_files) mn_sync_folder_of(folder.text);
}

void mn_file_store_end_job(struct mn_file_store *store, uint64_t job) {
    mn_remove_tree(folder_of(store, job, MN__SHELF__HANDOFF).text);
}

/* Removes those files named in `folder` that have `links` links and were not offered lately. */
static void sweep(struct mn_file_store *store, const char *folder, nlink_t links) {
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        struct mn_path path = mn_path("%s/shipped/%s", store->disk->folder, entry->d_name);
        struct stat info;
        if (is_stored_file(entry) && stat(path.text, &info) == 0 && info.st_nlink == links &&
            (info.st_mode & S_IWUSR)) {
            if (info.st_mtime < time(NULL) - GRACE_MS / 1000)
                unlink(path.text);
            else
                plan_sweep(store);
        }
    }
    if (listing) closedir(listing);
}

void mn_file_store_forget_job(struct mn_file_store *store, uint64_t job) {
    sweep(store, mn_artifacts_job_path(store->disk, job, "shipped").text, 2);
    mn_remove_tree(mn_artifacts_job_path(store->disk, job, "").text);
}

int64_t mn_file_store_tidy(struct mn_file_store *store) {
    int64_t now_ms = mn_now_ms();
    if (now_ms >= store->sweep_ms) {
        store->sweep_ms = MN_NEVER;
        sweep(store, folder_of(store, 0, MN__SHELF__SHIPPED).text, 1);
    }
    int64_t next_ms = store->sweep_ms;
    for (size_t i = store->upload_count; i-- > 0;) {
        int64_t abandoned_ms = store->uploads[i].heard_ms + ABANDONED_MS;
        if (now_ms >= abandoned_ms)
            drop_upload(store, &store->uploads[i]);
        else
            next_ms = MN_MIN(next_ms, abandoned_ms);
    }
    return next_ms;
}

/* Paths and file: URLs. */
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/driver.h"
#include "lib/storage/url.h"

enum { BLOCK_BYTES = 256 << 10 };

static char *version_of(const struct stat *info) {
    return mn_format("%ju-%jd-%jd.%09ld", (uintmax_t)info->st_ino, (intmax_t)info->st_size,
                     (intmax_t)info->st_ctim.tv_sec, info->st_ctim.tv_nsec);
}

static int find_file(const char *location, struct mn_object *object, struct mn_error *err) {
    char *path = mn_url_local_path(location);
    struct stat info;
    int cause = stat(path, &info) == 0 ? 0 : errno;
    free(path);
    if (cause == ENOENT || cause == ENOTDIR)
        return mn_fail(err, MN_STORE_MISSING, "%s", strerror(cause));
    if (cause) return mn_fail(err, MN_EIO, "%s", strerror(cause));
    if (S_ISDIR(info.st_mode)) return MN_STORE_FOLDER;
    if (!S_ISREG(info.st_mode)) return mn_fail(err, MN_EINVAL, "it is no ordinary file");
    object->version = version_of(&info);
    object->bytes = (uint64_t)info.st_size;
    return MN_OK;
}

/* Follows links, but not in circles. A file may vanish meanwhile, since a task is still at work. */
static int list_folder(const char *root, const char *name, char **cursor,
                       struct mn_listing *listing, struct mn_error *err) {
    (void)name, (void)cursor;
    char *path = mn_url_local_path(root), *top = mn_format("%s/.", path);
    FTS *walk = fts_open((char *[]){top, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    int code = walk ? MN_OK : mn_fail_errno(err, "cannot list it");
    for (FTSENT *entry; code == MN_OK && (entry = fts_read(walk));) {
        int kind = entry->fts_info;
        const char *below = entry->fts_path + MN_MIN(strlen(top) + 1, entry->fts_pathlen);
        if (kind == FTS_F)
            mn_listing_add(listing, mn_copy_text(below), version_of(entry->fts_statp),
                           (uint64_t)entry->fts_statp->st_size);
        if ((kind == FTS_DNR || kind == FTS_NS || kind == FTS_ERR) && entry->fts_errno != ENOENT)
            code = mn_fail(err, MN_EIO, "%s/%s: %s", path, below, strerror(entry->fts_errno));
    }
    if (walk) fts_close(walk);
    free(top);
    free(path);
    return code;
}

static int copy_rest(int from, struct mn_download *sink, struct mn_error *err) {
    char *block = mn_resize(NULL, BLOCK_BYTES, 1);
    int code = MN_OK;
    while (code == MN_OK && sink->offset < sink->object->bytes) {
        ssize_t got = pread(from, block, MN_MIN(BLOCK_BYTES, sink->object->bytes - sink->offset),
                            (off_t)sink->offset);
        code = got > 0    ? mn_download_write(sink, block, (size_t)got, err)
               : got == 0 ? mn_fail_changed(err)
                          : mn_fail_errno(err, "reading failed");
    }
    free(block);
    return code;
}

static int read_file(struct mn_download *sink, struct mn_error *err) {
    char *path = mn_url_local_path(sink->object->location);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int code = fd >= 0 ? copy_rest(fd, sink, err) : mn_fail(err, MN_EIO, "%s", strerror(errno));
    if (fd >= 0) close(fd);
    free(path);
    return code;
}

/* The temporary name is random, since tasks on several hosts may share the folder. */
static int write_file(const struct mn_upload *upload, const char *path, struct mn_error *err) {
    struct stat info;
    struct mn_path temporary = mn_path("%s.XXXXXX.tmp", path);
    struct mn_download sink = {&(struct mn_object){.bytes = upload->bytes},
                               mkostemps(temporary.text, strlen(".tmp"), O_CLOEXEC), 0};
    if (sink.fd < 0) return mn_fail(err, MN_EIO, "%s", strerror(errno));
    int code = copy_rest(upload->fd, &sink, err);
    if (code == MN_OK && fstat(upload->fd, &info) == 0) fchmod(sink.fd, info.st_mode & 0777);
    if (code == MN_OK && (fsync(sink.fd) != 0 || rename(temporary.text, path) != 0))
        code = mn_fail(err, MN_EIO, "%s", strerror(errno));
    if (code == MN_OK) mn_sync_folder_of(path);
    if (code != MN_OK) unlink(temporary.text);
    close(sink.fd);
    return code;
}

static int upload_file(const struct mn_upload *upload, const char *location, struct mn_error *err) {
    char *path = mn_url_local_path(location), *folder = mn_path_folder(path);
    int code = mn_make_writable_folder(folder, err);
    if (code == MN_OK) code = write_file(upload, path, err);
    free(folder);
    free(path);
    return code;
}

static int check_folder(const char *location, struct mn_error *err) {
    char *path = mn_url_local_path(location);
    int code = mn_make_writable_folder(path, err);
    free(path);
    return code;
}

const struct mn_store_driver mn_store_local = {find_file, list_folder, read_file, upload_file,
                                               check_folder};

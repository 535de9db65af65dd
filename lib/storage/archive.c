/* libarchive only reads. Every write goes through a descriptor of its folder, reached part by part
 * without following a link, so no name in an archive is ever resolved by the system. */
#include "lib/storage/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/library.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/settings.h"

enum {
    MOST_ENTRIES = 1000000,
    MOST_DEPTH = 128,
    BLOCK_BYTES = 256 << 10,
    ENTRY_BYTES = 4096,
    SPARE_BYTES = 1 << 30
};

#define DEFAULT_LIMIT_BYTES (UINT64_C(64) << 30)

#define SYMBOLS(X)                                                                                 \
    X(archive_read_new)                                                                            \
    X(archive_read_free)                                                                           \
    X(archive_read_support_filter_gzip)                                                            \
    X(archive_read_support_filter_bzip2)                                                           \
    X(archive_read_support_filter_xz)                                                              \
    X(archive_read_support_filter_zstd)                                                            \
    X(archive_read_support_format_tar)                                                             \
    X(archive_read_support_format_zip)                                                             \
    X(archive_read_support_format_7zip)                                                            \
    X(archive_read_open_fd)                                                                        \
    X(archive_read_next_header)                                                                    \
    X(archive_read_data_block)                                                                     \
    X(archive_error_string)                                                                        \
    X(archive_entry_pathname)                                                                      \
    X(archive_entry_hardlink)                                                                      \
    X(archive_entry_symlink)                                                                       \
    X(archive_entry_stat)

MN_LIBRARY(loaded, MN_ARCHIVE_LIBRARY, SYMBOLS, NULL);

struct unpacking {
    struct archive *archive;
    int root;
    uint64_t bytes, limit_bytes, disk_bytes;
    uint64_t made_count; /* entries, and the folders that they imply */
};

/* A name in a folder. The root itself has none. */
struct place {
    int folder;
    const char *name;
    char *text;
};

static void place_release(struct place *place) {
    if (place->folder >= 0) close(place->folder);
    free(place->text);
}

static int enter(struct unpacking *unpacking, struct place *place, struct mn_error *err) {
    unpacking->made_count += mkdirat(place->folder, place->name, 0777) == 0;
    int inner = openat(place->folder, place->name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (inner < 0 && (errno == ENOTDIR || errno == ELOOP))
        return mn_fail(err, MN_EINVAL, "it would be written through the link or file \"%s\"",
                       place->name);
    if (inner < 0) return mn_fail_errno(err, "cannot create its folder");
    close(place->folder);
    place->folder = inner;
    return MN_OK;
}

static int find_place(struct unpacking *unpacking, const char *path, struct place *place,
                      struct mn_error *err) {
    *place = (struct place){fcntl(unpacking->root, F_DUPFD_CLOEXEC, 0), NULL, mn_copy_text(path)};
    if (*path == '/') return mn_fail(err, MN_EINVAL, "an absolute path is outside the folder");
    char *rest;
    int depth = 0;
    for (char *part = strtok_r(place->text, "/", &rest); part; part = strtok_r(NULL, "/", &rest)) {
        if (strcmp(part, ".") == 0) continue;
        if (strcmp(part, "..") == 0)
            return mn_fail(err, MN_EINVAL, "a \"..\" could lead outside the folder");
        if (++depth > MOST_DEPTH) return mn_fail(err, MN_EINVAL, "it is nested too deep");
        if (place->name) MN_TRY(enter(unpacking, place, err));
        place->name = part;
    }
    return MN_OK;
}

static int fail_to_read(const struct unpacking *unpacking, struct mn_error *err) {
    const char *why = loaded.archive_error_string(unpacking->archive);
    return mn_fail(err, MN_EINVAL, "%s", why ? why : "it is damaged or cut short");
}

static int check_room(const struct unpacking *unpacking, uint64_t bytes, struct mn_error *err) {
    if (bytes > unpacking->limit_bytes - unpacking->bytes)
        return mn_fail(err, MN_EINVAL,
                       "the archive holds more than the %" PRIu64 " bytes of MONSOON_ARCHIVE_LIMIT",
                       unpacking->limit_bytes);
    if (unpacking->bytes + bytes + unpacking->made_count * ENTRY_BYTES <= unpacking->disk_bytes)
        return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "the archive holds more than the %" PRIu64 " bytes that the disk can spare",
                   unpacking->disk_bytes);
}

/* A full disk would fail the host's other tasks too. Some file systems tell no size. */
static uint64_t measure_disk(int root) {
    struct statvfs disk;
    if (fstatvfs(root, &disk) != 0 || !disk.f_blocks) return UINT64_MAX;
    uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    return free_bytes - MN_MIN(free_bytes / 10, (uint64_t)SPARE_BYTES);
}

/* The size in a header may be absent or false, and a sparse file's blocks have gaps. */
static int copy_contents(struct unpacking *unpacking, uint64_t bytes, int fd,
                         struct mn_error *err) {
    MN_TRY(check_room(unpacking, bytes, err));
    for (;;) {
        const void *block;
        size_t count;
        la_int64_t offset;
        int status = loaded.archive_read_data_block(unpacking->archive, &block, &count, &offset);
        if (status == ARCHIVE_EOF) break;
        if (status != ARCHIVE_OK || offset < 0) return fail_to_read(unpacking, err);
        bytes = MN_MAX(bytes, (uint64_t)offset + count);
        MN_TRY(check_room(unpacking, bytes, err));
        for (size_t done = 0; done < count;) {
            ssize_t wrote = pwrite(fd, (const char *)block + done, count - done, offset + done);
            if (wrote < 0) return mn_fail_errno(err, "cannot write it");
            done += (size_t)wrote;
        }
    }
    unpacking->bytes += bytes;
    return ftruncate(fd, (off_t)bytes) == 0 ? MN_OK : mn_fail_errno(err, "cannot write it");
}

static int make_file(struct unpacking *unpacking, const struct stat *info,
                     const struct place *place, struct mn_error *err) {
    int fd = openat(place->folder, place->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                    (info->st_mode & 0777) | 0600);
    if (fd < 0) return mn_fail_errno(err, "cannot create it");
    int code = copy_contents(unpacking, (uint64_t)info->st_size, fd, err);
    futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, info->st_mtim});
    close(fd);
    return code;
}

static int make_hard_link(struct unpacking *unpacking, const char *target,
                          const struct place *place, struct mn_error *err) {
    struct place from;
    int code = find_place(unpacking, target, &from, err);
    if (code == MN_OK &&
        linkat(from.folder, from.name ? from.name : "", place->folder, place->name, 0) != 0)
        code = mn_fail_errno(err, "cannot link it to \"%s\"", target);
    place_release(&from);
    return code;
}

static int make_entry(struct unpacking *unpacking, struct archive_entry *entry, struct place *place,
                      struct mn_error *err) {
    const struct stat *info = loaded.archive_entry_stat(entry);
    const char *twin = loaded.archive_entry_hardlink(entry),
               *target = loaded.archive_entry_symlink(entry);
    if (S_ISDIR(info->st_mode)) return place->name ? enter(unpacking, place, err) : MN_OK;
    if (!place->name) return mn_fail(err, MN_EINVAL, "it has no name");
    unlinkat(place->folder, place->name, 0); /* a later entry replaces an earlier one */
    if (twin) return make_hard_link(unpacking, twin, place, err);
    if (S_ISREG(info->st_mode)) return make_file(unpacking, info, place, err);
    if (!S_ISLNK(info->st_mode) || !target)
        return mn_fail(err, MN_EINVAL, "it is neither a file, a folder nor a link");
    /* It may point anywhere, as a virtual environment's do, since we never follow it. */
    return symlinkat(target, place->folder, place->name) == 0
               ? MN_OK
               : mn_fail_errno(err, "cannot create it");
}

static int unpack(struct unpacking *unpacking, int fd, struct mn_error *err) {
    struct archive *archive = unpacking->archive;
    loaded.archive_read_support_filter_gzip(archive);
    loaded.archive_read_support_filter_bzip2(archive);
    loaded.archive_read_support_filter_xz(archive);
    loaded.archive_read_support_filter_zstd(archive);
    loaded.archive_read_support_format_tar(archive);
    loaded.archive_read_support_format_zip(archive);
    loaded.archive_read_support_format_7zip(archive);
    if (loaded.archive_read_open_fd(archive, fd, BLOCK_BYTES) != ARCHIVE_OK)
        return fail_to_read(unpacking, err);
    for (;;) {
        struct archive_entry *entry;
        int status = loaded.archive_read_next_header(archive, &entry);
        if (status == ARCHIVE_EOF) return MN_OK;
        const char *path = status == ARCHIVE_OK || status == ARCHIVE_WARN
                               ? loaded.archive_entry_pathname(entry)
                               : NULL;
        if (!path) return fail_to_read(unpacking, err);
        if (++unpacking->made_count > MOST_ENTRIES)
            return mn_fail(err, MN_EINVAL, "it has more than %d entries", MOST_ENTRIES);
        MN_TRY(check_room(unpacking, 0, err));
        struct place place;
        int code = find_place(unpacking, path, &place, err);
        if (code == MN_OK) code = make_entry(unpacking, entry, &place, err);
        place_release(&place);
        if (code != MN_OK) return mn_error_prefix(err, "\"%.300s\"", path);
    }
}

static int extract(int fd, const char *folder, struct mn_error *err) {
    MN_TRY(mn_library_load(&loaded_library, err));
    struct unpacking unpacking = {.limit_bytes = DEFAULT_LIMIT_BYTES};
    MN_TRY(mn_setting_size("MONSOON_ARCHIVE_LIMIT", &unpacking.limit_bytes, err));
    MN_TRY(mn_make_writable_folder(folder, err));
    unpacking.root = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (unpacking.root < 0) return mn_fail_errno(err, "cannot open %s", folder);
    unpacking.disk_bytes = measure_disk(unpacking.root);

    /* libarchive converts names to the locale's encoding, and the default one has only ASCII. */
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0), before = uselocale(utf8);
    unpacking.archive = loaded.archive_read_new();
    int code =
        unpacking.archive ? unpack(&unpacking, fd, err) : mn_fail(err, MN_ENOMEM, "out of memory");
    loaded.archive_read_free(unpacking.archive);
    uselocale(before);
    if (utf8) freelocale(utf8);
    close(unpacking.root);
    return code;
}

int mn_archive_extract(const char *path, const char *shown_name, const char *folder,
                       struct mn_error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return mn_fail_errno(err, "cannot open %s", shown_name);
    int code = extract(fd, folder, err);
    close(fd);
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "cannot unpack %s", shown_name);
}

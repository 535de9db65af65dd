#include "lib/storage/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/cache_folder.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"

/* Longer than a download can last without progress, with the default retries. */
enum { PATIENCE_MS = 600000, LONGEST_PAUSE_US = 50000 };

enum { NOTICED_BYTES = 32 << 20 };

#define PARTIAL ".partial"

struct entry {
    const struct mn_object *object;
    char *root, *folder;
    const char *name;
    int lock, fd; /* the file of locks, and the folder while its lock is held */
};

/* A file with no version is trusted by the process that fetched it, and by no other. */
static char *name_entry(const char *root, const struct mn_object *object) {
    static _Atomic int64_t process_mark; /* a process id alone repeats, and more so among hosts */
    int64_t none = 0, drawn = mn_now_us();
    if (!process_mark && getrandom(&drawn, sizeof drawn, 0) < 0) drawn = mn_now_us();
    atomic_compare_exchange_strong(&process_mark, &none, drawn);
    char *identity = object->version ? mn_format("%s\n%s", object->location, object->version)
                                     : mn_format("%s\n\n%d %" PRId64, object->location,
                                                 (int)getpid(), (int64_t)process_mark);
    XXH128_hash_t key = XXH3_128bits(identity, strlen(identity));
    free(identity);
    char size[24] = "unknown";
    if (object->bytes != MN_UNKNOWN_BYTES) snprintf(size, sizeof size, "%" PRIu64, object->bytes);
    return mn_format("%s/%016" PRIx64 "%016" PRIx64 "-%s", root, key.high64, key.low64, size);
}

static bool is_whole(const struct entry *entry) {
    struct stat info;
    return fstatat(entry->fd, entry->name, &info, 0) == 0 &&
           (entry->object->bytes == MN_UNKNOWN_BYTES ||
            entry->object->bytes == (uint64_t)info.st_size);
}

static int fill(const struct entry *entry, int fd, struct mn_error *err) {
    const struct mn_object *object = entry->object;
    bool is_sized = object->bytes != MN_UNKNOWN_BYTES;
    off_t offset = lseek(fd, 0, SEEK_END);
    if (!is_sized || !object->version || (uint64_t)offset > object->bytes) offset = 0;
    if (ftruncate(fd, offset) != 0 || lseek(fd, offset, SEEK_SET) < 0)
        return mn_fail_errno(err, "cannot write in the cache %s", entry->root);
    if (is_sized && !offset) MN_TRY(mn_cache_folder_admit(entry->root, object->bytes, err));
    if (is_sized && object->bytes - (uint64_t)offset >= NOTICED_BYTES) {
        char *shown = mn_redact(object->location);
        mn_log("fetching %.0f MB of %s", (double)(object->bytes - (uint64_t)offset) / 1e6, shown);
        free(shown);
    }
    MN_TRY(mn_store_read(object, (uint64_t)offset, fd, err));
    if (!is_sized)
        MN_TRY(mn_cache_folder_admit(entry->root, (uint64_t)lseek(fd, 0, SEEK_CUR), err));
    if (fdatasync(fd) != 0 || renameat(entry->fd, PARTIAL, entry->fd, entry->name) != 0)
        return mn_fail_errno(err, "cannot write in the cache %s", entry->root);
    fchmod(fd, 0444);
    return MN_OK;
}

/* A failure leaves nothing, since its cause may be a full disk or an object that changed. */
static int download(const struct entry *entry, struct mn_error *err) {
    int fd = openat(entry->fd, PARTIAL, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return mn_fail_errno(err, "cannot write in the cache %s", entry->root);
    int code = fill(entry, fd, err);
    close(fd);
    if (code != MN_OK) mn_remove_tree(entry->folder);
    return code;
}

/* A lock that another holds is no failure. */
static int try_lock(const struct entry *entry, short kind, bool *is_locked, struct mn_error *err) {
    *is_locked = mn_cache_folder_lock(entry->lock, mn_path_name(entry->folder), kind);
    if (*is_locked || errno == EAGAIN) return MN_OK;
    return mn_fail_errno(err,
                         "set MONSOON_CACHE to a folder on a local disk, since files cannot be "
                         "locked in %s",
                         entry->root);
}

/* The folder is opened only under the lock, when nobody can remove it. Opening it also makes NFS
 * forget what it knew of the names there before another host wrote them. */
static int open_entry(struct entry *entry, struct mn_error *err) {
    mn_refresh_folder_of(entry->folder);
    if (mkdir(entry->folder, 0700) != 0 && errno != EEXIST)
        return mn_fail_errno(err, "cannot write in the cache %s", entry->root);
    entry->fd = open(entry->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return entry->fd >= 0 ? MN_OK : mn_fail_errno(err, "cannot open %s", entry->folder);
}

/* Nobody blocks on a lock: a writer who waited would wait for as long as another's finished file
 * was in use. The shared lock is kept until it becomes exclusive, so nobody writes in between. */
static int try_to_hold(struct entry *entry, bool *is_held, struct mn_error *err) {
    MN_TRY(try_lock(entry, F_RDLCK, is_held, err));
    if (!*is_held) return MN_OK;
    MN_TRY(open_entry(entry, err));
    if (!is_whole(entry)) {
        MN_TRY(try_lock(entry, F_WRLCK, is_held, err));
        if (!*is_held) return try_lock(entry, F_UNLCK, &(bool){false}, err);
        MN_TRY(download(entry, err));
        MN_TRY(try_lock(entry, F_RDLCK, is_held, err));
    }
    futimens(entry->fd, NULL);
    return MN_OK;
}

static off_t measure_partial(const struct entry *entry) {
    struct stat info;
    return stat(mn_path("%s/" PARTIAL, entry->folder).text, &info) == 0 ? info.st_size : 0;
}

static int hold(struct entry *entry, struct mn_error *err) {
    int64_t deadline_ms = mn_now_ms() + PATIENCE_MS;
    off_t seen_bytes = 0;
    for (unsigned pause_us = 500;; pause_us = MN_MIN(2 * pause_us, (unsigned)LONGEST_PAUSE_US)) {
        bool is_held;
        int code = try_to_hold(entry, &is_held, err);
        if (entry->fd >= 0) close(entry->fd);
        entry->fd = -1;
        if (code != MN_OK || is_held) return code;
        off_t bytes = measure_partial(entry);
        if (bytes != seen_bytes) deadline_ms = mn_now_ms() + PATIENCE_MS;
        seen_bytes = bytes;
        if (mn_now_ms() > deadline_ms)
            return mn_fail(err, MN_EIO, "another process has stalled while fetching %s into %s",
                           entry->name, entry->folder);
        usleep(pause_us + (unsigned)(mn_now_us() % pause_us));
    }
}

int mn_cache_get(const struct mn_object *object, struct mn_cached *cached, struct mn_error *err) {
    *cached = (struct mn_cached){.lock = -1};
    if (!mn_url_is_remote(object->location)) {
        cached->path = mn_url_local_path(object->location);
        return MN_OK;
    }
    struct entry entry = {
        .object = object, .name = mn_path_name(object->name), .lock = -1, .fd = -1};
    if (!mn_is_inner_path(entry.name) || strcmp(entry.name, PARTIAL) == 0 ||
        strlen(entry.name) > NAME_MAX)
        entry.name = "file";
    MN_TRY(mn_cache_folder_find(&entry.root, err));
    entry.folder = name_entry(entry.root, object);
    int code = mn_cache_folder_open_locks(entry.root, &entry.lock, err);
    if (code == MN_OK) code = hold(&entry, err);
    *cached = (struct mn_cached){mn_format("%s/%s", entry.folder, entry.name), entry.lock};
    if (code != MN_OK) mn_cached_release(cached);
    free(entry.folder);
    free(entry.root);
    return code;
}

int mn_cache_visit(const char *location, struct mn_sighting *sighting, struct mn_cached *cached,
                   struct mn_error *err) {
    *cached = (struct mn_cached){0};
    struct mn_object object;
    if (!sighting->is_made && mn_url_is_remote(location)) {
        MN_TRY(mn_store_find(location, &object, NULL, err));
        *sighting = (struct mn_sighting){mn_copy_text(object.version), object.bytes, true};
        mn_object_release(&object);
    }
    object = (struct mn_object){mn_copy_text(location), mn_url_name(location),
                                mn_copy_text(sighting->version), sighting->bytes};
    int code = mn_cache_get(&object, cached, err);
    mn_object_release(&object);
    return code;
}

void mn_cached_release(struct mn_cached *cached) {
    if (cached->path && cached->lock >= 0) close(cached->lock);
    free(cached->path);
    *cached = (struct mn_cached){0};
}

/* What this process has localized. It asks the store once, and so sees one version throughout. */
static struct pin {
    char *location;
    struct mn_cached cached;
} * pins;
static size_t pin_count;
static pthread_mutex_t pins_lock = PTHREAD_MUTEX_INITIALIZER;

static char *find_pinned(const char *location) {
    char *path = NULL;
    pthread_mutex_lock(&pins_lock);
    for (size_t i = 0; i < pin_count && !path; i++)
        if (strcmp(pins[i].location, location) == 0) path = mn_copy_text(pins[i].cached.path);
    pthread_mutex_unlock(&pins_lock);
    return path;
}

int mn_cache_localize(const char *location, char **path, bool *is_missing, struct mn_error *err) {
    if (is_missing) *is_missing = false;
    *path = mn_url_is_remote(location) ? find_pinned(location) : mn_url_local_path(location);
    if (*path) return MN_OK;
    struct mn_object object;
    struct mn_cached cached;
    MN_TRY(mn_store_find(location, &object, is_missing, err));
    int code = mn_cache_get(&object, &cached, err);
    mn_object_release(&object);
    if (code != MN_OK) return code;
    pthread_mutex_lock(&pins_lock);
    MN_APPEND(pins, pin_count, (struct pin){mn_copy_text(location), cached});
    pthread_mutex_unlock(&pins_lock);
    *path = mn_copy_text(cached.path);
    return MN_OK;
}

void mn_cached_explain(const struct mn_cached *cached, const char *location, struct mn_error *err) {
    char *shown = mn_redact(location);
    size_t from = 0;
    for (const char *found; (found = strstr(err->text + from, cached->path));) {
        size_t offset = (size_t)(found - err->text);
        mn_error_set(err, err->code, "%.*s%s%s", (int)offset, err->text, shown,
                     found + strlen(cached->path));
        from = MN_MIN(offset + strlen(shown), strlen(err->text));
    }
    free(shown);
}

int mn_cache_explain(struct mn_error *err) {
    pthread_mutex_lock(&pins_lock);
    for (size_t i = 0; i < pin_count; i++)
        mn_cached_explain(&pins[i].cached, pins[i].location, err);
    pthread_mutex_unlock(&pins_lock);
    return err->code;
}

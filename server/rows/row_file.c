#include "server/rows/row_file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

enum {
    LEAST_GROWTH_BYTES = 1 << 20,
    USUAL_GROWTH_BYTES = 16 << 20, /* or a quarter of the file, since it is then mapped anew */
    /* Of the disk, a twentieth or this much stays free for logs and small jobs' checkpoints. */
    SPARED_BYTES = 1 << 30,
    ERASED_AT_ONCE = 256,
};

struct mn_row_file {
    char *folder;
    pthread_rwlock_t lock; /* the writer takes it alone to change the fields below */
    MDB_env *env;
    MDB_dbi database;
    size_t bytes;
    bool writes_in_place;
    int broken; /* an errno, once the file could not be mapped anew */
};

struct mn_row_file *mn_row_file_new(const char *folder) {
    struct mn_row_file *file = mn_alloc(1, sizeof *file);
    file->folder = mn_copy_text(folder);
    file->lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    return file;
}

void mn_row_file_free(struct mn_row_file *file) {
    if (!file) return;
    if (file->env) mdb_env_close(file->env);
    free(file->folder);
    free(file);
}

static struct mn_row_key key_in(const MDB_val *value) {
    struct mn_row_key key;
    memcpy(&key, value->mv_data, sizeof key);
    return key;
}

static int compare_keys(const MDB_val *a, const MDB_val *b) {
    return mn_row_key_compare(key_in(a), key_in(b));
}

/* The helpers below return an errno or one of LMDB's codes. */

static int measure_room(const struct mn_row_file *file, bool spares_some, size_t *bytes) {
    struct statfs disk;
    struct rlimit limit;
    if (statfs(file->folder, &disk) != 0 || getrlimit(RLIMIT_FSIZE, &limit) != 0) return errno;
    size_t free_bytes = disk.f_blocks ? disk.f_bavail * (size_t)disk.f_bsize : SIZE_MAX;
    size_t spared =
        spares_some ? MN_MIN(disk.f_blocks * (size_t)disk.f_bsize / 20, SPARED_BYTES) : 0;
    size_t allowed = limit.rlim_cur - MN_MIN(limit.rlim_cur, file->bytes);
    *bytes = MN_MIN(free_bytes - MN_MIN(free_bytes, spared), allowed);
    *bytes -= *bytes % LEAST_GROWTH_BYTES;
    return *bytes ? 0 : allowed < LEAST_GROWTH_BYTES ? EFBIG : ENOSPC;
}

/* Writing through the map takes 1.9 us a row, against 5. But a page that then finds no room kills
 * the process, so it is only for file systems that keep the blocks that they have promised. */
static bool can_write_in_place(const char *folder) {
    struct statfs disk;
    return statfs(folder, &disk) == 0 &&
           (disk.f_type == EXT4_SUPER_MAGIC || disk.f_type == XFS_SUPER_MAGIC ||
            disk.f_type == TMPFS_MAGIC);
}

static int allocate(const struct mn_row_file *file, MDB_env *env, size_t more_bytes) {
    int fd = -1;
    mdb_env_get_fd(env, &fd);
    return file->writes_in_place ? posix_fallocate(fd, (off_t)file->bytes, (off_t)more_bytes) : 0;
}

static int open_unnamed(const struct mn_row_file *file, MDB_env *env) {
    char *path = mn_format("%s/rows-XXXXXX", file->folder);
    int fd = mkostemp(path, O_CLOEXEC), code = fd < 0 ? errno : 0;
    if (fd >= 0) {
        close(fd);
        code = mdb_env_open(env, path,
                            MDB_NOSUBDIR | MDB_NOSYNC | MDB_NOTLS | MDB_NORDAHEAD |
                                (file->writes_in_place ? MDB_WRITEMAP : 0),
                            0600);
        char *lock_path = mn_format("%s-lock", path);
        unlink(lock_path);
        unlink(path);
        free(lock_path);
    }
    free(path);
    return code;
}

static int open_database(MDB_env *env, MDB_dbi *database) {
    MDB_txn *transaction;
    int code = mdb_txn_begin(env, NULL, 0, &transaction);
    if (code) return code;
    code = mdb_dbi_open(transaction, NULL, 0, database);
    if (!code) code = mdb_set_compare(transaction, *database, compare_keys);
    if (!code) return mdb_txn_commit(transaction);
    mdb_txn_abort(transaction);
    return code;
}

static int create(struct mn_row_file *file) {
    MDB_env *env = NULL;
    MDB_dbi database = 0;
    file->writes_in_place = can_write_in_place(file->folder);
    int code = measure_room(file, true, &(size_t){0});
    if (!code) code = mdb_env_create(&env);
    if (!code) code = mdb_env_set_mapsize(env, LEAST_GROWTH_BYTES);
    if (!code) code = open_unnamed(file, env);
    if (!code) code = allocate(file, env, LEAST_GROWTH_BYTES);
    if (!code) code = open_database(env, &database);
    if (code) {
        if (env) mdb_env_close(env);
        return code;
    }
    pthread_rwlock_wrlock(&file->lock);
    file->env = env;
    file->database = database;
    file->bytes = LEAST_GROWTH_BYTES;
    pthread_rwlock_unlock(&file->lock);
    return 0;
}

static int grow(struct mn_row_file *file, bool spares_some) {
    size_t room = 0;
    int code = measure_room(file, spares_some, &room);
    size_t wanted = spares_some ? MN_MAX(USUAL_GROWTH_BYTES, file->bytes / 4) : 1;
    /* Half, since checkpoints and other jobs want the rest. */
    size_t more = mn_round_up(MN_MIN(wanted, room / 2), LEAST_GROWTH_BYTES);
    if (!code) code = allocate(file, file->env, more);
    if (code) return code;
    pthread_rwlock_wrlock(&file->lock);
    file->bytes += more;
    file->broken = mdb_env_set_mapsize(file->env, file->bytes);
    pthread_rwlock_unlock(&file->lock);
    return file->broken;
}

struct change {
    const struct mn_row_write *writes; /* or NULL, to erase */
    size_t count;
    uint64_t erased_store;
    bool is_erased;
};

/* LMDB would copy a row's page and those above it, to keep a snapshot that nobody here needs: a row
 * that is being written is read from its buffer. So one that exists is overwritten where it lies,
 * if the map can be written to. That changes nothing of the tree. */
static int put_rows(const struct mn_row_file *file, MDB_cursor *cursor,
                    const struct change *change) {
    for (size_t i = 0; i < change->count; i++) {
        struct mn_row_write write = change->writes[i];
        MDB_val key = {sizeof write.key, &write.key}, row = {write.bytes, (void *)write.row}, old;
        int code = mdb_cursor_get(cursor, &key, &old, MDB_SET);
        if (code && code != MDB_NOTFOUND) return code;
        if (!write.bytes)
            code = code ? 0 : mdb_cursor_del(cursor, 0);
        else if (!code && file->writes_in_place && old.mv_size == write.bytes)
            memcpy(old.mv_data, write.row, write.bytes);
        else
            code = mdb_cursor_put(cursor, &key, &row, 0);
        if (code) return code;
    }
    return 0;
}

static int erase_rows(MDB_cursor *cursor, struct change *change) {
    for (size_t i = 0; i < ERASED_AT_ONCE; i++) {
        struct mn_row_key first = {change->erased_store, 0};
        MDB_val key = {sizeof first, &first}, row;
        int code = mdb_cursor_get(cursor, &key, &row, MDB_SET_RANGE);
        change->is_erased = code == MDB_NOTFOUND || (!code && key_in(&key).store != first.store);
        if (change->is_erased) break;
        if (!code) code = mdb_cursor_del(cursor, 0);
        if (code) return code;
    }
    return 0;
}

static int try_change(const struct mn_row_file *file, struct change *change) {
    MDB_txn *transaction;
    MDB_cursor *cursor;
    int code = mdb_txn_begin(file->env, NULL, 0, &transaction);
    if (code) return code;
    code = mdb_cursor_open(transaction, file->database, &cursor);
    if (!code) code = change->writes ? put_rows(file, cursor, change) : erase_rows(cursor, change);
    if (!code) return mdb_txn_commit(transaction);
    mdb_txn_abort(transaction);
    return code;
}

/* Erasing copies pages too, and may take the last of the disk for that, since it makes room. */
static int make_change(struct mn_row_file *file, struct change *change, struct mn_error *err) {
    int code = file->env ? file->broken : create(file);
    while (!code && (code = try_change(file, change)) == MDB_MAP_FULL)
        code = grow(file, change->writes != NULL);
    if (!code) return MN_OK;
    return mn_fail(err, MN_EIO, "cannot write rows to %s: %s", file->folder, mdb_strerror(code));
}

int mn_row_file_write(struct mn_row_file *file, const struct mn_row_write *writes, size_t count,
                      struct mn_error *err) {
    return count ? make_change(file, &(struct change){writes, .count = count}, err) : MN_OK;
}

int mn_row_file_erase(struct mn_row_file *file, uint64_t store, bool *is_done,
                      struct mn_error *err) {
    struct change change = {.erased_store = store, .is_erased = true};
    if (file->env) MN_TRY(make_change(file, &change, err));
    *is_done = change.is_erased;
    return MN_OK;
}

struct mn_row_reading mn_row_reading_begin(struct mn_row_file *file) {
    pthread_rwlock_rdlock(&file->lock);
    struct mn_row_reading reading = {file, .code = file->broken};
    if (!file->env || reading.code) return reading;
    reading.code = mdb_txn_begin(file->env, NULL, MDB_RDONLY, &reading.transaction);
    if (!reading.code)
        reading.code = mdb_cursor_open(reading.transaction, file->database, &reading.cursor);
    return reading;
}

static const void *read_row(struct mn_row_reading *reading, struct mn_row_key *key,
                            MDB_cursor_op operation) {
    if (!reading->cursor || reading->code) return NULL;
    MDB_val found = {sizeof *key, key}, row;
    int code = operation == MDB_SET
                   ? mdb_get(reading->transaction, reading->file->database, &found, &row)
                   : mdb_cursor_get(reading->cursor, &found, &row, operation);
    if (code != MDB_NOTFOUND) reading->code = code;
    if (code) return NULL;
    *key = key_in(&found);
    return row.mv_data;
}

const void *mn_row_reading_get(struct mn_row_reading *reading, struct mn_row_key key) {
    return read_row(reading, &key, MDB_SET);
}

const void *mn_row_reading_seek(struct mn_row_reading *reading, struct mn_row_key *key) {
    return read_row(reading, key, MDB_SET_RANGE);
}

const void *mn_row_reading_next(struct mn_row_reading *reading, struct mn_row_key *key) {
    return read_row(reading, key, MDB_NEXT);
}

int mn_row_reading_end(struct mn_row_reading *reading, struct mn_error *err) {
    if (reading->cursor) mdb_cursor_close(reading->cursor);
    if (reading->transaction) mdb_txn_abort(reading->transaction);
    pthread_rwlock_unlock(&reading->file->lock);
    if (!reading->code) return MN_OK;
    return mn_fail(err, MN_EIO, "cannot read rows from %s: %s", reading->file->folder,
                   mdb_strerror(reading->code));
}

#include "scheduler/store.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "lib/base/file.h"
#include "lib/base/guard.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

/* Twelve days at a million a second. By then the calendar, in microseconds, is ahead. */
#define RESERVED_SERIALS (UINT64_C(1) << 40)

struct header {
    uint64_t version, reserved_below;
};

struct mn_store {
    char *path;
    MDB_env *environment;
    struct header header;
};

static int check(const struct mn_store *store, int code, struct mn_error *err) {
    return code == 0 ? MN_OK
                     : mn_fail(err, code > 0 ? MN_EIO : MN_EINVAL, "%s: %s", store->path,
                               mdb_strerror(code));
}

static int try_put(struct mn_store *store, uint64_t id, const void *data, size_t bytes) {
    uint64_t key = htobe64(id), checksum = XXH3_64bits(data, bytes);
    MDB_val name = {sizeof key, &key}, value = {bytes + sizeof checksum, NULL};
    MDB_txn *transaction;
    MDB_dbi table;
    int code = mdb_txn_begin(store->environment, NULL, 0, &transaction);
    if (code != 0) return code;
    code = mdb_dbi_open(transaction, NULL, 0, &table);
    if (code == 0)
        code = data ? mdb_put(transaction, table, &name, &value, MDB_RESERVE)
                    : mdb_del(transaction, table, &name, NULL);
    if (code != 0) {
        mdb_txn_abort(transaction);
        return code == MDB_NOTFOUND ? 0 : code;
    }
    if (data) {
        memcpy(value.mv_data, data, bytes);
        memcpy((char *)value.mv_data + bytes, &checksum, sizeof checksum);
    }
    return mdb_txn_commit(transaction);
}

int mn_store_put(struct mn_store *store, uint64_t id, const void *record, size_t bytes,
                 struct mn_error *err) {
    int code;
    while ((code = try_put(store, id, record, bytes)) == MDB_MAP_FULL) {
        MDB_envinfo info;
        mdb_env_info(store->environment, &info);
        MN_TRY(check(store, mdb_env_set_mapsize(store->environment, 2 * info.me_mapsize), err));
    }
    return check(store, code, err);
}

/* The write meets what an allocation that is already there would not: a limit on files' sizes, or a
 * file system that has turned read-only. */
int mn_store_make_room(struct mn_store *store, size_t bytes, struct mn_error *err) {
    MDB_envinfo info;
    MDB_stat tree;
    int fd;
    mdb_env_info(store->environment, &info);
    mdb_env_stat(store->environment, &tree);
    mdb_env_get_fd(store->environment, &fd);
    off_t used = (off_t)((info.me_last_pgno + 1) * tree.ms_psize);
    MN_TRY(check(store, posix_fallocate(fd, used, (off_t)bytes), err));
    return check(store, pwrite(fd, "", 1, used + (off_t)bytes - 1) == 1 ? 0 : errno, err);
}

/* With one thread and no other process, a page stays as it is after its reader has ended. */
const uint8_t *mn_store_get(struct mn_store *store, uint64_t id, size_t *bytes) {
    uint64_t key = htobe64(id);
    MDB_txn *transaction;
    MDB_dbi table;
    MDB_val value;
    if (mdb_txn_begin(store->environment, NULL, MDB_RDONLY, &transaction) != 0) return NULL;
    bool is_there = mdb_dbi_open(transaction, NULL, 0, &table) == 0 &&
                    mdb_get(transaction, table, &(MDB_val){sizeof key, &key}, &value) == 0;
    mdb_txn_abort(transaction);
    if (!is_there) return NULL;
    *bytes = value.mv_size - sizeof(uint64_t);
    return value.mv_data;
}

/* A pass over the entries, whose ids must rise from 0. It owns the transaction and cursor. */
struct walk {
    struct mn_store *store;
    int (*visit)(struct walk *walk, uint64_t id, const void *data, size_t bytes,
                 struct mn_error *err);
    mn_store_reader *take;
    void *context;
    MDB_txn *transaction;
    MDB_cursor *cursor;
};

static int damaged(const struct mn_store *store, uint64_t id, const char *how,
                   struct mn_error *err) {
    return mn_fail(err, MN_EINVAL, "%s is damaged: entry %" PRIu64 " %s", store->path, id, how);
}

/* `*id` is the least that the entry can have, and then the one that it has. */
static int visit_next(struct walk *walk, uint64_t *id, struct mn_error *err) {
    MDB_val key, value;
    uint64_t found, checksum;
    if (mdb_cursor_get(walk->cursor, &key, &value, MDB_NEXT) != 0 || key.mv_size != sizeof found ||
        value.mv_size < sizeof checksum)
        return damaged(walk->store, *id, "is missing", err);
    memcpy(&found, key.mv_data, sizeof found);
    found = be64toh(found);
    if (found < *id || (*id == 0 && found > 0)) return damaged(walk->store, *id, "is missing", err);
    *id = found;
    size_t bytes = value.mv_size - sizeof checksum;
    memcpy(&checksum, (char *)value.mv_data + bytes, sizeof checksum);
    if (checksum != XXH3_64bits(value.mv_data, bytes))
        return damaged(walk->store, *id, "has a wrong checksum", err);
    return walk->visit(walk, *id, value.mv_data, bytes, err);
}

static int walk_entries(struct walk *walk, struct mn_error *err) {
    struct mn_store *store = walk->store;
    MDB_dbi table;
    MDB_stat tree;
    MDB_val key, value;
    MN_TRY(
        check(store, mdb_txn_begin(store->environment, NULL, MDB_RDONLY, &walk->transaction), err));
    MN_TRY(check(store, mdb_dbi_open(walk->transaction, NULL, 0, &table), err));
    MN_TRY(check(store, mdb_stat(walk->transaction, table, &tree), err));
    MN_TRY(check(store, mdb_cursor_open(walk->transaction, table, &walk->cursor), err));
    for (uint64_t id = 0, i = 0; i < MN_MAX(tree.ms_entries, 1); id++, i++)
        MN_TRY(visit_next(walk, &id, err));
    if (mdb_cursor_get(walk->cursor, &key, &value, MDB_NEXT) != MDB_NOTFOUND)
        return damaged(store, tree.ms_entries, "should not be there", err);
    return MN_OK;
}

static void end_walk(struct walk *walk) {
    if (walk->cursor) mdb_cursor_close(walk->cursor);
    if (walk->transaction) mdb_txn_abort(walk->transaction);
}

static int read_record(struct walk *walk, uint64_t id, const void *data, size_t bytes,
                       struct mn_error *err) {
    if (id == 0 || walk->take(walk->context, id, data, bytes, err) == MN_OK) return MN_OK;
    return mn_error_prefix(err, "%s: entry %" PRIu64, walk->store->path, id);
}

int mn_store_read_all(struct mn_store *store, mn_store_reader *take, void *context,
                      struct mn_error *err) {
    struct walk walk = {store, read_record, take, .context = context};
    int code = walk_entries(&walk, err);
    end_walk(&walk);
    return code;
}

static void on_assertion(MDB_env *environment, const char *message) {
    (void)environment, (void)message;
    mn_guard_trip();
}

static int open_environment(struct mn_store *store, unsigned flags, struct mn_error *err) {
    MN_TRY(check(store, mdb_env_create(&store->environment), err));
    mdb_env_set_assert(store->environment, on_assertion);
    /* The caller has locked the folder, and LMDB's own lock file would only be in the way. */
    flags |= MDB_NOSUBDIR | MDB_NOLOCK;
    return check(store, mdb_env_open(store->environment, store->path, flags, 0600), err);
}

static int read_header(const struct walk *walk, const void *data, size_t bytes,
                       struct header *header, struct mn_error *err) {
    header->version = 0;
    memcpy(header, data, MN_MIN(bytes, sizeof *header));
    if (header->version == MN_STORE_VERSION) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "%s has format version %" PRIu64 ", but this monsoon reads version %d",
                   walk->store->path, header->version, MN_STORE_VERSION);
}

static int copy_entry(struct walk *walk, uint64_t id, const void *data, size_t bytes,
                      struct mn_error *err) {
    struct mn_store *fresh = walk->context;
    if (id == 0) MN_TRY(read_header(walk, data, bytes, &fresh->header, err));
    return mn_store_put(fresh, id, data, bytes, err);
}

static int open_and_walk(void *context, struct mn_error *err) {
    struct walk *walk = context;
    if (open_environment(walk->store, MDB_RDONLY, err) != MN_OK)
        return mn_error_prefix(err, "the stored jobs are damaged or out of reach");
    return walk_entries(walk, err);
}

static int walk_file(const char *path, struct walk walk, struct mn_error *err) {
    struct mn_store found = {.path = (char *)path};
    walk.store = &found;
    mn_guard_install();
    int code = mn_guard_run(open_and_walk, &walk, path, err);
    end_walk(&walk);
    if (found.environment) mdb_env_close(found.environment);
    return code;
}

static int read_found_record(struct walk *walk, uint64_t id, const void *data, size_t bytes,
                             struct mn_error *err) {
    return id == 0 ? read_header(walk, data, bytes, &walk->store->header, err)
                   : read_record(walk, id, data, bytes, err);
}

int mn_store_read_folder(const char *folder, mn_store_reader *take, void *context,
                         struct mn_error *err) {
    struct walk walk = {.visit = read_found_record, .take = take, .context = context};
    return walk_file(mn_path("%s/jobs.mdb", folder).text, walk, err);
}

/* LMDB has no checksums of its own, and a write to a damaged page could do anything. So the file
 * that we find is only read, and a checked copy takes its place. */
static int renew(struct mn_store *store, const char *path, bool syncs, struct mn_error *err) {
    unlink(store->path);
    MN_TRY(open_environment(store, MDB_NOSYNC, err));
    store->header.version = MN_STORE_VERSION;
    bool is_first = access(path, F_OK) != 0 && errno == ENOENT;
    MN_TRY(is_first ? mn_store_put(store, 0, &store->header, sizeof store->header, err)
                    : walk_file(path, (struct walk){.visit = copy_entry, .context = store}, err));
    MN_TRY(check(store, mdb_env_set_flags(store->environment, MDB_NOSYNC, !syncs), err));
    MN_TRY(check(store, mdb_env_sync(store->environment, syncs), err));
    if (rename(store->path, path) != 0) return mn_fail_errno(err, "cannot replace %s", path);
    if (syncs) mn_sync_folder_of(path);
    return MN_OK;
}

static int check_entry(struct walk *walk, uint64_t id, const void *data, size_t bytes,
                       struct mn_error *err) {
    return id == 0 ? read_header(walk, data, bytes, walk->context, err) : MN_OK;
}

/* With no room for a copy, the file itself has to do, once all its entries have been checked. It
 * has room of its own for the open jobs to end; see mn_store_make_room. */
static int reuse(struct mn_store *store, bool syncs, struct mn_error *err) {
    if (store->environment) mdb_env_close(store->environment);
    store->environment = NULL;
    MN_TRY(walk_file(store->path, (struct walk){.visit = check_entry, .context = &store->header},
                     err));
    return open_environment(store, syncs ? 0 : MDB_NOSYNC, err);
}

int mn_store_open(const char *folder, bool syncs, struct mn_store **out, struct mn_error *err) {
    struct mn_store *store = mn_alloc(1, sizeof *store);
    char *path = mn_format("%s/jobs.mdb", folder);
    store->path = mn_format("%s.tmp", path);
    int code = renew(store, path, syncs, err);
    if (code != MN_OK) unlink(store->path);
    mn_replace_text(&store->path, path);
    if (code == MN_EIO && access(path, F_OK) == 0) code = reuse(store, syncs, err);
    if (code != MN_OK) mn_store_close(store);
    *out = code == MN_OK ? store : NULL;
    return code;
}

void mn_store_close(struct mn_store *store) {
    if (!store) return;
    if (store->environment) mdb_env_close(store->environment);
    free(store->path);
    free(store);
}

int mn_store_reserve_serials(struct mn_store *store, uint64_t *first, struct mn_error *err) {
    *first = MN_MAX(store->header.reserved_below, (uint64_t)time(NULL) * 1000000);
    store->header.reserved_below = *first + RESERVED_SERIALS;
    return mn_store_put(store, 0, &store->header, sizeof store->header, err);
}

#include "scheduler/store.h"

#include <endian.h>
#include <inttypes.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/text.h"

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
    return code == 0 ? MN_OK : mn_fail(err, MN_EIO, "%s: %s", store->path, mdb_strerror(code));
}

static int try_put(struct mn_store *store, uint64_t id, const void *data, size_t bytes) {
    uint64_t key = htobe64(id), checksum = XXH3_64bits(data, bytes);
    MDB_val value = {bytes + sizeof checksum, NULL};
    MDB_txn *transaction;
    MDB_dbi table;
    int code = mdb_txn_begin(store->environment, NULL, 0, &transaction);
    if (code != 0) return code;
    code = mdb_dbi_open(transaction, NULL, 0, &table);
    if (code == 0)
        code = mdb_put(transaction, table, &(MDB_val){sizeof key, &key}, &value, MDB_RESERVE);
    if (code != 0) {
        mdb_txn_abort(transaction);
        return code;
    }
    memcpy(value.mv_data, data, bytes);
    memcpy((char *)value.mv_data + bytes, &checksum, sizeof checksum);
    return mdb_txn_commit(transaction);
}

int mn_store_put(struct mn_store *store, uint64_t job, const void *record, size_t bytes,
                 struct mn_error *err) {
    int code;
    while ((code = try_put(store, job, record, bytes)) == MDB_MAP_FULL) {
        MDB_envinfo info;
        mdb_env_info(store->environment, &info);
        MN_TRY(check(store, mdb_env_set_mapsize(store->environment, 2 * info.me_mapsize), err));
    }
    return check(store, code, err);
}

static int take_entry(struct mn_store *store, const MDB_val *key, const MDB_val *value,
                      mn_store_reader *take, void *context, struct mn_error *err) {
    uint64_t id, checksum;
    if (key->mv_size != sizeof id || value->mv_size < sizeof checksum)
        return mn_fail(err, MN_EINVAL, "%s is not a scheduler's state", store->path);
    size_t bytes = value->mv_size - sizeof checksum;
    memcpy(&id, key->mv_data, sizeof id);
    memcpy(&checksum, (char *)value->mv_data + bytes, sizeof checksum);
    id = be64toh(id);
    if (checksum != XXH3_64bits(value->mv_data, bytes))
        return mn_fail(err, MN_EINVAL, "%s is damaged: entry %" PRIu64 " has a wrong checksum",
                       store->path, id);
    if (id == 0) memcpy(&store->header, value->mv_data, MN_MIN(bytes, sizeof store->header));
    if (store->header.version != MN_STORE_VERSION)
        return mn_fail(err, MN_EINVAL,
                       "%s has format version %" PRIu64 ", but this monsoon reads version %d",
                       store->path, store->header.version, MN_STORE_VERSION);
    if (id == 0 || !take) return MN_OK;

    Mn__JobRecord *record = mn__job_record__unpack(NULL, bytes, value->mv_data);
    int code = record ? take(context, record, err) : mn_fail(err, MN_EINVAL, "it cannot be read");
    if (record) mn__job_record__free_unpacked(record, NULL);
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "%s: job %" PRIu64, store->path, id);
}

/* With no `take`, it reads the header alone. */
int mn_store_read_jobs(struct mn_store *store, mn_store_reader *take, void *context,
                       struct mn_error *err) {
    MDB_txn *transaction;
    MDB_dbi table;
    MDB_cursor *cursor = NULL;
    MDB_val key, value;
    MN_TRY(check(store, mdb_txn_begin(store->environment, NULL, MDB_RDONLY, &transaction), err));
    int code = check(store, mdb_dbi_open(transaction, NULL, 0, &table), err);
    if (code == MN_OK) code = check(store, mdb_cursor_open(transaction, table, &cursor), err);
    for (int found; code == MN_OK &&
                    (found = mdb_cursor_get(cursor, &key, &value, MDB_NEXT)) != MDB_NOTFOUND;) {
        code = check(store, found, err);
        if (code == MN_OK) code = take_entry(store, &key, &value, take, context, err);
        if (!take) break;
    }
    if (cursor) mdb_cursor_close(cursor);
    mdb_txn_abort(transaction);
    return code;
}

static int open_environment(struct mn_store *store, bool syncs, struct mn_error *err) {
    /* The caller has locked the folder, and LMDB's own lock file would only be in the way. */
    unsigned flags = MDB_NOSUBDIR | MDB_NOLOCK | (syncs ? 0 : MDB_NOSYNC);
    MN_TRY(check(store, mdb_env_create(&store->environment), err));
    MN_TRY(check(store, mdb_env_open(store->environment, store->path, flags, 0600), err));
    store->header.version = MN_STORE_VERSION;
    return mn_store_read_jobs(store, NULL, NULL, err);
}

int mn_store_open(const char *folder, bool syncs, struct mn_store **out, struct mn_error *err) {
    struct mn_store *store = mn_alloc(1, sizeof *store);
    store->path = mn_format("%s/jobs.mdb", folder);
    int code = open_environment(store, syncs, err);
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

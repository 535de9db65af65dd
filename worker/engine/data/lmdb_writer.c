#include "worker/engine/data/lmdb_writer.h"

#include <dirent.h>
#include <errno.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

/* The map cannot grow inside a transaction, so each starts with room for the most that its records
 * can take: half-empty pages, and a copy of the path down the tree. */
enum { TRANSACTION_ROOM_BYTES = 32 << 20, PATH_BYTES = 32 << 10 };

struct mn_lmdb_writer {
    char *path, *folder, *file; /* the last two are temporary */
    MDB_env *env;
    MDB_txn *txn;
    MDB_dbi dbi;
    size_t room_bytes;
};

static int check(const struct mn_lmdb_writer *writer, int status, struct mn_error *err) {
    if (status == 0) return MN_OK;
    /* LMDB reports a short write as EIO. */
    return mn_fail(err, MN_EIO, "cannot write %s: %s%s", writer->path, mdb_strerror(status),
                   status == EIO ? "; is the disk full?" : "");
}

static bool is_vacant(const char *path) {
    struct stat info;
    if (lstat(path, &info) != 0) return true;
    DIR *folder = S_ISDIR(info.st_mode) ? opendir(path) : NULL;
    if (!folder) return false;
    int entries = 0;
    while (entries <= 2 && readdir(folder)) entries++;
    closedir(folder);
    return entries <= 2;
}

static int create(struct mn_lmdb_writer *writer, struct mn_error *err) {
    if (!*writer->path) return mn_fail(err, MN_EINVAL, "the name of a database cannot be empty");
    if (!is_vacant(writer->path))
        return mn_fail(err, MN_EINVAL, "%s already exists; remove it, or choose another name",
                       writer->path);
    char *parent = mn_path_folder(writer->path);
    int code = mn_make_writable_folder(parent, err);
    free(parent);
    MN_TRY(code);
    writer->folder = mn_format("%s.%d.tmp", writer->path, (int)getpid());
    writer->file = mn_format("%s/data.mdb", writer->folder);
    unlink(writer->file);
    MN_TRY(mn_make_writable_folder(writer->folder, err));
    MN_TRY(check(writer, mdb_env_create(&writer->env), err));
    return check(writer, mdb_env_open(writer->env, writer->folder, MDB_NOSYNC | MDB_NOLOCK, 0666),
                 err);
}

int mn_lmdb_writer_new(const char *path, struct mn_lmdb_writer **out, struct mn_error *err) {
    int length = (int)strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    *out = mn_alloc(1, sizeof **out);
    (*out)->path = mn_format("%.*s", length, path);
    int code = create(*out, err);
    if (code != MN_OK) {
        mn_lmdb_writer_free(*out);
        *out = NULL;
    }
    return code;
}

static int end_transaction(struct mn_lmdb_writer *writer) {
    int status = writer->txn ? mdb_txn_commit(writer->txn) : 0;
    writer->txn = NULL;
    writer->room_bytes = 0;
    return status;
}

static int reserve(struct mn_lmdb_writer *writer, size_t bytes) {
    int status = 0;
    if (bytes > writer->room_bytes) {
        MDB_envinfo info;
        MDB_stat tree;
        status = end_transaction(writer);
        writer->room_bytes = TRANSACTION_ROOM_BYTES + bytes;
        if (!status) status = mdb_env_info(writer->env, &info);
        if (!status) status = mdb_env_stat(writer->env, &tree);
        if (!status)
            status = mdb_env_set_mapsize(
                writer->env,
                mn_round_up(info.me_last_pgno * tree.ms_psize + 2 * writer->room_bytes, 1 << 20));
        if (!status) status = mdb_txn_begin(writer->env, NULL, 0, &writer->txn);
        if (!status) status = mdb_dbi_open(writer->txn, NULL, 0, &writer->dbi);
    }
    writer->room_bytes -= bytes;
    return status;
}

int mn_lmdb_writer_put(struct mn_lmdb_writer *writer, const char *key, struct mn_bytes value,
                       struct mn_error *err) {
    MDB_val name = {strlen(key), (void *)key}, data = {value.size, (void *)value.data};
    MN_TRY(check(writer, reserve(writer, 2 * value.size + PATH_BYTES), err));
    int status = mdb_put(writer->txn, writer->dbi, &name, &data, MDB_APPEND);
    if (status == MDB_KEYEXIST)
        status = mdb_put(writer->txn, writer->dbi, &name, &data, MDB_NOOVERWRITE);
    if (status == MDB_KEYEXIST)
        return mn_fail(err, MN_EINVAL, "two records for %s have the key \"%s\"", writer->path, key);
    return check(writer, status, err);
}

int mn_lmdb_writer_commit(struct mn_lmdb_writer *writer, struct mn_error *err) {
    MN_TRY(check(writer, end_transaction(writer), err));
    MN_TRY(check(writer, mdb_env_sync(writer->env, true), err));
    /* A folder can be renamed over nothing but an empty one. */
    if (rename(writer->folder, writer->path) != 0)
        return mn_fail_errno(err, "cannot create %s", writer->path);
    return MN_OK;
}

void mn_lmdb_writer_free(struct mn_lmdb_writer *writer) {
    if (!writer) return;
    if (writer->txn) mdb_txn_abort(writer->txn);
    if (writer->env) mdb_env_close(writer->env);
    if (writer->folder) {
        unlink(writer->file);
        rmdir(writer->folder);
    }
    free(writer->path);
    free(writer->folder);
    free(writer->file);
    free(writer);
}

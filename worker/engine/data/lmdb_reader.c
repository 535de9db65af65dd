/* LMDB cannot seek by number, so the reader notes a key at every so many records as it passes them,
 * and steps on from the nearest. LMDB has no checksums either: every step checks that keys rise,
 * and the last one that the count in the header was true. */
#include "worker/engine/data/lmdb_reader.h"

#include <assert.h>
#include <inttypes.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/guard.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/mapped_file.h"
#include "worker/engine/data/lmdb_tree.h"

enum {
    MOST_LANDMARKS = 1 << 16,
    MOST_DIGITS = 19,
    LONGEST_KEY_BYTES = 511,
    LEAST_FILE_BYTES = 2 * 4096,
    LARGE_FILE_BYTES = 256 << 20,
    LARGE_VALUE_BYTES = 16 << 10,
};

#define NOWHERE UINT64_MAX

struct mn_lmdb_reader {
    char *path; /* for messages */
    char *file; /* the data file, on this host */
    size_t file_bytes;
    bool skips_read_ahead;
    MDB_env *env;
    MDB_txn *txn;
    MDB_dbi dbi;
    MDB_cursor *cursor;
    struct mn_mapped_file mapping; /* these two replace the library for its format 1.0 */
    struct mn_lmdb_tree tree;
    uint64_t count;

    uint64_t index; /* where the cursor stands, or NOWHERE */
    MDB_val key, value;

    MDB_val *landmarks; /* the key of record i * spacing */
    uint64_t landmark_count, spacing;

    /* Caffe's tools begin each key with the record's number. Where that holds this is its width,
     * and a far record is found without a walk through the file. */
    int number_width;
};

static int damaged(const struct mn_lmdb_reader *reader, const char *why, struct mn_error *err) {
    return mn_fail(err, MN_EINVAL, "%s is damaged: %s", reader->path, why);
}

static int move(struct mn_lmdb_reader *reader, MDB_cursor_op how) {
    reader->index = NOWHERE; /* stays so if the library faults */
    if (!reader->env) return mn_lmdb_tree_move(&reader->tree, &reader->key, &reader->value, how);
    return mdb_cursor_get(reader->cursor, &reader->key, &reader->value, how);
}

static int step(struct mn_lmdb_reader *reader, struct mn_error *err) {
    uint64_t index = reader->index + 1;
    MDB_val before = reader->key;
    int status = move(reader, MDB_NEXT);
    if (status == MDB_NOTFOUND)
        return mn_fail(err, MN_EINVAL,
                       "%s is damaged: it ends after %" PRIu64 " of %" PRIu64 " records",
                       reader->path, index, reader->count);
    if (status != 0) return damaged(reader, mdb_strerror(status), err);
    if ((reader->env ? mdb_cmp(reader->txn, reader->dbi, &before, &reader->key)
                     : mn_lmdb_tree_compare(&before, &reader->key)) >= 0)
        return damaged(reader, "its keys are out of order", err);
    reader->index = index;
    if (index == reader->landmark_count * reader->spacing)
        reader->landmarks[reader->landmark_count++] = reader->key;
    return MN_OK;
}

static bool key_starts_with(const struct mn_lmdb_reader *reader, const char *digits, int width) {
    return reader->key.mv_size >= (size_t)width &&
           memcmp(reader->key.mv_data, digits, (size_t)width) == 0;
}

static bool jump_by_number(struct mn_lmdb_reader *reader, uint64_t index) {
    char digits[MOST_DIGITS + 2];
    int width = snprintf(digits, sizeof digits, "%0*" PRIu64, reader->number_width, index);
    reader->key = (MDB_val){(size_t)width, digits};
    if (width == reader->number_width && move(reader, MDB_SET_RANGE) == 0 &&
        key_starts_with(reader, digits, width)) {
        reader->index = index;
        return true;
    }
    reader->number_width = 0;
    reader->index = NOWHERE;
    return false;
}

static int seek(struct mn_lmdb_reader *reader, uint64_t index, struct mn_error *err) {
    assert(reader->spacing > 0);
    bool is_near = reader->index <= index && index - reader->index <= reader->spacing;
    if (!is_near && reader->number_width && jump_by_number(reader, index)) return MN_OK;
    uint64_t landmark = MN_MIN(index / reader->spacing, reader->landmark_count - 1);
    bool is_next = reader->index != NOWHERE && reader->index + 1 == index;
    if (!is_next && (reader->index > index || reader->index < landmark * reader->spacing)) {
        reader->key = reader->landmarks[landmark];
        int status = move(reader, MDB_SET_KEY);
        if (status != 0) return damaged(reader, mdb_strerror(status), err);
        reader->index = landmark * reader->spacing;
    }
    while (reader->index < index) MN_TRY(step(reader, err));
    return MN_OK;
}

int mn_lmdb_reader_get(struct mn_lmdb_reader *reader, uint64_t index, struct mn_bytes *value,
                       struct mn_error *err) {
    MN_TRY(seek(reader, index, err));
    *value = (struct mn_bytes){reader->value.mv_data, reader->value.mv_size};
    if (value->size > reader->file_bytes) return damaged(reader, "a record exceeds the file", err);
    if (index + 1 == reader->count && move(reader, MDB_NEXT) != MDB_NOTFOUND)
        return damaged(reader, "it holds more records than its header says", err);
    if (reader->skips_read_ahead && value->size >= LARGE_VALUE_BYTES) {
        size_t offset = (uintptr_t)value->data % (size_t)getpagesize();
        madvise((void *)(value->data - offset), value->size + offset, MADV_WILLNEED);
    }
    return MN_OK;
}

int mn_lmdb_reader_key(struct mn_lmdb_reader *reader, uint64_t index, char **text,
                       struct mn_error *err) {
    MN_TRY(seek(reader, index, err));
    const uint8_t *key = reader->key.mv_data;
    size_t size = MN_MIN(reader->key.mv_size, (size_t)LONGEST_KEY_BYTES);
    bool is_text = true;
    for (size_t i = 0; i < size; i++) is_text &= key[i] >= ' ';
    *text = mn_alloc(2 * size + 1, 1);
    if (is_text) memcpy(*text, key, size);
    for (size_t i = 0; i < size && !is_text; i++) sprintf(*text + 2 * i, "%02x", key[i]);
    return MN_OK;
}

static void on_assertion(MDB_env *env, const char *message) {
    (void)env, (void)message;
    mn_guard_trip();
}

static int begin(struct mn_lmdb_reader *reader) {
    struct mn_mapped_file *mapping = &reader->mapping;
    if (mn_lmdb_tree_recognizes(mapping->bytes)) {
        if (reader->skips_read_ahead && mapping->is_mapped)
            madvise((void *)mapping->bytes.data, mapping->bytes.size, MADV_RANDOM);
        return mn_lmdb_tree_open(&reader->tree, mapping->bytes);
    }
    mn_mapped_file_close(mapping);
    unsigned flags = MDB_RDONLY | MDB_NOLOCK | MDB_NOSUBDIR | MDB_NOTLS;
    int status = mdb_env_create(&reader->env);
    if (!status) status = mdb_env_set_assert(reader->env, on_assertion);
    /* Raised to the size in use. The size stored in old databases is a terabyte. */
    if (!status) status = mdb_env_set_mapsize(reader->env, LEAST_FILE_BYTES);
    if (!status)
        status = mdb_env_open(reader->env, reader->file,
                              flags | (reader->skips_read_ahead ? MDB_NORDAHEAD : 0), 0);
    if (!status) status = mdb_txn_begin(reader->env, NULL, MDB_RDONLY, &reader->txn);
    if (!status) status = mdb_dbi_open(reader->txn, NULL, 0, &reader->dbi);
    if (!status) status = mdb_cursor_open(reader->txn, reader->dbi, &reader->cursor);
    return status;
}

/* The cursor stands on the first record. */
static void detect_numbered_keys(struct mn_lmdb_reader *reader) {
    const char *key = reader->key.mv_data;
    size_t zeros = 0;
    while (zeros < reader->key.mv_size && zeros < MOST_DIGITS && key[zeros] == '0') zeros++;
    if (reader->spacing == 1 || !zeros) return;
    reader->number_width = (int)zeros;
    if (jump_by_number(reader, reader->count - 1) && move(reader, MDB_NEXT) != MDB_NOTFOUND)
        reader->number_width = 0;
}

static int start_reading(void *context, struct mn_error *err) {
    struct mn_lmdb_reader *reader = context;
    int status = move(reader, MDB_LAST);
    if (!status) status = move(reader, MDB_FIRST);
    if (status) return damaged(reader, mdb_strerror(status), err);
    reader->spacing = (reader->count + MOST_LANDMARKS - 1) / MOST_LANDMARKS;
    reader->landmarks = mn_alloc(MN_MIN(reader->count, MOST_LANDMARKS), sizeof *reader->landmarks);
    reader->landmarks[reader->landmark_count++] = reader->key;
    reader->index = 0;
    detect_numbered_keys(reader);
    return MN_OK;
}

static int touch_every_record(void *context, struct mn_error *err) {
    struct mn_lmdb_reader *reader = context;
    MN_TRY(start_reading(reader, err));
    for (uint64_t index = 0; index < reader->count; index++) {
        struct mn_bytes value;
        MN_TRY(mn_lmdb_reader_get(reader, index, &value, err));
        if (value.size) (void)*(const volatile uint8_t *)&value.data[value.size - 1];
    }
    return MN_OK;
}

static int read_header(struct mn_lmdb_reader *reader, struct mn_error *err) {
    const struct mn_lmdb_tree *own = &reader->tree;
    MDB_stat tree = {.ms_psize = (unsigned)own->page_bytes, .ms_entries = own->record_count};
    MDB_envinfo info = {.me_last_pgno = own->last_page};
    unsigned flags = own->flags;
    if (own->is_encrypted || flags & (MDB_REVERSEKEY | MDB_INTEGERKEY))
        return mn_fail(err, MN_EINVAL, "%s is in LMDB 1.0's format and %s, which is not supported",
                       reader->path,
                       own->is_encrypted ? "encrypted" : "has its keys in a special order");
    if ((reader->env &&
         (mdb_stat(reader->txn, reader->dbi, &tree) || mdb_env_info(reader->env, &info) ||
          mdb_dbi_flags(reader->txn, reader->dbi, &flags))) ||
        !tree.ms_psize)
        return damaged(reader, "its header cannot be read", err);
    reader->count = tree.ms_entries;
    if (!reader->count) return mn_fail(err, MN_EINVAL, "%s holds no records", reader->path);
    if (flags & MDB_DUPSORT)
        return mn_fail(err, MN_EINVAL,
                       "%s allows several records under one key (MDB_DUPSORT), "
                       "which is not supported",
                       reader->path);
    size_t expected_bytes = (info.me_last_pgno + 1) * tree.ms_psize;
    if (reader->file_bytes >= expected_bytes)
        return reader->count > reader->file_bytes
                   ? damaged(reader, "its header counts more records than can fit", err)
                   : start_reading(reader, err);
    /* A sound file that saw deletes can lack free pages at its end. */
    if (reader->file_bytes % tree.ms_psize == 0 && reader->count <= reader->file_bytes &&
        mn_guard_run(touch_every_record, reader, reader->path, err) == MN_OK)
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s is truncated: it has %zu of %zu bytes", reader->path,
                   reader->file_bytes, expected_bytes);
}

static int open_file(void *context, struct mn_error *err) {
    struct mn_lmdb_reader *reader = context;
    struct stat info;
    if (stat(reader->file, &info) != 0)
        return mn_fail_errno(err, "cannot open the database %s", reader->path);
    if (!S_ISREG(info.st_mode))
        return mn_fail(err, MN_EINVAL, "%s is not an LMDB database", reader->path);
    reader->file_bytes = (size_t)info.st_size;
    if (reader->file_bytes < LEAST_FILE_BYTES)
        return mn_fail(err, MN_EINVAL,
                       "%s is truncated or not an LMDB database: it has only %zu "
                       "bytes",
                       reader->path, reader->file_bytes);
    reader->skips_read_ahead &= reader->file_bytes > LARGE_FILE_BYTES;
    MN_TRY(mn_mapped_file_open(reader->file, &reader->mapping, err));
    int status = begin(reader);
    if (status == MDB_INVALID)
        return mn_fail(err, MN_EINVAL, "%s is damaged or not an LMDB database", reader->path);
    if (status)
        return mn_fail(err, MN_EIO, "cannot open the database %s: %s", reader->path,
                       mdb_strerror(status));
    return read_header(reader, err);
}

/* A URL is of the folder or of the data file. Asking for the file in the folder needs no listing,
 * which a web server may not give. */
static int fetch_file(const char *location, char **file, struct mn_error *err) {
    char *name = mn_url_name(location), *inside = mn_url_join(location, "data.mdb");
    const char *dot = strrchr(name, '.');
    bool is_file = dot && strcmp(dot, ".mdb") == 0, is_missing;
    int code = mn_cache_localize(is_file ? location : inside, file, &is_missing, err);
    struct mn_error other;
    if (is_missing && mn_cache_localize(is_file ? inside : location, file, NULL, &other) == MN_OK)
        code = MN_OK;
    free(inside);
    free(name);
    return code;
}

int mn_lmdb_reader_open(const char *path, bool scattered, struct mn_lmdb_reader **out,
                        struct mn_error *err) {
    struct stat info;
    bool is_remote = mn_url_is_remote(path);
    char *file;
    *out = NULL;
    if (is_remote)
        MN_TRY(fetch_file(path, &file, err));
    else
        file = mn_format("%s%s", path,
                         stat(path, &info) == 0 && S_ISDIR(info.st_mode) ? "/data.mdb" : "");
    struct mn_lmdb_reader *reader = mn_alloc(1, sizeof *reader);
    *reader = (struct mn_lmdb_reader){is_remote ? mn_redact(path) : mn_copy_text(path), file,
                                      .skips_read_ahead = scattered};
    mn_guard_install();
    if (mn_guard_run(open_file, reader, reader->path, err) == MN_OK) {
        *out = reader;
        return MN_OK;
    }
    mn_file_kind_explain(access(file, F_OK) == 0 ? file : path, MN_FILE_LMDB, err);
    mn_lmdb_reader_free(reader);
    return mn_cache_explain(err);
}

void mn_lmdb_reader_free(struct mn_lmdb_reader *reader) {
    if (!reader) return;
    if (reader->cursor) mdb_cursor_close(reader->cursor);
    if (reader->txn) mdb_txn_abort(reader->txn);
    if (reader->env) mdb_env_close(reader->env);
    mn_mapped_file_close(&reader->mapping);
    free(reader->landmarks);
    free(reader->path);
    free(reader->file);
    free(reader);
}

uint64_t mn_lmdb_reader_count(const struct mn_lmdb_reader *reader) {
    return reader->count;
}

/* A read-only cursor on a file in the format of LMDB 1.0, which the library, at 0.9, refuses.
 * Results are the library's codes. Every offset is checked against the file. */
#pragma once

#include <lmdb.h>
#include <stdbool.h>
#include <stdint.h>

#include "worker/engine/caffe/binary_format.h"

enum { MN_LMDB_MOST_DEPTH = 32 };

struct mn_lmdb_tree {
    struct mn_bytes file; /* borrowed */
    size_t page_bytes;
    uint64_t root, record_count, last_page;
    unsigned flags; /* the database's, such as MDB_DUPSORT */
    bool is_encrypted;

    struct mn_lmdb_step {
        const uint8_t *page;
        size_t index, count;
    } path[MN_LMDB_MOST_DEPTH]; /* from the root to the leaf that the cursor stands on */
    int depth;
};

bool mn_lmdb_tree_recognizes(struct mn_bytes file);
int mn_lmdb_tree_open(struct mn_lmdb_tree *tree, struct mn_bytes file);

/* As mdb_cursor_get, for MDB_FIRST, MDB_LAST, MDB_NEXT, MDB_SET_KEY and MDB_SET_RANGE. */
int mn_lmdb_tree_move(struct mn_lmdb_tree *tree, MDB_val *key, MDB_val *value, MDB_cursor_op how);

/* The order of keys, unless `flags` says otherwise. */
int mn_lmdb_tree_compare(const MDB_val *a, const MDB_val *b);

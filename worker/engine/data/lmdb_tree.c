/* The file is an array of pages, with integers in the host's order. Pages 0 and 1 each describe a
 * committed B+ tree, and the later one counts. A page of the tree has, after its header, the
 * offsets of its nodes in the order of their keys. A node is a header, a key padded to an even
 * size and, in a leaf, the value or the number of the page where a large value starts. */
#include "worker/engine/data/lmdb_tree.h"

#include <string.h>

#include "lib/base/memory.h"

enum { PAGE_FLAGS = 18, PAGE_OFFSETS_BYTES = 20, PAGE_HEADER_BYTES = 24 };
enum { IS_BRANCH = 1, IS_LEAF = 2, IS_OVERFLOW = 4, PAGE_KINDS = 0x6f };
enum { NODE_FLAGS = 4, NODE_KEY_BYTES = 6, NODE_HEADER_BYTES = 8, HAS_LARGE_VALUE = 1 };
enum {
    META_MAGIC = 24,
    META_VERSION = 28,
    META_PAGE_BYTES = 48,
    META_FILE_FLAGS = 52,
    META_TREE_FLAGS = 100,
    META_RECORD_COUNT = 128,
    META_ROOT = 136,
    META_LAST_PAGE = 144,
    META_TRANSACTION = 152,
    META_BYTES = 160,
};
enum {
    FORMAT_VERSION = 3,
    IS_ENCRYPTED = 0x2000,
    LEAST_PAGE_BYTES = 256,
    MOST_PAGE_BYTES = 1 << 16
};

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "integer_at fills the low bytes");

static uint64_t integer_at(const uint8_t *at, size_t bytes) {
    uint64_t value = 0;
    memcpy(&value, at, bytes);
    return value;
}

bool mn_lmdb_tree_recognizes(struct mn_bytes file) {
    return file.size >= META_BYTES && integer_at(file.data + META_MAGIC, 4) == 0xbeefc0de;
}

int mn_lmdb_tree_open(struct mn_lmdb_tree *tree, struct mn_bytes file) {
    size_t page_bytes = integer_at(file.data + META_PAGE_BYTES, 4);
    if (page_bytes < LEAST_PAGE_BYTES || page_bytes > MOST_PAGE_BYTES ||
        file.size < 2 * page_bytes ||
        !mn_lmdb_tree_recognizes((struct mn_bytes){file.data + page_bytes, page_bytes}))
        return MDB_INVALID;
    const uint8_t *meta = file.data, *other = meta + page_bytes;
    if (integer_at(other + META_TRANSACTION, 8) > integer_at(meta + META_TRANSACTION, 8))
        meta = other;
    if (integer_at(meta + META_VERSION, 4) != FORMAT_VERSION) return MDB_VERSION_MISMATCH;
    *tree = (struct mn_lmdb_tree){
        .file = file,
        .page_bytes = page_bytes,
        .root = integer_at(meta + META_ROOT, 8),
        .record_count = integer_at(meta + META_RECORD_COUNT, 8),
        .last_page = integer_at(meta + META_LAST_PAGE, 8),
        .flags = (unsigned)integer_at(meta + META_TREE_FLAGS, 2),
        .is_encrypted = integer_at(meta + META_FILE_FLAGS, 2) & IS_ENCRYPTED,
    };
    return MDB_SUCCESS;
}

int mn_lmdb_tree_compare(const MDB_val *a, const MDB_val *b) {
    int order = memcmp(a->mv_data, b->mv_data, MN_MIN(a->mv_size, b->mv_size));
    return order ? order : (a->mv_size > b->mv_size) - (a->mv_size < b->mv_size);
}

/* A page starts with its own number. NULL if it is outside the file or does not. */
static const uint8_t *find_page(const struct mn_lmdb_tree *tree, uint64_t number) {
    if (number >= tree->file.size / tree->page_bytes) return NULL;
    const uint8_t *page = tree->file.data + number * tree->page_bytes;
    return integer_at(page, 8) == number ? page : NULL;
}

static uint64_t kind_of(const uint8_t *page) {
    return integer_at(page + PAGE_FLAGS, 2) & PAGE_KINDS;
}

/* NULL unless the node and its key lie inside the page. */
static const uint8_t *find_node(const struct mn_lmdb_tree *tree, const uint8_t *page, size_t index,
                                MDB_val *key) {
    size_t offset = PAGE_HEADER_BYTES + integer_at(page + PAGE_HEADER_BYTES + 2 * index, 2);
    if (offset + NODE_HEADER_BYTES > tree->page_bytes) return NULL;
    const uint8_t *node = page + offset;
    *key = (MDB_val){integer_at(node + NODE_KEY_BYTES, 2), (void *)(node + NODE_HEADER_BYTES)};
    return offset + NODE_HEADER_BYTES + key->mv_size <= tree->page_bytes ? node : NULL;
}

/* In a leaf, the first node that is not below `wanted`, which may be one past the last. In a
 * branch, the last that is not above it; its first node has no key. */
static bool search(const struct mn_lmdb_tree *tree, struct mn_lmdb_step *step,
                   const MDB_val *wanted) {
    bool is_branch = kind_of(step->page) == IS_BRANCH;
    size_t low = is_branch, high = step->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        MDB_val key;
        if (!find_node(tree, step->page, middle, &key)) return false;
        if (mn_lmdb_tree_compare(&key, wanted) < (int)is_branch)
            low = middle + 1;
        else
            high = middle;
    }
    step->index = low - is_branch;
    return true;
}

static bool find_child(const struct mn_lmdb_tree *tree, const struct mn_lmdb_step *step,
                       uint64_t *number) {
    MDB_val key;
    const uint8_t *node = find_node(tree, step->page, step->index, &key);
    if (node) *number = integer_at(node, 6);
    return node != NULL;
}

/* Extends the path from the page `number` to a leaf. */
static int descend(struct mn_lmdb_tree *tree, uint64_t number, MDB_cursor_op how,
                   const MDB_val *wanted) {
    while (tree->depth < MN_LMDB_MOST_DEPTH) {
        const uint8_t *page = find_page(tree, number);
        if (!page) return MDB_PAGE_NOTFOUND;
        size_t count = integer_at(page + PAGE_OFFSETS_BYTES, 2) / 2;
        if (!count || PAGE_HEADER_BYTES + 2 * count > tree->page_bytes) break;
        struct mn_lmdb_step *step = &tree->path[tree->depth++];
        *step = (struct mn_lmdb_step){page, how == MDB_LAST ? count - 1 : 0, count};
        if ((how == MDB_SET_KEY || how == MDB_SET_RANGE) && !search(tree, step, wanted)) break;
        if (kind_of(page) == IS_LEAF) return MDB_SUCCESS;
        if (kind_of(page) != IS_BRANCH || !find_child(tree, step, &number)) break;
    }
    return MDB_CORRUPTED;
}

/* From one past a leaf's last node, goes on to the next leaf. */
static int settle(struct mn_lmdb_tree *tree) {
    if (tree->path[tree->depth - 1].index < tree->path[tree->depth - 1].count) return MDB_SUCCESS;
    while (--tree->depth > 0) {
        struct mn_lmdb_step *step = &tree->path[tree->depth - 1];
        uint64_t number;
        if (++step->index == step->count) continue;
        return find_child(tree, step, &number) ? descend(tree, number, MDB_FIRST, NULL)
                                               : MDB_CORRUPTED;
    }
    return MDB_NOTFOUND;
}

static int read_record(const struct mn_lmdb_tree *tree, MDB_val *key, MDB_val *value) {
    const struct mn_lmdb_step *step = &tree->path[tree->depth - 1];
    const uint8_t *node = find_node(tree, step->page, step->index, key);
    if (!node) return MDB_CORRUPTED;
    size_t bytes = integer_at(node, 4), limit = tree->page_bytes;
    size_t offset = (size_t)(node - step->page) + NODE_HEADER_BYTES + mn_round_up(key->mv_size, 2);
    const uint8_t *page = step->page;
    if (integer_at(node + NODE_FLAGS, 2) & HAS_LARGE_VALUE) {
        page = offset + 8 <= limit ? find_page(tree, integer_at(page + offset, 8)) : NULL;
        if (!page || kind_of(page) != IS_OVERFLOW) return MDB_CORRUPTED;
        offset = PAGE_HEADER_BYTES;
        limit = tree->file.size - (size_t)(page - tree->file.data);
    }
    if (offset + bytes > limit) return MDB_CORRUPTED;
    *value = (MDB_val){bytes, (void *)(page + offset)};
    return MDB_SUCCESS;
}

int mn_lmdb_tree_move(struct mn_lmdb_tree *tree, MDB_val *key, MDB_val *value, MDB_cursor_op how) {
    MDB_val wanted = *key;
    int status = MDB_SUCCESS;
    if (how != MDB_NEXT) {
        tree->depth = 0;
        status = descend(tree, tree->root, how, &wanted);
    } else if (tree->depth) {
        tree->path[tree->depth - 1].index++;
    } else {
        status = MDB_NOTFOUND;
    }
    if (!status) status = settle(tree);
    if (!status) status = read_record(tree, key, value);
    if (!status && how == MDB_SET_KEY && mn_lmdb_tree_compare(key, &wanted)) status = MDB_NOTFOUND;
    if (status) tree->depth = 0;
    return status;
}

#include "worker/engine/caffe/name_index.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

struct named {
    const char *name;
    size_t number;
};

static int compare(const void *a, const void *b) {
    return strcmp(((const struct named *)a)->name, ((const struct named *)b)->name);
}

void mn_name_index_set(struct mn_name_index *index, const char *name, size_t number) {
    struct named *entry = mn_copy_bytes(&(struct named){name, number}, sizeof *entry);
    struct named **kept = tsearch(entry, &index->root, compare);
    if (!kept) mn_out_of_memory();
    (*kept)->number = number;
    if (*kept != entry) free(entry);
}

bool mn_name_index_find(const struct mn_name_index *index, const char *name, size_t *number) {
    struct named **found = tfind(&(struct named){name, 0}, &index->root, compare);
    if (found) *number = (*found)->number;
    return found != NULL;
}

void mn_name_index_clear(struct mn_name_index *index) {
    tdestroy(index->root, free);
    index->root = NULL;
}
